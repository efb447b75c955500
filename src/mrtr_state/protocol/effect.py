"""The one answer to "may it have acted?"."""

from enum import IntEnum


class Effect(IntEnum):
    """In rising order, so that `max` joins two."""

    NOT_REACHED = 0
    """This request did not get to its handler."""
    NONE = 1
    """The flow is known to have done nothing."""
    UNSEEN = 2
    """A handler ran, and the guard cannot see into it. Its own word can make this `NONE`."""
    BEGUN = 3
    """A step began, or a worker died while it ran the flow. Nothing takes that back."""
