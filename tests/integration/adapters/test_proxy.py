"""A real proxy process between a client with no manners and an upstream with none."""

import asyncio
import gzip
import json
import os
from types import SimpleNamespace

import psutil
import pytest
from aiohttp import web

from examples.rig import processes
from examples.rig.processes import free_port
from examples.rig.wire import Wire
from tests.desk import KEY, asks, says
from tests.integration.adapters.upstream import RAW, STATE, Caller, Upstream, event, reply, stream
from tests.programs import program
from tests.tellers import proxy, until

PROGRESS = {"method": "notifications/progress", "params": {"progressToken": 1, "progress": 1}}


@pytest.fixture(scope="module")
def port():
    return free_port()


def start(port, *options):
    allowed = ("--allow-host", " MCP.example.com", "--allow-origin", "https://App.example.com/")
    return proxy(f"http://127.0.0.1:{port}/mcp", *(options or ("--principal-header", " X-User")), *allowed)


@pytest.fixture(scope="module")
def server(port):
    with start(port) as server:
        yield server.ready()
        assert "Traceback" not in server.output()


@pytest.fixture
async def upstream(port):
    upstream = Upstream()
    await upstream.start(port)
    yield upstream
    await upstream.stop()


@pytest.fixture
async def caller(wire, server, upstream):
    """Holds a token for the open question."""
    caller = Caller(wire, server.url)
    await caller.ask()
    upstream.calls.clear()
    return caller


def swap(old, new):
    return {"edit": lambda text: text.replace(old, new, 1)}


AMBIGUOUS = {
    "batch": ({"edit": lambda text: f"[{text}]"}, 400),
    "two messages": ({"edit": lambda text: text * 2}, 400),
    "empty": ({"edit": lambda text: ""}, 400),
    "repeated key": (swap('"name"', '"requestState": "forged", "name"'), 400),
    "repeated key, escaped": (swap('"room"', '"\\u0072oom": 1, "room"'), 400),
    "RequestState": ({"RequestState": "forged"}, 400),
    "request_state": ({"request_state": "forged"}, 400),
    "long s": ({"inputRe\u017fponses": {}}, 400),
    "Params": (swap('"params"', '"Params": {}, "params"'), 400),
    "Method alone": (swap('"method"', '"Method"'), 400),
    "Tools/Call": (swap("tools/call", "Tools/Call") | {"headers": {"mcp-method": "Tools/Call"}}, 400),
    "version in capitals": ({"_meta": {"IO.modelcontextprotocol/protocolVersion": "2025-11-25"}}, 400),
    "NaN": (swap('"cinder"', "NaN"), 400),
    "1e999": (swap('"cinder"', "1e999"), 400),
    "5,000 digits": (swap('"cinder"', "9" * 5000), 400),
    "lone surrogate": (swap("cinder", "\\ud800"), 400),
    "deep": (swap('"cinder"', "[" * 100_000 + "]" * 100_000), 400),
    "UTF-16": ({"edit": lambda text: text.encode("utf-16")}, 400),
    "no id": (swap('"id"', '"other"'), 400),
    "null id": (swap('"id"', '"id": null, "other"'), 400),
    "JSON-RPC 1": (swap('"2.0"', '"1.0"'), 400),
    "arguments in a list": ({"arguments": []}, 400),
    "gzip": ({"edit": lambda text: gzip.compress(text.encode()), "headers": {"content-encoding": "gzip"}}, 415),
    "plain text": ({"headers": {"content-type": "text/plain"}}, 415),
    "no user": ({"headers": {"x-user": None}}, 403),
    "user as a hop": ({"headers": {"connection": "x-user"}}, 403),
    "foreign origin": ({"headers": {"origin": "https://evil.example.com"}}, 403),
    "null origin": ({"headers": {"origin": "null"}}, 403),
    "rebound host": ({"headers": {"host": "evil.example.com"}}, 421),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
async def test_an_ambiguous_request_never_reaches_the_upstream(caller, upstream, name):
    options, status = AMBIGUOUS[name]
    refused = await caller.answer(**options)
    assert (refused.status, bool(refused["error"]["message"]), upstream.calls) == (status, True, [])


@pytest.mark.parametrize("name", AMBIGUOUS)
async def test_an_ambiguous_request_spends_nothing(caller, name):
    await caller.answer(**AMBIGUOUS[name][0])
    assert (await caller.answer()).text == "Booked."


@pytest.mark.parametrize("header", ["mcp-method", "mcp-name", "mcp-protocol-version"])
@pytest.mark.parametrize("value", [None, "2025-11-25", "=?base64?%?="])
async def test_headers_must_agree_with_the_body(caller, upstream, header, value):
    assert ((await caller.answer(headers={header: value}))["error"]["code"], upstream.calls) == (-32020, [])
    assert (await caller.answer(headers={"mcp-name": "=?base64?Ym9vaw==?="})).text == "Booked."


@pytest.mark.parametrize("chunked", [False, True])
async def test_an_oversized_body_is_refused(server, upstream, chunked):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    head = b"POST /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    size = 2**24 + 1
    body = b"transfer-encoding: chunked\r\n\r\n%x\r\n%s" % (size, b" " * size)
    writer.write(head + (body if chunked else b"content-length: %d\r\n\r\n" % size))
    assert (await reader.readexactly(12), upstream.requests) == (b"HTTP/1.1 413", [])
    writer.close()


async def test_two_principal_headers_are_refused(caller, upstream):
    headers = [("x-user", "alice"), ("x-user", "bob"), ("content-type", "application/json")]
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "book"}}
    async with caller.wire.http.post(caller.url, data=json.dumps(body), headers=headers) as response:
        assert (response.status, upstream.calls) == (403, [])


