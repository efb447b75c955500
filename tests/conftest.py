import asyncio
import os
import re

import pytest
from hypothesis import settings

from examples.rig import processes
from examples.rig.wire import Wire
from tests.desk import Desk, VirtualTime
from tests.postgres import Postgres
from tests.programs import program
from tests.unit.flow.player import Player

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path, tmp_path_factory):
    for name in ("MRTR_STATE_KEYS", "MRTR_STATE_STORE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))  # where `wrap` remembers
    monkeypatch.setenv("EXAMPLE_DB", str(tmp_path / "example.db"))


@pytest.fixture(params=["sealed", "opaque"], scope="session")
def backend(request):
    return request.param


@pytest.fixture
async def clock(monkeypatch):
    return VirtualTime(asyncio.get_running_loop(), monkeypatch)


@pytest.fixture
async def desk(clock, backend, caplog):
    desk = Desk(clock, backend=backend)
    yield desk
    await desk.close()
    for record in caplog.get_records("call"):
        if record.name == "mrtr_state":
            assert re.match("[A-Z]|leg: ", record.msg) and not re.search("None|%s", record.getMessage())


@pytest.fixture
def play(desk):
    return Player(desk)


@pytest.fixture
async def wire():
    async with Wire() as wire:
        yield wire


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    """A server that tests share, and so must not disturb."""
    with processes.redis(tmp_path_factory.mktemp("redis"), program=program("redis-server")) as server:
        yield f"redis://127.0.0.1:{server.ready().port}"


@pytest.fixture(scope="session")
def postgres_url():
    with Postgres() as server:
        yield server.ready().dsn


@pytest.fixture
def tag():
    return os.urandom(6).hex()
