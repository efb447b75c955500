import asyncio
import os
import sqlite3
import threading
import time
from contextlib import closing

import pytest

from mrtr_state.stores import MemoryStore, SQLiteStore, StoreError, sqlite_writer
from mrtr_state.stores.sqlite_writer import Writer
from mrtr_state.stores.urls import open_store
from tests.desk import CINDER, says

A, B = b"a" * 16, b"b" * 16


@pytest.fixture
async def full(clock):
    """A memory store with the entries a, b and c, which last ten seconds. It has no room for a fourth."""
    store = MemoryStore(max_bytes=5000, clock=clock)
    for id in "abc":
        assert await store.swap(id, None, A, bytes(800), 10) is True
    return store


async def test_a_full_memory_store_refuses_new_entries(full):
    with pytest.raises(StoreError, match="max_bytes"):
        await full.swap("d", None, A, bytes(800), 10)
    assert all([await full.read(id) for id in "abc"])


async def test_a_full_memory_store_lets_live_entries_finish(full):
    assert await full.swap("a", A, B, bytes(1000), 60) is True
    assert all([await full.read(id) for id in "abc"])


async def test_a_full_memory_store_makes_room_from_expired_entries_only(full):
    await full.swap("a", A, B, bytes(1000), 60)
    await asyncio.sleep(11)
    assert await full.swap("d", None, A, bytes(800), 10) is True
    assert (await full.read("a")).version == B


async def test_rewriting_an_entry_does_not_grow_the_memory_store():
    store = MemoryStore()
    await store.swap("a", None, A, b"", 60)
    for _ in range(1000):
        await store.swap("a", A, A, b"", 60)
    assert len(store._expiries) < 100


@pytest.fixture
async def used(tmp_path):
    """A store that was closed, then took 301 entries which expire at once."""
    store = SQLiteStore(tmp_path / "state.db")
    await store.aclose()
    for number in range(301):
        await store.swap(str(number), None, A, b"x", 0.0001)
    yield store
    await store.aclose()


async def test_the_sqlite_file_is_private(used, tmp_path):
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("state.db*")} == {0o600}


async def test_the_sqlite_file_is_swept(used, tmp_path):
    await used.aclose()
    with closing(sqlite3.connect(tmp_path / "state.db")) as db:
        assert db.execute("SELECT count(*) FROM mrtr_state_v1").fetchone()[0] < 50


async def test_a_sqlite_worker_that_makes_one_write_sweeps(tmp_path):
    for id, ttl in [("first", 0), ("second", 0), ("last", 60)]:
        await (store := SQLiteStore(tmp_path / "state.db")).swap(id, None, A, b"x", ttl)
        await store.aclose()
    with closing(sqlite3.connect(tmp_path / "state.db")) as db:
        assert db.execute("SELECT id FROM mrtr_state_v1").fetchall() == [("last",)]


async def test_the_sqlite_file_has_a_write_ahead_log(used, tmp_path):
    await used.aclose()
    with closing(sqlite3.connect(tmp_path / "state.db")) as db:
        assert db.execute("PRAGMA journal_mode").fetchone() == ("wal",)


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


@pytest.mark.parametrize(
    "url",
    [
        "sqlite:///my state.db",
        " SQLite:///my%20state.db\n",
        "sqlite:///{}/my state.db",
        "sqlite+aiosqlite:///my state.db",
    ],
)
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


@pytest.fixture
async def expired(cramped, monkeypatch):
    """A store whose file is full of rows that have expired."""
    with pytest.raises(StoreError, match="FULL"):
        for id in range(100):
            await cramped.swap(str(id), None, A, bytes(500_000), 60)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 61)
    return cramped


async def test_a_full_sqlite_file_recovers_once_its_rows_expire(expired):
    assert await expired.swap("new", None, A, bytes(500_000), 60) is True


async def test_a_full_sqlite_file_shrinks_once_its_rows_expire(expired, tmp_path):
    await expired.swap("new", None, A, bytes(500_000), 60)
    await expired.aclose()
    assert (tmp_path / "state.db").stat().st_size < 2_000_000


async def test_of_swaps_that_wait_together_only_the_one_without_room_fails(cramped):
    swaps = [cramped.swap(str(id), None, A, bytes(9_000_000 if id == 30 else 9), 60) for id in range(60)]
    written = [each is True for each in await asyncio.gather(*swaps, return_exceptions=True)]
    assert written == [bool(await cramped.read(str(id))) for id in range(60)] == [id != 30 for id in range(60)]


async def test_a_sqlite_caller_that_leaves_in_mid_write_disturbs_no_other(tmp_path):
    store, go = SQLiteStore(tmp_path / "state.db"), threading.Event()
    leaving = asyncio.create_task(store._run(lambda db, now: go.wait(60), writes=True))
    await asyncio.sleep(0.05)
    leaving.cancel()
    go.set()
    assert await store.swap("id", None, bytes(16), b"", 60) is True
    await store.aclose()


async def test_making_room_in_sqlite_stops_once_the_connection_is_closed(tmp_path):
    writer = Writer(tmp_path / "state.db")
    writer._make_room()
    assert not (tmp_path / "state.db").exists()
