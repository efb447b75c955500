"""What the middleware does that the proxy's tests do not reach."""

import asyncio
import json

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import Response

from examples.rig.wire import request
from mrtr_state import Guard, Policy
from mrtr_state.adapters.asgi import GuardMiddleware
from mrtr_state.adapters.asgi.events import EventReader, event
from tests.servers.teller import low_level
from tests.unit.approvals.team import approvals


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({}, "who is calling"),
        ({"anonymous": True, "principal_header": "x-user"}, "who is calling"),
        ({"principal_header": "X-User: alice"}, "name alone"),
        ({"anonymous": True, "guard": Guard()}, "audience"),
        ({"anonymous": True, "allowed_hosts": ["*"]}, "one name"),
        ({"anonymous": True, "allowed_hosts": "example.com"}, "lists"),
        ({"anonymous": True, "allowed_origins": ["example.com"]}, "scheme and host"),
    ],
)
def test_configuration_fails_at_start(options, fix):
    with pytest.raises((ValueError, TypeError), match=fix):
        GuardMiddleware(None, **{"guard": Guard(audience="desk")} | options)


async def act_behind(path):
    """The response to a call at /mcp, from a middleware at `path` that has a policy for a misspelled tool."""
    app = low_level().streamable_http_app()
    guard = Guard(audience="desk", principal=lambda call: "ann", policies={"atc": Policy()})
    transport = httpx2.ASGITransport(GuardMiddleware(app, guard, path=path))
    body, headers = request("tools/call", {"name": "act", "arguments": {"tag": "x"}}, None)
    async with app.router.lifespan_context(app), httpx2.AsyncClient(transport=transport) as http:
        return await http.post("http://127.0.0.1:1/mcp", json=body, headers=headers)


@pytest.mark.parametrize(("path", "status"), [("/mcp", 200), (" MCP/ ", 200), ("/elsewhere", 404)])
async def test_a_wrong_path_does_not_leave_the_endpoint_open(path, status):
    response = await act_behind(path)
    assert (response.status_code, "plain x" in response.text) == (status, False)


@pytest.mark.parametrize(("path", "reported"), [("/mcp", True), (" MCP/ ", True), ("/elsewhere", False)])
async def test_a_policy_for_no_tool_is_reported_at_the_first_guarded_call(path, reported, caplog):
    await act_behind(path)
    assert ("'atc' applies to nothing" in caplog.text) is reported


@given(
    st.lists(st.binary().filter(lambda data: b"\r" not in data)),
    st.sampled_from([b"\n", b"\r", b"\r\n"]),
    st.integers(1, 9),
    st.sampled_from([b"", b"\xef\xbb\xbf"]),
)
def test_events_come_back_however_the_stream_is_framed(datas, line_end, size, mark):
    text = mark + b"".join(event(data).removeprefix(b"event: message\n") for data in datas).replace(b"\n", line_end)
    reader = EventReader()
    assert [data for at in range(0, len(text), size) for data in reader.feed(text[at : at + size])] == datas


@pytest.mark.parametrize(
    ("path", "method", "url", "status"),
    [
        ("/mcp", "POST", "/mcp/x", 404),
        ("/mcp", "POST", "/MCP//x", 404),
        ("/", "POST", "/x", 404),
        ("/mcp", "GET", "/mcp/.well-known/x", 200),
        ("/mcp", "POST", "/mcpx", 200),
    ],
)
async def test_an_app_that_serves_every_path_below_its_own_is_not_open_there(path, method, url, status):
    app = GuardMiddleware(Response(), Guard(audience="desk"), anonymous=True, path=path)
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://127.0.0.1:1") as http:
        assert (await http.request(method, url)).status_code == status
        assert (await http.get("/mcp/x", headers={"last-event-id": "1"})).status_code == 404


def slow_app(effects):
    async def app(scope, receive, send):
        message = json.loads((await receive())["body"])
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        if message["method"] == "tools/call":
            await send({"type": "http.response.body", "body": event(b'{"method":"progress"}'), "more_body": True})
            await asyncio.sleep(5)
            effects.append("done")
        await send(
            {"type": "http.response.body", "body": event(json.dumps({"id": message.get("id"), "result": {}}).encode())}
        )

    return app


async def post(app, arguments, pause=0):
    """What a client gets that waits `pause` seconds before it reads."""
    body, headers = request("tools/call", {"name": "act", "arguments": arguments}, None)
    headers = [(name.encode(), value.encode()) for name, value in {**headers, "host": "localhost"}.items()]
    unread, got = asyncio.Queue(), []
    unread.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

    async def send(message):
        await asyncio.sleep(pause)
        got.append(message.get("body", b""))

    await app({"type": "http", "method": "POST", "path": "/mcp", "headers": headers}, unread.get, send)
    return b"".join(got)


@pytest.mark.parametrize("during", ["approve", "notify"])
async def test_a_call_that_is_cancelled_before_its_wait_spends_no_yes(clock, during):
    async def slowly(_):
        await asyncio.sleep(0.5)
        return True

    page = approvals(wait=25, notify=slowly if during == "notify" else None)
    guard = Guard(audience="desk", policy=Policy(approve=slowly if during == "approve" else True), approvals=page)
    app = GuardMiddleware(slow_app(effects := []), guard, anonymous=True)
    headers = {"mcp-session-id": "s", "mcp-protocol-version": "2025-11-25"}
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), headers=headers) as client:

        def send(method, params, **id):
            return client.post("http://localhost/mcp", json={"jsonrpc": "2.0", "method": method, "params": params} | id)

        call = asyncio.create_task(send("tools/call", {"name": "act"}, id=1))
        await asyncio.sleep(0.25)
        await send("notifications/cancelled", {"requestId": 1})
        await asyncio.sleep(1)
        (request,) = await page.pending()
        await page.decide(request.id, approve=True, by="meg")
        await call
    assert effects == []


@pytest.mark.parametrize(("key", "whole"), [(None, True), ("k", False)])
async def test_only_a_claimed_leg_leaves_a_slow_reader_behind(clock, key, whole):
    app = GuardMiddleware(slow_app(effects := []), Guard(audience="desk"), anonymous=True)
    assert (b"result" in await post(app, {"idempotency_key": key}, pause=13), effects) == (whole, ["done"])


async def test_a_mounted_middleware_drains_in_its_parents_lifespan(clock, caplog):
    app = GuardMiddleware(slow_app(effects := []), Guard(audience="desk"), anonymous=True)
    async with app.lifespan():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(post(app, {"idempotency_key": "k"}), 1)
    assert (effects, "no lifespan" in caplog.text) == (["done"], False)
    await post(GuardMiddleware(slow_app([]), Guard(audience="desk"), anonymous=True), {})
    assert "no lifespan" in caplog.text