async def test_what_the_upstream_gets(caller, upstream):
    caller.token, numbers = None, '{"a":19.90,"b":9007199254740993,"c":0.1000000000000000055511151231257827,"d":1E2}'
    headers = {"mcp-param-region": "eu", "connection": "x-hop", "x-hop": "1", "te": "trailers", "last-event-id": "7"}
    headers |= {"origin": "https://app.example.com", "host": "mcp.example.com"}
    await caller.answer(
        headers=headers, inputResponses={"room": {}}, **swap('"arguments": {}', f'"arguments":{numbers}')
    )
    (seen,) = upstream.calls
    assert numbers.encode() in seen[RAW] and b"inputResponses" not in seen[RAW]
    assert (seen.headers["mcp-param-region"], seen.headers["authorization"]) == ("eu", "Bearer alice")
    assert not {"x-hop", "te", "last-event-id"} & {name.lower() for name in seen.headers}


async def test_a_token_is_bound_to_the_query(caller, upstream):
    assert ((await caller.answer(query="?tenant=other")).reason, upstream.calls) == ("invalid_request_state", [])


async def test_the_upstream_gets_its_own_state_back(caller, upstream):
    await caller.answer()
    assert json.loads(upstream.calls[0][RAW])["params"]["requestState"] == STATE


async def test_only_the_paths_that_mcp_needs_are_forwarded(wire, server, upstream):
    async def status(method, path, **options):
        async with wire.http.request(method, f"http://127.0.0.1:{server.port}{path}", **options) as response:
            return response.status

    metadata = "/.well-known/oauth-protected-resource"
    for path in ("/", "/admin", "/mcp/x", "/mcp/%2e%2e/admin", f"{metadata}/%2e%2e/admin", f"{metadata}x"):
        assert await status("GET", path) == 404
    assert [await status("POST", metadata), await status("PUT", "/mcp")] == [404, 405]
    assert [await status("GET", "/mcp", data=b"{}"), await status("GET", "/healthz")] == [405, 200]
    assert upstream.requests == []
    for path in (metadata, f"{metadata}/mcp", "/mcp/"):
        assert await status("GET", path, headers={"last-event-id": "7"}) == 200
    assert [each.path for each in upstream.requests] == [metadata, f"{metadata}/mcp", "/mcp"]
    assert "last-event-id" not in upstream.requests[2].headers


async def test_an_upstream_that_is_down_is_reported_as_having_run_nothing(caller, upstream, port):
    await upstream.stop()
    down = await caller.answer()
    await upstream.start(port)
    assert (down.status, "Nothing ran" in down.text, type(down["id"])) == (502, True, int)


