"""`transact` when its connection to PostgreSQL cannot be had, or is lost."""

import asyncio
import contextlib

import pytest
import sqlalchemy as sa

from mrtr_state import Flow, Guard, interactive
from mrtr_state.testing import run
from tests.integration.flow.books import keyed, leg, writing

pytestmark = pytest.mark.parametrize("books", ["postgres"], indirect=True)


class Cutter:
    """A relay to PostgreSQL that drops the connection at a COMMIT. With `stay_down`, it takes no new ones."""

    def __init__(self, port):
        self.port, self.cut, self.stay_down, self.down = port, None, False, False

    async def serve(self, reader, writer):
        if self.down:
            return writer.close()
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.port)
        back = asyncio.create_task(self._copy(from_server, writer))
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                if self.cut and b"COMMIT" in data:
                    back.cancel()
                    to_server.write(data if self.cut == "after" else b"")
                    self.cut, self.down = None, self.stay_down
                    break
                to_server.write(data)
        writer.close()
        to_server.close()

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()


@pytest.fixture
async def cutter(books):
    """Its `url` leads through it."""
    url = sa.make_url(books.url)
    cutter = Cutter(url.port)
    async with await asyncio.start_server(cutter.serve, "127.0.0.1") as relay:
        cutter.url = url.set(port=relay.sockets[0].getsockname()[1])
        yield cutter


@pytest.mark.parametrize(
    ("when", "stay_down", "first"),
    [("after", False, "SECRET"), ("before", False, "OperationalError"), ("after", True, "OperationalError")],
)
async def test_a_connection_that_drops_at_the_commit_gives_one_effect(books, cutter, when, stay_down, first):
    guard, engine = Guard(), sa.create_engine(cutter.url, poolclass=sa.NullPool)
    await run(refund := writing(engine, books.write), {})
    books.take()
    cutter.cut, cutter.stay_down = when, stay_down
    replies = [await keyed(guard, refund) for _ in range(1 + stay_down)]
    cutter.down = False
    assert (replies[0].text.split()[0], (await keyed(guard, refund)).text, books.take()) == (first, "SECRET", 1)


def end_sessions(books, where, **values):
    with books.engine.connect() as db:
        query = f"SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE {where}"
        assert all(ended := db.scalars(sa.text(query), values).all()) and ended


def backend_of(db):
    return db.scalar(sa.text("SELECT pg_backend_pid()"))


async def test_an_idle_connection_that_the_server_dropped_is_replaced_at_once(books, binds, kind):
    bind, pids = binds.of_kind(kind, books.url), []
    refund = writing(bind, books.writer_for(bind), lambda db: pids.append(backend_of(db)))
    await run(refund, {})
    end_sessions(books, "pid = :pid", pid=pids[0])
    assert ((await keyed(Guard(), refund)).text, books.take()) == ("SECRET", 2)


async def test_a_connection_that_drops_inside_the_function_frees_the_key(books, binds, kind):
    guard, bind = Guard(), binds.of_kind(kind, books.url)
    write = books.writer_for(bind)
    lost = await keyed(guard, writing(bind, write, lambda db: end_sessions(books, "pid = :pid", pid=backend_of(db))))
    assert (lost.result["isError"], lost.reason, books.take()) == (True, None, 0)
    assert ((await keyed(guard, writing(bind, write))).text, books.take()) == ("SECRET", 1)


@pytest.mark.parametrize("resume", [True, False])
@pytest.mark.parametrize("was_used", [True, False])
async def test_after_a_refused_connection_the_same_yes_works(books, binds, kind, cutter, resume, was_used):
    guard, bind = Guard(), binds.of_kind(kind, cutter.url, poolclass=sa.NullPool)
    refund = writing(bind, books.writer_for(bind), asks=True, resume=resume)
    if was_used:
        await run(refund, {"sure": True})
        books.take()
    token, cutter.down = (await leg(guard, refund)).token, True
    assert (await leg(guard, refund, token)).result["isError"]
    cutter.down = False
    assert ([(await leg(guard, refund, token)).text for _ in range(2)], books.take()) == (["SECRET"] * 2, 1)


async def test_after_a_pool_timeout_the_same_key_works(books, binds, kind):
    guard, bind = Guard(), binds.of_kind(kind, books.url, pool_size=1, max_overflow=0, pool_timeout=0.05)
    refund = writing(bind, books.writer_for(bind), resume=False)
    async with contextlib.AsyncExitStack() as holding:
        if binds.driver == "sync":
            holding.enter_context(binds.engines[0].connect())
        else:
            await holding.enter_async_context(binds.engines[0].connect())
        assert (await keyed(guard, refund)).reason == "retry_later"
    assert ((await keyed(guard, refund)).text, books.take()) == ("SECRET", 1)


@pytest.mark.parametrize(("resume", "entries"), [(True, 2), (False, 1)])
async def test_no_connection_does_not_repeat_an_earlier_step_of_the_leg(books, cutter, resume, entries):
    guard, engine = Guard(), sa.create_engine(cutter.url, poolclass=sa.NullPool)

    def write_apart() -> None:
        with books.engine.begin() as db:
            books.write(db)

    @interactive(resume=resume)
    async def refund(flow: Flow):
        await flow.step("first", write_apart)
        return await flow.transact("books", engine, books.write)

    cutter.down = True
    await keyed(guard, refund)
    cutter.down = False
    await keyed(guard, refund)
    assert books.take() == entries
