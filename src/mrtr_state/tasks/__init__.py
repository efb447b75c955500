"""The Tasks extension: whose a task is, and which answers reach it."""
