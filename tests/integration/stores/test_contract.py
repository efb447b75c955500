import dataclasses

import pytest

from examples.rig import processes
from mrtr_state.stores import MemoryStore, RedisStore, SQLiteStore
from mrtr_state.testing import check_store
from tests.programs import program


async def test_memory():
    await check_store(MemoryStore())


async def test_sqlite(tmp_path):
    await check_store(SQLiteStore(tmp_path / "state.db"), SQLiteStore(tmp_path / "state.db"))


@pytest.mark.parametrize("name", ["redis", "valkey"])
@pytest.mark.parametrize("query", ["", "?protocol=2&detect_rollback=false", "?protocol=3&decode_responses=true"])
async def test_a_server_of_the_redis_family_keeps_the_contract(tmp_path, name, query):
    with processes.redis(tmp_path, program=program(f"{name}-server")) as server:
        url = f"{name}://127.0.0.1:{server.ready().port}/3{query}"
        await check_store(RedisStore(url), RedisStore(url))


class LastWriteWins(MemoryStore):
    async def swap(self, id, expected, *args, **kwargs):
        found = await self.read(id)
        return await super().swap(id, found.version if found else expected, *args, **kwargs)


class NeverExpires(MemoryStore):
    async def swap(self, id, expected, version, data, ttl, **kwargs):
        return await super().swap(id, expected, version, data, 3600, **kwargs)


class Ageless(MemoryStore):
    async def read(self, id):
        found = await super().read(id)
        return found and dataclasses.replace(found, age=0)


@pytest.mark.parametrize(
    ("store", "rule"), [(LastWriteWins, "failed swap"), (NeverExpires, "expired entry"), (Ageless, "age is")]
)
async def test_a_broken_store_fails_with_the_rule_that_it_breaks(store, rule):
    with pytest.raises(AssertionError, match=rule):
        await check_store(store())


class Doubting(MemoryStore):
    def __init__(self, strict):
        super().__init__()
        self.strict, self.written, self.doubted = strict, set(), set()

    async def roll_back(self):
        self.doubted |= self.written

    async def read(self, id):
        found = await super().read(id)
        return found and dataclasses.replace(found, doubtful=id in self.doubted)

    async def swap(self, id, *args, claim=False, **kwargs):
        self.written.add(id)
        return await (self.read(id) if claim and self.strict and id in self.doubted else super().swap(id, *args))


async def test_a_store_that_notices_rollbacks_must_not_let_a_claim_through():
    strict, lax = Doubting(True), Doubting(False)
    await check_store(strict, roll_back=strict.roll_back)
    with pytest.raises(AssertionError, match="doubtful entry"):
        await check_store(lax, roll_back=lax.roll_back)
