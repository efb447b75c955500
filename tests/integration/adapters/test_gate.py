"""How each adapter gets the gate's question to a client. tests/integration/promises has what the gate promises."""

import pytest

from tests.clients import User, python_client
from tests.tellers import Tellers
from tests.unit.gate.calls import code_of


@pytest.fixture(scope="module", params=["lowlevel", "mcpserver", "fastmcp", "asgi", "proxy"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def windowed(kind, redis_url, tmp_path_factory):
    with Tellers(tmp_path_factory.mktemp("gate"), redis_url, kind, **{"repeat-window": 60}) as tellers:
        yield tellers


@pytest.fixture(scope="module")
def confirmed(kind, redis_url, tmp_path_factory):
    with Tellers(tmp_path_factory.mktemp("gate"), redis_url, kind, confirm="act") as tellers:
        yield tellers


async def test_a_code_is_listed_for_the_tool_that_may_need_one(windowed, wire):
    tools = (await wire.send(windowed.a.url, "tools/list", {})).result
    if "nextCursor" in tools:
        tools["tools"] += (await wire.send(windowed.a.url, "tools/list", {"cursor": tools["nextCursor"]})).result[
            "tools"
        ]
    assert [tool["name"] for tool in tools["tools"] if "confirmation_code" in str(tool)] == ["act"]


async def test_a_code_runs_a_repeat_once(windowed, wire, tag):
    flow = windowed.flow(wire, tag, ask=False)
    await flow.start(capabilities={})
    flow.arguments["confirmation_code"] = code_of(await flow.start(capabilities={}))
    assert [(await flow.start(on=windowed.b, capabilities={})).reason for _ in range(2)] == [None, "repeated"]
    assert flow.effects == [0, 0]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_official_client_is_asked_wherever_it_can_be(confirmed, tag, mode):
    user = User({"confirm": "yes"}, {"confirm": True}, None)
    async with python_client(confirmed.a.url, mode=mode, elicitation_callback=user) as client:
        failed = [(await client.call_tool("act", {"tag": tag, "ask": False})).is_error for _ in range(2)]
    askable = mode == "auto" or confirmed.kind not in ("asgi", "proxy")
    assert (failed, confirmed.effects(tag)) == ([not askable, True], [0] * askable)
