"""The journal of a long flow, on its way to the store and back."""

import asyncio

from mrtr_state import Guard
from mrtr_state.core.ledger.records import Record
from mrtr_state.core.tokens import Binding
from mrtr_state.flow.archive import SEGMENT_BYTES, Archive
from mrtr_state.flow.journal import Journal, JournalEntry
from mrtr_state.guard import endpoints_of

wait = asyncio.new_event_loop().run_until_complete


def journals(data: bytes) -> None:
    """Whatever a flow does, its checkpoint and its segments give its journal back, in the same order."""
    wait(_play(data[:200]))


async def _play(moves: bytes) -> None:
    """The low three bits of a byte choose a move, and the others the size of its result."""
    ledger = endpoints_of(Guard()).config.ledger
    claim = ledger.new_claim(bytes(32), None, Record("running", Binding(b"", b"", b""), 60))
    archive = Archive(Journal())
    for number, byte in enumerate(moves):
        size, move = divmod(byte, 8)
        if move == 7:  # A worker dies, and its successor goes on.
            archive = await _loaded(archive, claim)
        else:
            _change(archive.journal, move, f"{chr(byte)} {number}", "x" * (size * SEGMENT_BYTES // 32))
            await archive.move_out(claim)
    await _loaded(archive, claim)


def _change(journal: Journal, move: int, key: str, result: str) -> None:
    answered = [key for key, entry in journal.notes.items() if entry.answer]
    if move < 3:
        journal.notes[key] = JournalEntry(("step", "remember", "refused")[move], value=result)
    elif move == 3:
        journal.notes[key] = JournalEntry("ask", answer={"action": "accept"})
    elif move == 4 and answered:
        (journal.withdraw if result else journal.settle)(answered[len(result) % len(answered)])
    elif move == 5:
        journal.notes[key] = JournalEntry("step")
    elif move == 6:
        for doubt in journal.in_doubt():
            if result:
                journal.notes[doubt].result = result
            else:
                del journal.notes[doubt]


async def _loaded(archive: Archive, claim) -> Archive:
    state = archive.dump()
    if state is None:  # A step in doubt has held back more than a checkpoint takes.
        return archive
    loaded = await Archive.load(claim, state.decode(), tuple(archive.moved.names))
    assert loaded.journal.dump() == archive.journal.dump()
    return loaded
