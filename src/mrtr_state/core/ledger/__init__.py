"""A flow's record, and the state machine that moves it."""
