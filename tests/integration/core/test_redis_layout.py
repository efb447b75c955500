"""The frozen Redis vector of docs/formats.md, on a real server."""

import json
from pathlib import Path

import redis

from mrtr_state.stores import RedisStore

TEXT = (Path(__file__).parents[2] / "vectors/v1.json").read_bytes()
V1 = json.loads(TEXT)


async def test_the_layout_of_the_redis_store(redis_url):
    redis.from_url(redis_url).set(V1["redis"]["key"], bytes.fromhex(V1["redis"]["hex"]), px=600_000)
    store = RedisStore(redis_url)
    entry = await store.read("id")
    assert (entry.version, entry.data) == (b"0123456789abcdef", b"\0data\xff")
    await store.aclose()