async def test_an_upstream_that_is_down_spends_no_token(caller, upstream, port):
    await upstream.stop()
    await caller.answer()
    await upstream.start(port)
    assert ((await caller.answer()).text, len(upstream.calls)) == ("Booked.", 1)


@pytest.fixture(params=[401, 403, 400, 307, 429])
def status(request):
    return request.param


@pytest.fixture
async def rejected(caller, upstream, status):
    async def reject(incoming, body):
        answer = {"error": {"code": -32020, "message": "Header mismatch"}} if status == 400 else {}
        return reply(body, answer, status=status, headers={"www-authenticate": "Bearer x", "location": "/elsewhere"})

    upstream.script.append(reject)
    return await caller.answer()


async def test_a_rejection_keeps_its_challenge(rejected, upstream, status):
    assert (rejected.status, rejected.headers["www-authenticate"], len(upstream.calls)) == (status, "Bearer x", 1)


async def test_a_rejection_loses_its_location(rejected):
    assert "location" not in rejected.headers


async def test_a_rejection_spends_no_token(rejected, caller):
    assert (await caller.answer()).text == "Booked."


@pytest.mark.parametrize(
    "fault", ["500", "hangs up", "no JSON", "other id", "cut stream", "endless event", "huge body"]
)
async def test_an_upstream_that_breaks_after_it_got_the_call_is_never_tried_again(caller, upstream, fault):
    async def broken(incoming, body):
        if fault in ("500", "other id"):
            return reply(body, asks(state=STATE), status=500) if fault == "500" else reply({"id": 0}, asks(state=STATE))
        if fault in ("no JSON", "huge body"):
            return web.Response(text=STATE * (3 << 20 if fault == "huge body" else 1))
        if fault != "hangs up":
            await (await stream(incoming)).write(
                event(PROGRESS) + b"data: " + b"x" * (fault != "cut stream" and 33 << 20)
            )
        incoming.transport.close()
        return web.Response()

    upstream.script.append(broken)
    first, again = await caller.answer(), await caller.answer()
    assert (first.reason, again.reason, len(upstream.calls)) == ("outcome_unknown", "outcome_unknown", 1)
    assert STATE not in first.raw


async def test_a_slow_upstream_is_given_up_at_ttl(wire, upstream, port):
    with start(port, "--anonymous", "--ttl", "1") as server:
        caller = Caller(wire, server.ready().url)
        for key in ("", "k"):
            upstream.script.append(lambda incoming, body: asyncio.sleep(60))
            late = await caller.answer(arguments={"idempotency_key": key}, headers={"authorization": None})
            assert late.reason == "outcome_unknown"
    assert len(upstream.calls) == 2


async def test_a_failed_listing_runs_nothing(wire, server, upstream, tag):
    upstream.listings.append(web.Response(status=500))
    failed = await Caller(wire, server.url).answer(headers={"x-user": tag}, arguments={"idempotency_key": tag})
    assert (failed.status, upstream.calls) == (502, [])


async def test_only_a_good_listing_is_kept_for_each_user(wire, server, upstream, tag):
    upstream.listings.append(web.Response(status=500))
    for user in (tag, tag, tag, f"{tag}2"):
        await Caller(wire, server.url).answer(headers={"x-user": user}, arguments={"idempotency_key": tag})
    listings = [each.headers["x-user"] for each in upstream.requests if each not in upstream.calls]
    assert listings == [tag, tag, f"{tag}2"]


@pytest.fixture
async def streamed(caller, upstream):
    """What the caller got while the upstream held its replies back, and what it got in all."""
    go_on = asyncio.Event()

    async def talk(incoming, body):
        response = await stream(incoming)
        await response.write(event(PROGRESS))
        await go_on.wait()
        for id in (0, body["id"], body["id"]):
            await response.write(event({"id": id, **asks(state=STATE)}))
        return response

    upstream.script.append(talk)
    async with caller.post() as response:
        early = await response.content.readuntil(b"\n\n")
        go_on.set()
        return early, early + await response.content.read()


async def test_a_notification_passes_at_once(streamed):
    assert b"notifications/progress" in streamed[0]


