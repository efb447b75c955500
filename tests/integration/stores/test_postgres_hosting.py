"""PostgreSQL as it is hosted: other roles, other encodings, fewer rights, and URLs made for other clients."""

import os
import subprocess
import sys

import psycopg
import pytest

from mrtr_state import Guard
from mrtr_state.stores import StoreError
from mrtr_state.stores.urls import open_store
from mrtr_state.testing import check_store
from tests.desk import KEY
from tests.postgres import Postgres
from tests.programs import LAST_RELEASE, python_with

A, B = b"a" * 16, b"b" * 16
WRITE_ONE = """
import asyncio, sys
from mrtr_state.stores import PostgresStore

async def main():
    store = PostgresStore(sys.argv[1])
    assert await store.swap(sys.argv[2], None, b"a" * 16, b"data", 60) is True
    await store.aclose()

asyncio.run(main())
"""


class Database:
    """Its role `guard` may make tables."""

    def __init__(self, server, name, encoding):
        self.port, self.name = server.port, name
        server.sql(f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
        self.sql("GRANT CREATE ON SCHEMA public TO guard")

    def url(self, role="guard", query=""):
        return f"postgresql://{role}@127.0.0.1:{self.port}/{self.name}{query}"

    def sql(self, statement, role="postgres"):
        with psycopg.connect(self.url(role), autocommit=True, client_encoding="utf8") as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def open_new_tables_to(self, grantee):
        self.sql(f"ALTER DEFAULT PRIVILEGES FOR ROLE guard IN SCHEMA public GRANT ALL ON TABLES TO {grantee}")


@pytest.fixture(scope="module")
def server():
    with Postgres("fsync=off") as server:
        server.ready().sql('CREATE ROLE guard LOGIN; CREATE ROLE anon LOGIN; CREATE ROLE "Web; user" ROLE anon')
        yield server


@pytest.fixture
def db(request, server, tag):
    yield Database(server, f"db_{tag}", getattr(request, "param", "UTF8"))
    server.sql(f"DROP DATABASE db_{tag} WITH (FORCE)")


@pytest.fixture
async def opened():
    stores = []

    def opened(url):
        stores.append(open_store(url))
        return stores[-1]

    yield opened
    for store in stores:
        await store.aclose()


def write_in_a_process(url, id, python=sys.executable):
    env = os.environ if python == sys.executable else os.environ | {"PYTHONPATH": ""}
    subprocess.run([python, "-c", WRITE_ONE, url, id], env=env, check=True)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "mrtr_state"]


@pytest.mark.parametrize("grantee", ["anon", "PUBLIC", '"Web; user"'])
async def test_default_privileges_let_no_other_role_free_a_key(db, grantee):
    db.open_new_tables_to(grantee)
    guard, paid = Guard(keys=KEY, store=db.url(), audience="bank"), []
    await guard.once("invoice 7", lambda: paid.append(7))
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        db.sql("DELETE FROM mrtr_state_v1", role="anon")
    await guard.once("invoice 7", lambda: paid.append(7))
    await guard.aclose()
    assert paid == [7]


async def test_default_privileges_of_every_schema_leave_no_grant(db, opened):
    db.sql("ALTER DEFAULT PRIVILEGES FOR ROLE guard GRANT SELECT, TRIGGER ON TABLES TO anon WITH GRANT OPTION")
    await opened(db.url()).read("id")
    grantees = "SELECT DISTINCT grantee::text FROM information_schema.table_privileges WHERE table_name ~ '^mrtr'"
    assert db.sql(grantees) == [("guard",)]


async def test_a_worker_of_a_second_role_is_told_what_to_grant(db, opened):
    await opened(db.url()).read("id")
    with pytest.raises(StoreError, match="SELECT, INSERT, UPDATE and DELETE on mrtr_state_v1"):
        await opened(db.url("anon")).swap("id", None, A, b"", 60)


async def test_roles_share_the_table_by_a_grant(db, opened, caplog):
    await opened(db.url()).read("id")
    db.sql("GRANT SELECT, INSERT, UPDATE, DELETE ON mrtr_state_v1 TO anon")
    await check_store(opened(db.url()), opened(db.url("anon")))
    assert warnings(caplog) == []


@pytest.fixture
def shared_by_default(db):
    """The last release made its table, which default privileges opened to `anon`."""
    db.open_new_tables_to("anon")
    write_in_a_process(db.url(), "old", python_with(LAST_RELEASE))
    return db


async def test_a_table_that_was_there_keeps_its_grants(shared_by_default, opened):
    await check_store(opened(shared_by_default.url()), opened(shared_by_default.url("anon")))


async def test_a_table_left_open_by_default_privileges_gets_one_warning(shared_by_default, opened, caplog):
    store = opened(shared_by_default.url())
    for id in range(101):
        await store.swap(str(id), None, A, b"", 60)
    assert ["written by anon," in text for text in warnings(caplog)] == [True]


async def test_the_last_release_writes_to_a_closed_table(db, opened):
    db.open_new_tables_to("anon")
    await (store := opened(db.url())).read("old")
    write_in_a_process(db.url(), "old", python_with(LAST_RELEASE))
    assert await store.swap("old", A, B, b"", 60, claim=True) is True


