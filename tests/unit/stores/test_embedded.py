import asyncio
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from mrtr_state.stores import MemoryStore, SQLiteStore, StoreError, sqlite_writer
from mrtr_state.stores.urls import open_store
from tests.desk import CINDER, says

A, B = b"a" * 16, b"b" * 16


async def test_a_full_memory_store_refuses_new_entries_and_lets_live_ones_finish(clock):
    store = MemoryStore(max_bytes=5000, clock=clock)
    for id in "abc":
        assert await store.swap(id, None, A, bytes(800), 10) is True
    with pytest.raises(StoreError, match="max_bytes"):
        await store.swap("d", None, A, bytes(800), 10)
    assert await store.swap("a", A, B, bytes(1000), 60) is True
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
    monkeypatch.setattr(sqlite_writer, "_PATIENCE", 0.3)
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
        from mrtr_state.stores import MongoStore  # noqa: F401


async def test_large_replies_do_not_carry_the_memory_store_past_its_bound(desk):
    desk.store = MemoryStore(max_bytes=4 << 20, clock=desk.clock)

    async def wordy(call):
        return says("x" * 900_000)

    tokens = [await desk.token() for _ in range(40)]
    assert {len((await desk.leg(token, CINDER, handler=wordy)).text) for token in tokens} == {900_000}
    assert sum(len(row.data) for row in desk.snapshot().values()) < 4 << 20
    assert [(await desk.leg(token, CINDER)).reason for token in (tokens[0], tokens[-1])] == [None, "already_done"]
    assert desk.effects == []


PRELOADER = """
import asyncio, os, sys
from mrtr_state.stores import SQLiteStore

def claim(store, id):
    return asyncio.run(store.swap(id, None, os.urandom(16), b"", 60)) is True

store = SQLiteStore(sys.argv[1])
claim(store, "in the parent")
(from_child, to_parent), (from_parent, to_child) = os.pipe(), os.pipe()
if os.fork() == 0:
    claim(store, "warm")
    os.write(to_parent, b".")
    os.read(from_parent, 1)
    print(claim(store, "key"), flush=True)
    os._exit(0)
os.read(from_child, 1)
asyncio.run(store.aclose())
print(claim(SQLiteStore(sys.argv[1]), "key"), flush=True)
os.write(to_child, b".")
os.wait()
"""


def test_a_forked_worker_does_not_lose_the_file_when_its_parent_closes_it(tmp_path):
    assert subprocess.check_output([sys.executable, "-c", PRELOADER, tmp_path / "state.db"]).split() == [
        b"True",
        b"False",
    ]


@pytest.fixture
async def cramped(tmp_path, monkeypatch):
    """A store whose file may take 8 MB."""
    connect = sqlite3.connect

    def limited(*args, **kwargs):
        (db := connect(*args, **kwargs)).execute("PRAGMA max_page_count = 2000")
        return db

    monkeypatch.setattr(sqlite3, "connect", limited)
    yield (store := SQLiteStore(tmp_path / "state.db"))
    await store.aclose()


async def test_a_full_sqlite_file_recovers_and_shrinks_once_its_rows_expire(cramped, tmp_path, monkeypatch):
    with pytest.raises(StoreError, match="FULL"):
        for id in range(100):
            await cramped.swap(str(id), None, A, bytes(500_000), 60)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 61)
    assert await cramped.swap("new", None, A, bytes(500_000), 60) is True
    await cramped.aclose()
    assert (tmp_path / "state.db").stat().st_size < 2_000_000


async def test_of_swaps_that_wait_together_only_the_one_without_room_fails(cramped):
    swaps = [cramped.swap(str(id), None, A, bytes(9_000_000 if id == 30 else 9), 60) for id in range(60)]
    written = [each is True for each in await asyncio.gather(*swaps, return_exceptions=True)]
    assert written == [bool(await cramped.read(str(id))) for id in range(60)] == [id != 30 for id in range(60)]


async def test_a_fork_closes_the_connection_and_the_store_goes_on(tmp_path):
    store = SQLiteStore(tmp_path / "state.db")
    await store.swap("id", None, A, b"x", 60)
    subprocess.run(["true"], preexec_fn=lambda: None)
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]
    assert (await store.read("id")).data == b"x"
    await store.aclose()
