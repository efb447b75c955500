import asyncio
import signal

import psycopg
import pytest

from examples.rig.processes import free_port
from mrtr_state import Guard, Refused
from mrtr_state.stores import PostgresStore, StoreError
from mrtr_state.testing import check_store
from tests.desk import KEY
from tests.postgres import Bouncer, Postgres
from tests.tellers import Tellers, until

A, B = b"a" * 16, b"b" * 16


@pytest.fixture
def server():
    with Postgres(
        "synchronous_commit=off", "wal_writer_delay=10s", "default_transaction_isolation=serializable"
    ) as server:
        yield server.ready()


@pytest.fixture
def plain_role(server):
    server.sql("CREATE ROLE guard LOGIN; GRANT CREATE ON SCHEMA public TO guard")
    return f" Postgres://guard@127.0.0.1:{server.port}/postgres\n"


async def test_the_contract_holds_for_a_plain_role(plain_role):
    await check_store(PostgresStore(plain_role), PostgresStore(plain_role))


async def test_workers_can_start_together_on_an_empty_database(plain_role):
    stores = [PostgresStore(plain_role) for _ in range(8)]
    assert await asyncio.gather(*(store.read("id") for store in stores)) == [None] * 8
    await asyncio.gather(*(store.aclose() for store in stores))


async def test_the_contract_holds_behind_pgbouncer(server):
    with Bouncer(server, free_port()) as bouncer:
        await check_store(PostgresStore(bouncer.ready().dsn), PostgresStore(bouncer.dsn))


async def test_a_crash_of_the_server_loses_no_record(server, tmp_path, wire):
    with Tellers(tmp_path, server.dsn) as tellers:
        open_flow, done = tellers.flow(wire, "open"), tellers.flow(wire, "done")
        await asyncio.gather(open_flow.start(), done.start())
        await done.answer()
        server.kill()
        assert (await open_flow.answer()).reason == "store_unavailable"
        server.start().ready()
        assert ((await open_flow.answer()).reason, (await done.answer()).replayed) == (None, True)
        assert (open_flow.effects, done.effects) == ([3], [3])


async def test_a_promoted_standby_that_missed_a_claim_does_not_run_it_again(server, tmp_path, wire):
    with Postgres(primary=server) as standby:
        url = f"postgresql://postgres@127.0.0.1:{server.port},127.0.0.1:{standby.ready().port}/postgres"
        with pytest.raises(StoreError):
            await (early := PostgresStore(standby.dsn)).read("id")
        await early.aclose()
        with Tellers(tmp_path, url) as tellers:
            await (flow := tellers.flow(wire, "flow")).start()
            await until(
                lambda: (
                    standby.sql("SELECT to_regclass('mrtr_state_v1')")[0][0]
                    and standby.sql("SELECT 1 FROM mrtr_state_v1")
                )
            )
            standby.kill()
            await flow.answer()
            server.kill()
            standby.start().ready().sql("SELECT pg_promote()")
            assert ((await flow.answer()).reason, flow.effects) == ("outcome_unknown", [3])
            await (fresh := tellers.flow(wire, "fresh")).start()
            assert ((await fresh.answer()).reason, fresh.effects) == (None, [3])


async def test_a_server_is_unavailable_only_while_it_hangs(server):
    await (guard := Guard(keys=KEY, store=server.dsn)).ping()
    server.signal_all(signal.SIGSTOP)
    try:
        with pytest.raises(Refused, match="cannot reach"):
            await guard.ping()
    finally:
        server.signal_all(signal.SIGCONT)
    await guard.ping()
    await guard.aclose()


async def test_expired_rows_are_swept(server):
    store = PostgresStore(server.dsn)
    for id in range(450):
        await store.swap(str(id), None, A, b"x", 0.001)
    await store.aclose()
    assert server.sql("SELECT count(*) FROM mrtr_state_v1")[0][0] < 100


async def test_a_row_in_the_documented_layout_is_read(postgres_url, tag):
    await (store := PostgresStore(postgres_url)).read(tag)
    with psycopg.connect(postgres_url) as db:
        row = "%s, %s, 'data', '00000001', now() - interval '5 s', now() + interval '1 min'"
        db.execute(
            f"INSERT INTO mrtr_state_v1 (id, version, data, timeline, written, expires) VALUES ({row})", (tag, A)
        )
    found = await store.read(tag)
    assert (found.version, found.data, found.age >= 5, found.doubtful) == (A, b"data", True, False)
    await store.aclose()


@pytest.mark.parametrize(
    "rest", ["u:hunter2@host?nonsense=1", "u:hunter2%zz@host", "u:hunter2/x@host", "u:hunter2@x@host"]
)
def test_a_bad_url_names_the_form_without_the_password(rest):
    with pytest.raises(ValueError, match="must read") as raised:
        PostgresStore(f"postgresql://{rest}")
    assert "hunter2" not in str(raised.value)
