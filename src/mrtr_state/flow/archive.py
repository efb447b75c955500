"""Moves the older part of a long journal out of its checkpoints, so that a step's cost does not grow with the flow."""

import contextlib
import itertools
import json
from dataclasses import dataclass, field

import msgspec

from ..core.ledger import segments
from ..core.ledger.claims import Claim
from ..core.protocol import Json, Refused, jsontext, limits
from .journal import Journal, JournalEntry

SEGMENT_BYTES = 16 << 10
_ENTRY_BYTES = 32  # about what an entry takes beside its key and its value
_RESULTS = ("step", "remember", "refused")  # The entry of a question can still change, so it stays in the checkpoint.
_PARTIAL = 2  # A format that `Journal.load` refuses, so that nothing goes on from a part of a journal.

Entries = dict[str, JournalEntry]


class SegmentGone(Exception):
    """Without it, a replay would run finished steps again."""


@dataclass
class Moved:
    """What the segments hold."""

    rewinds: int = 0
    """The journal's count. After a rewind, the segments are out of date."""
    names: list[bytes] = field(default_factory=list)
    size: int = 0
    keys: set[str] = field(default_factory=set)
    questions: list[str] = field(default_factory=list)
    """A segment keeps only their place in the order."""
    steps: list[str] = field(default_factory=list)

    def add(self, name: bytes, size: int, entries: Entries) -> None:
        self.names.append(name)
        self.size += size
        self.keys.update(entries)
        self.questions += [key for key, entry in entries.items() if entry.kind not in _RESULTS]
        self.steps += [key for key, entry in entries.items() if entry.kind == "step"]


class Archive:
    def __init__(self, journal: Journal, moved: Moved | None = None) -> None:
        self.journal, self._moved = journal, moved or Moved()

    @classmethod
    async def load(cls, claim: Claim, state: str, names: tuple[bytes, ...]) -> "Archive":
        """Put the journal of a checkpoint together again. If the store fails, this raises `Refused`."""
        claim.segments.update(names)
        parts = [await segments.read(claim.records, name) for name in names]
        contents = [part for part in parts if part is not None]
        if len(contents) < len(names):
            raise SegmentGone
        older: list[Json] = [json.loads(part) for part in contents]
        fields = json.loads(state)
        notes = {key: entry for entries in (*older, fields["notes"]) for key, entry in entries.items()}
        journal, moved = Journal.of(fields | {"format": 1, "notes": notes}), Moved()
        for name, part, keys in zip(names, contents, older, strict=True):
            moved.add(name, len(part), {key: journal.notes[key] for key in keys})
        return cls(journal, moved)

    @property
    def moved(self) -> Moved:
        if self._moved.rewinds != self.journal.rewinds:
            self._moved = Moved(self.journal.rewinds)
        return self._moved

    def recent(self) -> Entries:
        """The entries that follow the last segment."""
        notes, moved = self.journal.notes, self.moved.keys
        if not moved:
            return notes
        newest_first = list(itertools.takewhile(lambda key: key not in moved, reversed(notes)))
        return {key: notes[key] for key in reversed(newest_first)}

    def dump(self) -> bytes | None:
        """What a checkpoint holds of the journal, or `None` past a limit."""
        fields, moved = self.journal.fields(), self.moved
        if moved.size > limits.JOURNAL_BYTES:
            return None
        if moved.names:
            questions = {key: self.journal.notes[key] for key in moved.questions}
            fields |= {"format": _PARTIAL, "notes": questions | self.recent()}
        state = jsontext.dumps(msgspec.to_builtins(fields))
        return state if len(state) <= min(limits.STATE_BYTES, limits.JOURNAL_BYTES - moved.size) else None

    async def move_out(self, claim: Claim) -> None:
        """Write a segment, if there is enough for one. If that fails, the entries stay in the checkpoint."""
        moved = self.moved
        entries = dict(itertools.takewhile(lambda item: not _is_in_doubt(item[1]), self.recent().items()))
        results = {key: entry for key, entry in entries.items() if entry.kind in _RESULTS}
        if sum(len(key) + len(entry.result) + _ENTRY_BYTES for key, entry in results.items()) < SEGMENT_BYTES:
            return
        contents = jsontext.dumps(msgspec.to_builtins({key: results.get(key) for key in entries}))
        if moved.size + len(contents) > limits.JOURNAL_BYTES:  # It is never read, so it is only counted.
            moved.add(b"", len(contents), entries)
            return
        with contextlib.suppress(Refused):
            moved.add(await claim.write_segment(contents), len(contents), entries)


def _is_in_doubt(entry: JournalEntry) -> bool:
    return entry.kind == "step" and entry.value is None
