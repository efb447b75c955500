"""`transact` after a worker that is frozen, and may yet wake."""

import asyncio
import threading

import pytest
import sqlalchemy as sa

from mrtr_state import Guard
from mrtr_state.flow import receipts
from mrtr_state.testing import run
from mrtr_state.testing.crashing import LEASE, DyingStore
from tests.desk import KEY
from tests.integration.flow.books import keyed, writing
from tests.tellers import until

WAIT = "SHOW lock_timeout"
on_postgres = pytest.mark.parametrize("books", ["postgres"], indirect=True)


class Frozen:
    """A worker whose threads stop in `freeze`. Its leases run out, and `successor` is on the same store."""

    def __init__(self):
        self._store, self._thaw, self._stopped, self._calls = DyingStore(), threading.Event(), [], []
        self._guard, self.successor = (Guard(keys=KEY, store=self._store, lease=LEASE, wait=0) for _ in range(2))

    def freeze(self, *_):
        self._stopped.append(None)
        self._thaw.wait()

    async def start(self, refund, keys):
        self._calls = [asyncio.create_task(keyed(self._guard, refund, key)) for key in keys]
        await until(lambda: len(self._stopped) == len(keys))
        self._store.let_the_lease_pass()

    async def wake(self):
        self._thaw.set()
        return await asyncio.gather(*self._calls)


@pytest.fixture
async def frozen():
    yield (frozen := Frozen())
    await frozen.wake()


@on_postgres
async def test_fifteen_frozen_transactions_hold_up_no_other_call(books, binds, kind, frozen):
    keys, bind = list(map(str, range(15))), binds.of_kind(kind, books.url)  # A default pool has 15 connections.
    refund = writing(bind, books.writer_for(bind))
    await run(refund, {})
    books.take()
    await frozen.start(writing(books.engine, books.write, frozen.freeze), keys)
    async with asyncio.timeout(60):
        *retries, unrelated = await asyncio.gather(*(keyed(frozen.successor, refund, key) for key in [*keys, "new"]))
    assert ({reply.reason for reply in retries}, unrelated.text) == ({"in_progress"}, "SECRET")
    await frozen.wake()
    frozen._store.let_the_lease_pass()
    assert ({(await keyed(frozen.successor, refund, key)).text for key in keys}, books.take()) == ({"SECRET"}, 16)


@pytest.mark.parametrize("books", ["sqlite"], indirect=True)
async def test_a_frozen_transaction_on_sqlite_is_in_progress(books, binds, frozen):
    bind = binds.engine(books.url, connect_args={"timeout": 0.05})
    await frozen.start(writing(books.engine, books.write, frozen.freeze), ["k"])
    assert (await keyed(frozen.successor, writing(bind, books.writer_for(bind)))).reason == "in_progress"


@pytest.fixture
async def paused(books, frozen, monkeypatch):
    """The worker is frozen after its checkpoint, and before it has sent its receipt."""
    await run(writing(books.engine, books.write), {})
    books.take()
    really = receipts.run
    with monkeypatch.context() as patch:
        patch.setattr(receipts, "run", lambda *args: frozen.freeze() or really(*args))
        await frozen.start(writing(books.engine, books.write), ["k"])
    return frozen


@on_postgres
async def test_the_function_of_a_takeover_waits_for_locks_as_usual(books, binds, paused):
    bind, seen = binds.engine(books.url), []
    await keyed(
        paused.successor, writing(bind, books.writer_for(bind), lambda db: seen.append(db.scalar(sa.text(WAIT))))
    )
    assert seen == ["0"]


async def test_a_paused_worker_cannot_commit_after_its_successor_has_rolled_back(books, binds, paused):
    bind = binds.engine(books.url)
    reply = await keyed(paused.successor, writing(bind, books.writer_for(bind), lambda db: int("x")))
    await paused.wake()
    assert (reply.text.split()[0], books.take()) == ("ValueError", 0)


async def test_a_later_try_passes_a_void_receipt(books, binds, paused):
    bind = binds.engine(books.url)
    await keyed(paused.successor, writing(bind, books.writer_for(bind), lambda db: int("x")))
    reply = await keyed(paused.successor, writing(bind, books.writer_for(bind)))
    await paused.wake()
    assert (reply.text, books.take()) == ("SECRET", 1)
