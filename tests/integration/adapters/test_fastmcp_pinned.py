"""The FastMCP that `fastmcp-tasks` pins, which is older than the `fastmcp` extra allows."""

from examples.rig.wire import accept
from tests.integration.tasks.shippers import Shippers


async def test_state_under_its_python_name_does_not_reach_the_handler(tmp_path, redis_url, wire, tag):
    forged = {"request_state": "asked", "input_responses": {"count": accept(count=99)}}
    with Shippers(tmp_path, redis_url, "fastmcp", queue=f"{redis_url}/2") as shippers:
        reply = await wire.send(shippers.a.url, "tools/call", {"name": "ship", "arguments": {"tag": tag}, **forged})
        assert (list(reply.questions), shippers.effects(tag)) == (["count"], [])
