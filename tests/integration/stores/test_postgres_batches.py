"""Writes that wait together share a commit, and each still gets its own result."""

import asyncio
import contextlib
import os

import psycopg
import pytest
from psycopg_pool import AsyncConnectionPool

from examples.rig.processes import free_port
from mrtr_state.stores import PostgresStore
from tests.postgres import Bouncer, Postgres
from tests.tellers import until

A, B, C = b"a" * 16, b"b" * 16, b"c" * 16
FEW = 4  # So many writes at once have a statement each.
IDS = [f"id{number:02}" for number in range(20)]
ALL_MADE = [True] * len(IDS)
company = []  # This keeps alive the tasks that no test waits for.


@pytest.fixture(scope="module")
def shared_server():
    with Postgres("fsync=off", "deadlock_timeout=20ms") as server:
        yield server.ready()


@pytest.fixture
def server(shared_server):
    shared_server.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return shared_server


@pytest.fixture
async def opened():
    """Makes a store that has its table, and has made its first sweep."""
    async with contextlib.AsyncExitStack() as stack:

        async def opened(url):
            store = await stack.enter_async_context(contextlib.aclosing(PostgresStore(url)))
            await store.swap("first", None, A, b"", 60)
            return store

        yield opened


@pytest.fixture
async def store(server, opened):
    return await opened(server.dsn)


@pytest.fixture(params=[None, A], ids=["insert", "update"])
def expected(request):
    return request.param


async def prepare(store, expected):
    """Makes each of `IDS` match `expected`, with a row that has expired for `None`."""
    for id in IDS:
        await store.swap(id, None, A, b"", 60 if expected else 0)


async def in_a_batch(store, *writes):
    """Their tasks. Enough others go before them that they share a statement."""
    others = [asyncio.create_task(store.swap(os.urandom(8).hex(), C, C, b"", 60)) for _ in range(FEW)]
    tasks = [asyncio.create_task(write) for write in writes]
    await asyncio.sleep(0)
    company.append(asyncio.gather(*others, return_exceptions=True))
    return tasks


async def write_all(store, expected, ids=IDS, version=B, **options):
    return await in_a_batch(store, *(store.swap(id, expected, version, id.encode(), 60, **options) for id in ids))


async def outcomes(tasks):
    return await asyncio.gather(*tasks, return_exceptions=True)


def written(server):
    return [id for (id,) in server.sql("SELECT id FROM mrtr_state_v1 WHERE data = id::bytea ORDER BY id")]


def commits(server):
    return server.sql("SELECT count(DISTINCT xmin::text) FROM mrtr_state_v1 WHERE data = id::bytea")[0][0]


def waiting_for(server, event):
    return server.sql(f"SELECT count(*) FROM pg_stat_activity WHERE wait_event = '{event}'")[0][0]


def before_each_write(server, action):
    server.sql(f"CREATE FUNCTION hook() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {action}; RETURN NEW; END$$")
    server.sql("CREATE TRIGGER hook BEFORE INSERT ON mrtr_state_v1 FOR EACH ROW EXECUTE FUNCTION hook()")


async def test_waiting_writes_share_a_commit(server, store, expected):
    await prepare(store, expected)
    assert await outcomes(await write_all(store, expected)) == ALL_MADE
    assert (written(server), commits(server)) == (IDS, 1)


async def test_waiting_writes_share_a_commit_behind_pgbouncer(server, opened, expected):
    with Bouncer(server, free_port()) as bouncer:
        await prepare(store := await opened(bouncer.ready().dsn), expected)
        assert await outcomes(await write_all(store, expected)) == ALL_MADE
        assert (written(server), commits(server)) == (IDS, 1)


async def test_a_batch_leaves_no_setting_in_a_poolers_session(server, opened):
    with Bouncer(server, free_port()) as bouncer:
        await outcomes(await write_all(await opened(bouncer.ready().dsn), None))
        with contextlib.ExitStack() as stack:
            sessions = [stack.enter_context(psycopg.connect(bouncer.dsn)) for _ in range(3)]
            assert {session.execute("SHOW lock_timeout").fetchone() for session in sessions} == {("0",)}


async def test_a_shared_commit_survives_a_crash(opened, expected):
    with Postgres("synchronous_commit=off", "wal_writer_delay=10s") as server:
        await prepare(store := await opened(server.ready().dsn), expected)
        await outcomes(await write_all(store, expected))
        server.kill()
        assert written(server.start().ready()) == IDS


async def test_a_write_that_does_not_match_is_left_out(server, store, expected):
    await prepare(store, expected)
    await store.swap(IDS[0], expected, C, b"", 60)
    lost, *others = await outcomes(await write_all(store, expected))
    assert (lost.version, others, written(server)) == (C, ALL_MADE[1:], IDS[1:])


