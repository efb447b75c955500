import asyncio
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from mrtr_state.stores import MemoryStore, SQLiteStore, StoreError, sqlite
from mrtr_state.stores.urls import open_store

A, B = b"a" * 16, b"b" * 16


async def test_a_full_memory_store_refuses_new_entries_and_lets_live_ones_finish(clock):
    store = MemoryStore(max_bytes=4000, clock=clock)
    for id in "abc":
        assert await store.swap(id, None, A, bytes(800), 10) is True
    with pytest.raises(StoreError, match="max_bytes"):
        await store.swap("d", None, A, bytes(800), 10)
    assert await store.swap("a", A, B, bytes(2000), 60) is True
    assert all([await store.read(id) for id in "abc"])
    await asyncio.sleep(11)
    assert await store.swap("d", None, A, bytes(800), 10) is True
    assert (await store.read("a")).version == B


async def test_rewriting_an_entry_does_not_grow_the_memory_store():
    store = MemoryStore()
    await store.swap("a", None, A, b"", 60)
    for _ in range(1000):
        await store.swap("a", A, A, b"", 60)
    assert len(store._expiries) < 100


async def test_the_sqlite_file_is_private_and_swept(tmp_path):
    store = SQLiteStore(tmp_path / "state.db")
    await store.aclose()
    for number in range(301):
        await store.swap(str(number), None, A, b"x", 0.0001)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("state.db*")} == {0o600}
    await store.aclose()
    with closing(sqlite3.connect(tmp_path / "state.db")) as db:
        assert db.execute("SELECT count(*) FROM mrtr_state_v1").fetchone()[0] < 50
        assert db.execute("PRAGMA journal_mode").fetchone() == ("wal",)


RACER = """
import asyncio, os, sys
from mrtr_state.stores import SQLiteStore

async def main():
    sys.stdin.read()
    store = SQLiteStore(sys.argv[1])
    for id in range(100):
        SQLiteStore(sys.argv[1])  # A second object must not drop the locks of the first.
        if await store.swap(str(id), None, os.urandom(16), b"", 60) is True:
            print(id)

asyncio.run(main())
"""


def test_eight_processes_open_a_new_file_at_once_and_each_id_has_one_winner(tmp_path):
    command = [sys.executable, "-c", RACER, tmp_path / "state.db"]
    racers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(8)]
    for racer in racers:
        racer.stdin.close()
    won = [int(line) for racer in racers for line in racer.stdout]
    assert [racer.wait() for racer in racers] == [0] * 8
    assert sorted(won) == list(range(100))


FORKER = """
import asyncio, os, sys
from mrtr_state.stores import SQLiteStore

store = SQLiteStore(sys.argv[1])
asyncio.run(store.swap("id", None, b"a" * 16, b"parent", 60))
if os.fork() == 0:
    asyncio.run(store.swap("id", b"a" * 16, b"b" * 16, b"child", 60))
    os._exit(0)
os.wait()
print(asyncio.run(store.read("id")).data.decode())
"""


def test_a_forked_child_gets_a_connection_of_its_own(tmp_path):
    assert subprocess.check_output([sys.executable, "-c", FORKER, tmp_path / "state.db"], timeout=60) == b"child\n"


async def test_a_locked_file_fails_without_stalling_the_loop(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "_PATIENCE", 0.3)
    store = SQLiteStore(tmp_path / "state.db")
    await store.read("id")
    with closing(sqlite3.connect(tmp_path / "state.db")) as db:
        db.execute("BEGIN IMMEDIATE")
        swap = asyncio.ensure_future(store.swap("id", None, A, b"", 60))
        await asyncio.sleep(0)
        assert not swap.done()
        with pytest.raises(StoreError, match="SQLITE_BUSY"):
            await swap
    assert await store.swap("id", None, A, b"", 60) is True
    await store.aclose()


@pytest.mark.parametrize(("damage", "error"), [(os.remove, "CANTOPEN"), (lambda p: p.write_text("x" * 999), "NOTADB")])
async def test_a_file_that_is_gone_or_no_database_is_an_error(tmp_path, damage, error):
    store = SQLiteStore(tmp_path / "state.db")
    damage(tmp_path / "state.db")
    with pytest.raises(StoreError, match=error):
        await store.read("id")
    await store.aclose()


@pytest.mark.parametrize("url", ["sqlite:///my state.db", " SQLite:///my%20state.db\n", "sqlite:///{}/my state.db"])
def test_spellings_of_a_sqlite_url(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    open_store(url.format(tmp_path))
    assert os.listdir(tmp_path) == ["my state.db"]


def test_an_unknown_store_is_no_attribute():
    with pytest.raises(ImportError):
        from mrtr_state.stores import PostgresStore  # noqa: F401
