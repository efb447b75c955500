"""The callbacks of `Flow.on_failure`. Each run of the handler adds them anew, and the journal counts them."""

from collections.abc import Awaitable, Callable, Iterator

from .journal import Journal

Undo = Callable[[], Awaitable[object] | object]


class Undos:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._added: list[Undo] = []
        self.follow_the_last_step = False
        """Whether one was added since the last step that was done. If not, they may not cover that step."""

    def add(self, undo: Undo) -> None:
        self._added.append(undo)
        self.follow_the_last_step = True
        if not self._journal.failing:  # A replay may get further than the run that failed did.
            self._journal.undos_added = max(self._journal.undos_added, len(self._added))

    def drop(self) -> None:
        if not self._journal.failing:
            self._journal.undos_dropped = max(self._journal.undos_dropped, len(self._added))

    @property
    def are_at_hand(self) -> bool:
        """Whether this run has added all that the journal counts."""
        return len(self._added) >= self._journal.undos_added

    def newest_first(self) -> Iterator[Undo]:
        """Each counts as run once the next is asked for.

        Those of an earlier leg are replayed too, since helpers that run beside each other may add theirs in any order.
        """
        journal = self._journal
        journal.undos_run = 0
        while journal.undos_left():
            yield self._added[journal.undos_added - journal.undos_run - 1]
            journal.undos_run += 1
