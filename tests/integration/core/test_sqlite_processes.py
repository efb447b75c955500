"""One SQLite file under several processes."""

import subprocess
import sys

import psutil
import pytest

from mrtr_state.stores import SQLiteStore

A, B = b"a" * 16, b"b" * 16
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


def test_each_id_has_one_winner_among_eight_processes_that_open_a_new_file_at_once(tmp_path):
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
async def forked(tmp_path):
    """A store with one entry, in a process that has just forked."""
    store = SQLiteStore(tmp_path / "state.db")
    await store.swap("id", None, A, b"x", 60)
    subprocess.run(["true"], preexec_fn=lambda: None)
    yield store
    await store.aclose()


async def test_a_fork_closes_the_connection(forked, tmp_path):
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]


async def test_the_store_goes_on_after_a_fork(forked):
    assert (await forked.read("id")).data == b"x"