async def test_no_event_carries_an_id_or_unsealed_state(streamed):
    _, text = streamed
    assert (text.count(b"requestState"), STATE.encode() in text, b"id: " in text) == (1, False, False)


async def test_the_stream_is_read_to_its_end_after_the_client_is_gone(caller, upstream):
    async def talk(incoming, body):
        response = await stream(incoming)
        for _ in range(10):
            await response.write(event(PROGRESS))
            await asyncio.sleep(0.03)
        await response.write(event({"id": body["id"], **says("Late.")}))
        return response

    upstream.script.append(talk)
    (await caller.post()).close()
    again = await caller.answer()
    assert (again.text, again.replayed, len(upstream.calls)) == ("Late.", True, 1)


async def test_connections_to_the_upstream_are_used_again(caller, upstream):
    async def as_stream(incoming, body):
        response = await stream(incoming)
        await response.write(event({"id": body["id"], **says("Done.")}))
        await asyncio.sleep(0.01)
        return response

    caller.token, peers = None, set()
    for _ in range(10):
        upstream.script.append(as_stream)
        await caller.answer()
        peers.add(upstream.calls[-1].protocol)
        await asyncio.sleep(0.05)
    assert len(peers) < 5


@pytest.mark.parametrize("method", ["tools/call", "GET"])
async def test_memory_does_not_grow_with_the_length_of_a_stream(wire, upstream, port, method):
    async def flood(incoming, body):
        response, chunk = await stream(incoming), event({"method": "notifications/message", "params": "x" * 8000})
        for _ in range(25_000):
            await response.write(chunk)
        await response.write(event({"id": body.get("id"), **says("Done.")}))
        return response

    with start(port) as server:
        caller, process = Caller(wire, server.ready().url), psutil.Process(server.popen.pid)
        await caller.ask()
        upstream.script.append(flood)
        before, peak, size = process.memory_info().rss, 0, 0
        async with wire.http.get(server.url) if method == "GET" else caller.post() as response:
            await asyncio.sleep(1)  # A client that falls behind must slow the upstream, not fill the proxy.
            async for chunk in response.content.iter_any():
                peak, size = max(peak, process.memory_info().rss), size + len(chunk)
    assert size > 200e6 and peak - before < 20e6


@pytest.fixture(scope="module")
def terminated():
    """What became of a proxy that got SIGTERM in the middle of a call, while a client was listening."""

    async def listen(incoming, body):
        await (await stream(incoming)).write(b": hello\n\n")
        await asyncio.sleep(60)

    async def slow(incoming, body):
        server.popen.terminate()
        await asyncio.sleep(0.5)
        return reply(body, says("Done."))

    async def play():
        await (upstream := Upstream()).start(port)
        upstream.script += [listen, slow]
        try:
            async with Wire() as wire, wire.http.get(server.ready().url) as listening:
                answer, heard = await Caller(wire, server.url).answer(), await listening.read()
                await asyncio.wait_for(until(lambda: server.popen.poll() is not None), 15)
        finally:
            await upstream.stop()
        return SimpleNamespace(answer=answer, heard=heard, status=server.popen.returncode, log=server.output())

    with start(port := free_port()) as server:
        return asyncio.run(play())


def test_sigterm_lets_a_call_finish(terminated):
    assert terminated.answer.text == "Done."


def test_sigterm_ends_listening_streams(terminated):
    assert terminated.heard == b": hello\n\n"


def test_sigterm_is_a_clean_exit(terminated):
    assert (terminated.status, "ERROR" in terminated.log) == (0, False)


async def test_with_authorization_as_the_principal_a_refreshed_token_is_a_new_user(wire, upstream, port):
    with start(port, "--principal-header", "authorization") as server:
        caller = Caller(wire, server.ready().url)
        await caller.ask()
        assert (await caller.answer(headers={"authorization": "Bearer alice.2"})).reason == "invalid_request_state"
        caller.token = None
        assert (await caller.answer(headers={"authorization": None})).questions