async def test_an_expired_row_matches_no_version_in_a_batch(store):
    await prepare(store, None)
    assert await outcomes(await write_all(store, A)) == [None] * len(IDS)


async def test_a_claim_in_a_batch_does_not_match_a_doubtful_row(server, store):
    await prepare(store, A)
    server.sql(f"UPDATE mrtr_state_v1 SET timeline = '00000007' WHERE id = '{IDS[0]}'")
    refused, *others = await outcomes(await write_all(store, A, claim=True))
    assert (refused.doubtful, others) == (True, ALL_MADE[1:])


async def test_a_batch_does_not_clear_a_doubt(server, store):
    await prepare(store, A)
    server.sql("UPDATE mrtr_state_v1 SET timeline = '00000007'")
    await outcomes(await write_all(store, A))
    assert (await store.read(IDS[0])).doubtful


async def test_of_rivals_in_one_batch_only_the_one_that_wrote_hears_success(store, expected):
    await prepare(store, expected)
    rivals = [store.swap(IDS[0], expected, version, b"", 60) for version in (B, C)]
    winner, loser = await outcomes(await in_a_batch(store, *rivals))
    assert (winner, loser.version) == (True, B)


async def test_a_write_that_is_twice_in_a_batch_succeeds_twice(store, expected):
    await prepare(store, expected)
    assert await outcomes(await write_all(store, expected, [IDS[0]] * 2)) == [True, True]


async def test_one_writes_error_is_not_anothers(server, store, expected):
    await prepare(store, expected)
    server.sql(f"ALTER TABLE mrtr_state_v1 ADD CHECK (data <> '{IDS[0]}')")
    failed, *others = await outcomes(await write_all(store, expected))
    assert ("CheckViolation" in str(failed), others, written(server)) == (True, ALL_MADE[1:], IDS[1:])


async def test_a_locked_row_holds_up_only_its_own_write(server, store, expected):
    await prepare(store, expected)
    with psycopg.connect(server.dsn) as operator:
        operator.execute("SELECT FROM mrtr_state_v1 WHERE id = %s FOR UPDATE", [IDS[0]])
        locked, *others = await write_all(store, expected)
        await until(lambda: all(task.done() for task in others))
        assert not locked.done()
    assert await outcomes([locked, *others]) == ALL_MADE


async def test_the_batches_of_two_workers_do_not_deadlock(server, store, opened, expected):
    await prepare(store, expected)
    other, log_before = await opened(server.dsn), server.output()
    await outcomes([*await write_all(store, C), *await write_all(other, C)])  # Both now have their connections.
    before_each_write(server, "PERFORM pg_sleep(0.02)")
    forwards, backwards = await write_all(store, expected), await write_all(other, expected, IDS[::-1], C)
    pairs = zip(await outcomes(forwards), await outcomes(backwards[::-1]), strict=True)
    assert [pair.count(True) for pair in pairs] == [1] * len(IDS)
    assert "deadlock" not in server.output().removeprefix(log_before)


async def test_a_cancelled_caller_does_not_cancel_the_statement(server, store, expected):
    await prepare(store, expected)
    with psycopg.connect(server.dsn) as operator:
        operator.execute("LOCK mrtr_state_v1")
        cancelled, *others = await write_all(store, expected)
        await until(lambda: waiting_for(server, "relation") == FEW + 1)
        cancelled.cancel()
        await asyncio.wait([cancelled])
    assert (await outcomes(others), commits(server)) == (ALL_MADE[1:], 1)


async def test_a_write_cancelled_while_it_waits_for_a_connection_is_not_sent(server, store):
    with psycopg.connect(server.dsn) as operator:
        operator.execute("LOCK mrtr_state_v1")
        reads = [asyncio.create_task(store.read("first")) for _ in range(16)]
        await until(lambda: waiting_for(server, "relation") == len(reads))
        cancelled, *others = await write_all(store, None)
        for _ in range(10):
            await asyncio.sleep(0)
        cancelled.cancel()
    await outcomes([*reads, *others])
    assert written(server) == IDS[1:]


async def test_a_caller_cancelled_while_its_connection_goes_back_does_not_lose_it(store, monkeypatch):
    putconn, returning, may_return = AsyncConnectionPool.putconn, [], asyncio.Event()

    async def as_under_load(pool, connection):
        returning.append(connection)
        await may_return.wait()
        await putconn(pool, connection)

    monkeypatch.setattr(AsyncConnectionPool, "putconn", as_under_load)
    reads = [asyncio.create_task(store.read("first")) for _ in range(16)]
    await until(lambda: len(returning) == len(reads))
    for read in reads:
        read.cancel()
    await outcomes(reads)
    may_return.set()
    assert (await store.read("first")).version == A
