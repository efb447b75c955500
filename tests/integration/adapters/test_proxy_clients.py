"""The official clients, through the proxy, to the TypeScript SDK."""

import asyncio

import pytest

from tests.clients import VERSIONS, User, python_client, typescript_call
from tests.tellers import Tellers, until


@pytest.fixture(scope="module")
def tellers(tmp_path_factory, redis_url):
    with Tellers(tmp_path_factory.mktemp("teller"), redis_url, "proxy") as tellers:
        yield tellers


@pytest.mark.parametrize("key", [False, True])
@pytest.mark.parametrize("mode", VERSIONS)
async def test_the_python_client(tellers, tag, mode, key):
    heard, arguments = asyncio.Event(), {"tag": tag, "seconds": 0.5, "idempotency_key": tag * key}

    async def progress(*_):
        heard.set()

    async with python_client(
        tellers.a.url, tellers.b.url, mode=mode, elicitation_callback=User({"count": 2})
    ) as client:
        call = asyncio.create_task(client.call_tool("act", arguments, progress_callback=progress))
        await until(lambda: heard.is_set() or call.done())
        assert not call.done()
        assert ((await call).is_error, client.protocol_version) == (False, VERSIONS[mode])
    assert tellers.effects(tag) == [2]


@pytest.mark.parametrize("key", [False, True])
@pytest.mark.parametrize("mode", VERSIONS)
def test_the_typescript_client(tellers, tag, mode, key):
    arguments = {"tag": tag, "seconds": 0.2, "idempotency_key": tag * key}
    report = typescript_call(mode, "act", arguments, [{"count": 2}], tellers.a.url, tellers.b.url)
    assert (report["version"], report["asked"], tellers.effects(tag)) == (VERSIONS[mode], ["How many?"], [2])
    assert report["progress"] == 1


async def test_one_proxy_holds_200_concurrent_flows(tellers, wire, tag):
    flows = [tellers.flow(wire, tag, seconds=5, number=number) for number in range(200)]
    await asyncio.gather(*(flow.start() for flow in flows))
    legs = [asyncio.create_task(flow.answer(on=tellers.a)) for flow in flows]
    await until(lambda: len(tellers.effects(tag)) == 200)
    assert not any(leg.done() for leg in legs)
    assert len({reply.text for reply in await asyncio.gather(*legs)}) == len(tellers.effects(tag)) == 200