async def test_the_health_check_fails_with_the_store(wire, port):
    env = {"MRTR_STATE_KEYS": os.urandom(32).hex(), "MRTR_STATE_STORE": f"redis://127.0.0.1:{port}"}
    with proxy(f"http://127.0.0.1:{port}/mcp", "--anonymous", env=env) as server:
        async with wire.http.get(f"http://127.0.0.1:{server.ready().port}/healthz") as response:
            assert response.status == 503


async def test_an_older_clients_cancel_reaches_the_upstream_unless_the_leg_is_claimed(wire, server, upstream, tag):
    def post(**message):
        headers = {"x-user": "ann", "mcp-session-id": tag, "mcp-protocol-version": "2025-11-25"}
        return wire.http.post(server.url, json={"jsonrpc": "2.0", **message}, headers=headers)

    async def cancelled_meanwhile(incoming, body):
        async with post(method="notifications/cancelled", params={"requestId": 7}) as cancel:
            return reply(body, says(str(cancel.status)))

    for key, status in [(tag, "202"), ("", "200")]:
        upstream.script.append(cancelled_meanwhile)
        async with post(
            id=7, method="tools/call", params={"name": "book", "arguments": {"idempotency_key": key}}
        ) as call:
            assert (await call.json())["result"]["content"][0]["text"] == status
    assert len(upstream.calls) == 3


async def test_a_browser_can_read_the_guards_own_replies(caller):
    origin = {"origin": "https://app.example.com"}
    for options in ({}, {}, {"requestState": "forged"}, {"edit": lambda text: ""}):
        allowed = (await caller.answer(headers=origin, **options)).headers.getall("access-control-allow-origin")
        assert allowed == [origin["origin"]]


async def test_a_browser_on_a_foreign_origin_can_read_nothing(caller):
    assert (
        "access-control-allow-origin" not in (await caller.answer(headers={"origin": "https://evil.example"})).headers
    )


async def test_an_error_keeps_the_upstreams_status(caller, upstream):
    async def busy(incoming, body):
        return reply(body, {"error": {"code": -32000, "message": "Slow down."}}, status=429)

    upstream.script.append(busy)
    assert (await caller.answer()).status == 429


@pytest.mark.parametrize(
    ("status", "answer", "runs_again"),
    [(429, "error", True), (402, None, True), (431, None, True), (429, "result", False), (302, None, False)],
)
async def test_only_a_status_that_proves_that_nothing_ran_gives_the_claim_back(
    caller, upstream, status, answer, runs_again
):
    async def turn_away(incoming, body):
        answers = {"error": {"error": {"code": -32000, "message": "Slow down"}}, "result": says("Done.")}
        return reply(body, answers.get(answer, {}), status=status)

    upstream.script.append(turn_away)
    assert ((await caller.answer()).status == status) is runs_again
    upstream.script.clear()
    await caller.answer()
    assert len(upstream.calls) == 1 + runs_again


async def test_the_upstream_is_asked_not_to_compress(caller, upstream):
    await caller.answer()
    assert upstream.calls[0].headers.getall("accept-encoding") == ["identity"]


async def test_calls_that_come_together_share_one_listing(wire, server, upstream, tag):
    await asyncio.gather(*(wire.call(server.url, f"tool{n % 3}", {"idempotency_key": n}, user=tag) for n in range(200)))
    assert (len(upstream.calls), len(upstream.requests)) == (200, 201)


async def test_the_proxy_closes_an_idle_connection_when_it_is_told_to(port):
    with start(port, "--anonymous", "--keep-alive", "1") as server:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.ready().port)
        writer.write(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n")
        assert (await reader.read()).endswith(b'"ok"}')
        writer.close()


async def test_health_says_when_redis_is_full(wire, port, tmp_path):
    with processes.redis(tmp_path, "--maxmemory", 1, program=program("redis-server")) as full:
        env = {"MRTR_STATE_KEYS": KEY, "MRTR_STATE_STORE": f"redis://127.0.0.1:{full.ready().port}"}
        with proxy(f"http://127.0.0.1:{port}/mcp", "--anonymous", env=env) as server:
            async with wire.http.get(f"http://127.0.0.1:{server.ready().port}/healthz") as response:
                assert (response.status, "maxmemory" in server.output()) == (503, True)
