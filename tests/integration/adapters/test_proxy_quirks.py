"""What real clients and upstreams get wrong, behind a real proxy process."""

import codecs
import json

import pytest
from aiohttp import web

from examples.rig.processes import free_port
from examples.rig.wire import Reply, request
from tests.desk import says
from tests.integration.adapters.upstream import RAW, Upstream, event, reply, stream
from tests.tellers import proxy

LOOK = {"name": "look", "annotations": {"readOnlyHint": True}}
PROGRESS = {"method": "notifications/progress", "params": {"progressToken": 1, "progress": 1}}


@pytest.fixture(scope="module")
def port():
    return free_port()


@pytest.fixture(scope="module")
def server(port):
    with proxy(f"http://127.0.0.1:{port}/mcp", "--principal-header", "x-user", "--confirm-destructive") as server:
        yield server.ready()


@pytest.fixture
async def upstream(port):
    upstream = Upstream()
    upstream.listing = {"tools": [LOOK]}
    await upstream.start(port)
    yield upstream
    await upstream.stop()


@pytest.fixture
def post(wire, server, tag):
    """On a session of 2025-11-25 of its own."""

    async def post(before=b"", **message):
        headers = {"x-user": tag, "mcp-session-id": tag, "content-type": "application/json"}
        data = before + json.dumps({"jsonrpc": "2.0", **message}).encode()
        async with wire.http.post(server.url, data=data, headers=headers) as response:
            return await response.text()

    return post


@pytest.fixture
def call(post):
    async def call(name="look", before=b"", **params):
        text = await post(before, id=1, method="tools/call", params={"name": name, **params})
        return Reply(json.loads(text.rpartition("data: ")[2]))

    return call


async def done(incoming, body):
    return reply(body, says("Done."))


def listings(upstream):
    messages = [json.loads(each[RAW]) for each in upstream.requests]
    return [each for each in messages if each["method"] == "tools/list"]


async def test_the_guards_own_request_has_an_id_of_32_bits(call, upstream):
    await call("shred")
    assert [type(each["id"]) is int and 0 < each["id"] < 1 << 31 for each in listings(upstream)] == [True]


async def test_a_listing_that_ends_with_an_empty_cursor_is_fetched_once(call, upstream):
    upstream.listing["nextCursor"] = ""
    upstream.script.append(done)
    assert ((await call()).text, len(listings(upstream))) == ("Done.", 1)


async def test_a_byte_order_mark_of_the_client_is_skipped(call, upstream):
    upstream.script.append(done)
    assert (await call(before=codecs.BOM_UTF8)).text == "Done."


@pytest.mark.parametrize(("encoding", "text"), [("utf-8-sig", "café"), ("latin-1", "caf\ufffd")])
async def test_a_reply_that_is_not_plain_utf_8_arrives(call, upstream, encoding, text):
    async def encoded(incoming, body):
        message = json.dumps({"jsonrpc": "2.0", "id": body["id"], **says("café")}, ensure_ascii=False)
        return web.Response(body=message.encode(encoding), content_type="application/json")

    upstream.script.append(encoded)
    assert (await call()).text == text


async def test_a_cancelled_keyed_call_gets_no_more_progress(post, upstream):
    async def cancelled_before_its_report(incoming, body):
        response = await stream(incoming)
        await post(method="notifications/cancelled", params={"requestId": 1})
        await response.write(event(PROGRESS) + event({"id": 1, **says("Done.")}))
        return response

    upstream.listing = {"tools": [{"name": "pay", "annotations": {"destructiveHint": False}}]}
    upstream.script.append(cancelled_before_its_report)
    heard = await post(id=1, method="tools/call", params={"name": "pay", "arguments": {"idempotency_key": "k"}})
    assert ("notifications/progress" in heard, len(upstream.calls)) == (False, 1)


async def test_the_refusal_of_a_call_that_asked_for_an_older_task_is_an_error(call, upstream):
    refused = await call("shred", task={})
    assert (refused["error"]["code"], refused.reason, upstream.calls) == (-31000, "declined", [])


async def test_a_subscription_to_tasks_without_the_extension_does_not_reach_the_upstream(wire, server, upstream):
    body, headers = request("subscriptions/listen", {"notifications": {"taskIds": ["T"]}}, "ann")
    async with wire.http.post(server.url, json=body, headers=headers) as response:
        assert (response.status, upstream.calls) == (400, [])
        assert (await response.json())["error"]["code"] == -32021