@pytest.mark.parametrize(
    "url",
    [
        "postgresql+psycopg://guard@{}",
        "postgresql+psycopg2://guard@{}?",
        "Postgres+asyncpg://guard@{}?ssl=prefer&prepared_statement_cache_size=0",
        "postgresql://guard@{}?schema=public&pgbouncer=true&connection_limit=1&pool_timeout=0",
        "postgres://guard@{}?sslmode=disable&supa=base-pooler.x&workaround=supabase-pooler.vercel",
        "postgresql://guard:a?b#c@{}?options=-c%20work_mem%3D8MB",
        "postgresql://{}?user=guard&password=a@b",
    ],
)
async def test_a_pasted_url_leads_to_its_database(db, opened, url):
    await opened(url.format(f"127.0.0.1:{db.port}/{db.name}")).swap("id", None, A, b"", 60)
    assert db.sql("SELECT id FROM mrtr_state_v1") == [("id",)]


@pytest.mark.parametrize("query", ["?pgbouncer=true&ssl=true", "?ssl=require"])
async def test_a_url_that_asks_for_tls_does_not_go_without(db, opened, query, caplog):
    with pytest.raises(StoreError, match="no connection"):
        await opened(db.url(query=query)).read("id")
    assert "server does not support SSL" in caplog.text


@pytest.fixture(scope="module")
def standby(server):
    with Postgres(primary=server) as standby:
        yield standby.ready()


@pytest.mark.parametrize("query", ["", "?target_session_attrs=any", "?detect_rollback=false"])
async def test_a_list_that_begins_with_a_standby_finds_the_primary(db, standby, opened, query):
    url = f"postgresql://postgres@127.0.0.1:{standby.port},127.0.0.1:{db.port}/postgres{query}"
    assert await opened(url).swap(db.name, None, A, b"", 60) is True


async def test_a_list_that_begins_with_a_fenced_server_finds_the_primary(db, opened):
    with Postgres("default_transaction_read_only=on") as fenced:
        url = f"postgresql://postgres@127.0.0.1:{fenced.ready().port},127.0.0.1:{db.port}/postgres"
        assert await opened(url).swap(db.name, None, A, b"", 60) is True


async def test_a_read_only_session_lists(db, opened):
    await opened(db.url()).swap("id", None, A, b"", 60)
    entries, _ = await opened(db.url(query="?options=-cdefault_transaction_read_only%3Don")).page(None)
    assert [id for id, _ in entries] == ["id"]


@pytest.fixture(params=["pg_current_wal_lsn()", "pg_walfile_name(pg_lsn)", "wal_level"])
def without_wal(request, db):
    """The last stands in for Aurora's own refusal."""
    if request.param != "wal_level":
        db.sql(f"REVOKE EXECUTE ON FUNCTION {request.param} FROM PUBLIC")
        return db
    body = "BEGIN RAISE 'wal_level must be set to ''logical''' USING errcode = '55000'; END"
    db.sql(f"CREATE FUNCTION pg_current_wal_lsn() RETURNS pg_lsn LANGUAGE plpgsql AS $${body}$$")
    db.sql(f"ALTER DATABASE {db.name} SET search_path = public, pg_catalog")
    return db


async def test_a_server_that_denies_the_wal_functions_gets_the_setting_named(without_wal, opened):
    with pytest.raises(StoreError, match="detect_rollback=false"):
        await opened(without_wal.url()).swap("id", None, A, b"", 60)


async def test_the_contract_holds_without_the_wal_functions(without_wal, opened):
    url = without_wal.url(query="?detect_rollback=false")
    await check_store(opened(url), opened(url))


async def test_workers_share_records_whether_or_not_they_detect_rollbacks(db, opened):
    await opened(db.url(query="?detect_rollback=false")).swap("id", None, A, b"", 60)
    assert await opened(db.url()).swap("id", A, B, b"", 60, claim=True) is True


async def test_without_detection_a_row_of_another_timeline_is_claimed(db, opened):
    await (store := opened(db.url(query="?detect_rollback=false"))).swap("id", None, A, b"", 60)
    db.sql("UPDATE mrtr_state_v1 SET timeline = '00000007'")
    assert ((await store.read("id")).doubtful, await store.swap("id", A, B, b"", 60, claim=True)) == (False, True)


def test_a_worker_that_makes_one_write_sweeps(db):
    write_in_a_process(db.url(), "first")
    db.sql("UPDATE mrtr_state_v1 SET expires = now()")
    write_in_a_process(db.url(), "second")
    assert db.sql("SELECT id FROM mrtr_state_v1") == [("second",)]


def test_a_forked_worker_that_makes_one_write_sweeps(db):
    program = """
import asyncio, os, sys
from mrtr_state.stores import PostgresStore

async def write(id, ttl):
    await store.swap(id, None, bytes(16), b"", ttl)
    await store.aclose()

store = PostgresStore(sys.argv[1])
asyncio.run(write("parent", 0))
os.wait() if os.fork() else asyncio.run(write("child", 60))
"""
    subprocess.run([sys.executable, "-c", program, db.url()], check=True)
    assert db.sql("SELECT id FROM mrtr_state_v1") == [("child",)]


async def test_a_role_that_may_not_sweep_still_writes(db, opened):
    await opened(db.url()).read("id")
    db.sql("GRANT SELECT, INSERT, UPDATE ON mrtr_state_v1 TO anon")
    assert await opened(db.url("anon")).swap("id", None, A, b"", 60) is True


@pytest.mark.parametrize("db", ["SQL_ASCII", "LATIN1", "EUC_TW"], indirect=True)
async def test_records_are_listed_in_any_encoding(db):
    guard = Guard(keys=KEY, store=db.url(), audience="bank")
    await guard.once("invoice 7", lambda: 7)
    await guard.aclose()
    env = os.environ | {"MRTR_STATE_KEYS": KEY, "MRTR_STATE_STORE": db.url()}
    listed = subprocess.check_output([sys.executable, "-m", "mrtr_state", "list"], env=env, text=True)
    assert db.sql("SELECT id FROM mrtr_state_v1")[0][0] in listed
