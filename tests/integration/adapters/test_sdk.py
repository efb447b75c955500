"""What is particular to the official SDK."""

import asyncio
import contextlib
from typing import Annotated

import httpx2
import pytest
from mcp import Client
from mcp.server import MCPServer
from mcp.server.auth.provider import AccessToken
from mcp.server.mcpserver import Elicit, Resolve
from mcp.server.request_state import RequestStateBoundary, RequestStateSecurity
from pydantic import BaseModel, Field

from examples.rig.serving import bearer_auth
from examples.rig.wire import Reply, accept, request
from mrtr_state import Guard, Policy, protect
from tests.clients import User
from tests.desk import KEY
from tests.servers.concierge import concierge
from tests.servers.teller import low_level

KEYED = {"name": "book", "arguments": {"tags": [], "room": "cinder", "idempotency_key": "1"}}


@contextlib.asynccontextmanager
async def posting(server):
    """Sends raw requests through the server's own HTTP stack, as a client that cannot be asked."""
    app = server.streamable_http_app(json_response=True)
    async with app.router.lifespan_context(app), httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as http:

        async def post(params, user=None, **options):
            body, headers = request("tools/call", params, user, **{"capabilities": {}} | options)
            return Reply((await http.post("http://127.0.0.1:1/mcp", json=body, headers=headers)).json())

        yield post


async def test_a_subscription_to_tasks_without_the_extension_is_rejected():
    protect(server := MCPServer("desk"))
    body, headers = request("subscriptions/listen", {"notifications": {"taskIds": ["T"]}}, None)
    app = server.streamable_http_app()
    async with app.router.lifespan_context(app), httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as http:
        response = await asyncio.wait_for(http.post("http://127.0.0.1:1/mcp", json=body, headers=headers), 20)
    assert response.json()["error"]["code"] == -32021


class Count(BaseModel):
    count: int = Field(le=8)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_tool_that_uses_resolve_keeps_working(mode):
    protect(server := MCPServer("desk"))

    def how_many() -> Elicit[Count]:
        return Elicit("How many?", Count)

    def how_many_more(first: Annotated[Count, Resolve(how_many)]) -> Elicit[Count]:
        return Elicit(f"{first.count}, and how many more?", Count)

    @server.tool()
    def add(a: Annotated[Count, Resolve(how_many)], b: Annotated[Count, Resolve(how_many_more)]) -> int:
        return a.count + b.count

    counts = [9, 2, 3] if mode == "auto" else [2, 3]
    async with Client(server, mode=mode, elicitation_callback=User(*({"count": n} for n in counts))) as client:
        assert (await client.call_tool("add", {})).structured_content == {"result": 5}


async def test_a_resolved_tool_runs_once_for_a_resend():
    protect(server := MCPServer("desk"))
    effects = []

    def how_many() -> Elicit[Count]:
        return Elicit("How many?", Count)

    @server.tool()
    def take(answer: Annotated[Count, Resolve(how_many)]) -> None:
        effects.append(answer.count)

    async with posting(server) as post:
        asked = await post({"name": "take"}, capabilities={"elicitation": {}})
        leg = {"name": "take", "requestState": asked.token}
        leg["inputResponses"] = dict.fromkeys(asked.questions, accept(count=2))
        assert [(await post(leg, capabilities={"elicitation": {}})).replayed for _ in range(2)] == [False, True]
    assert effects == [2]


def test_the_guard_takes_the_place_of_the_sdks_sealing_once():
    server = MCPServer("desk")
    position = [isinstance(each, RequestStateBoundary) for each in server.middleware].index(True)
    guard = Guard()
    assert protect(server, guard) is guard is server.middleware[position].guard
    assert not any(isinstance(each, RequestStateBoundary) for each in server.middleware)
    with pytest.raises(RuntimeError, match="already protected"):
        protect(server)


def test_what_cannot_be_protected_gets_the_list_of_what_can(tmp_path):
    with pytest.raises(TypeError, match=r"MCPServer.*low-level.*FastMCP.*GuardMiddleware.*proxy.*Guard\.handle"):
        protect(MCPServer("desk").streamable_http_app())
    with pytest.raises(TypeError, match="must be a Guard"):
        protect(MCPServer("desk"), KEY)
    with pytest.raises(ValueError, match="Give the server a name"):
        protect(MCPServer(), Guard(keys=KEY, store=f"sqlite:///{tmp_path}/state.db"))


async def test_the_users_bind_principal_is_kept(caplog):
    security = RequestStateSecurity(keys=[KEY], ttl=5, bind_principal=lambda ctx: ctx.request.headers["x-user"])
    with pytest.raises(ValueError, match="Keep one"):
        protect(MCPServer("desk", request_state_security=security), Guard(principal=lambda call: "x"))
    protect(server := concierge(MCPServer("desk", request_state_security=security), []))
    assert "Guard(ttl=5)" in caplog.text
    async with posting(server) as post:
        assert [(await post(KEYED, user)).replayed for user in ("ann", "bob", "ann")] == [False, False, True]


async def test_a_refreshed_token_is_the_same_user():
    protect(server := concierge(MCPServer("desk", **bearer_auth()), []))
    async with posting(server) as post:
        assert [(await post(KEYED, user)).replayed for user in ("ann", "ann.2", "bob")] == [False, True, False]


@pytest.mark.parametrize("verified", [True, False])
async def test_a_key_needs_a_verified_subject(verified):
    class NoSubject:
        async def verify_token(self, token):
            return AccessToken(token=token, client_id="shared", scopes=[])

    auth, effects = bearer_auth() | {"token_verifier": NoSubject()} if verified else {}, []
    protect(server := concierge(MCPServer("desk", **auth), effects))
    async with posting(server) as post:
        assert ((await post(KEYED, "ann")).reason, effects) == ("forbidden", [])


async def test_the_guards_own_results_are_stamped_like_the_servers():
    protect(server := MCPServer("desk", version="7"), Guard(authorize=lambda call: False))
    async with posting(server) as post:
        result = (await post({"name": "any"})).result
        malformed = await post({"name": "any", "arguments": []})
    assert result["resultType"] == "complete"
    assert result["_meta"]["io.modelcontextprotocol/serverInfo"] == {"name": "desk", "version": "7"}
    assert malformed["error"]["code"] == -32602


@pytest.mark.parametrize("make", [low_level, lambda: concierge(MCPServer("desk"), [])])
async def test_a_policy_for_nothing_is_reported(make, caplog):
    server = make()
    real = "book" if isinstance(server, MCPServer) else "act"
    protect(server, Guard(policies={real: Policy(require_key=True), "bok": Policy()}))
    async with posting(server) as post:
        assert [(await post({"name": real})).reason for _ in range(2)] == ["key_required"] * 2
    assert [record.args for record in caplog.records if record.levelname == "ERROR"] == [("bok",)]


PLAIN = {"name": "book", "arguments": {"tags": [], "room": "cinder"}}


def with_a_failing_bind_principal(effects):
    security = RequestStateSecurity(keys=[KEY], bind_principal=lambda ctx: ctx.request.headers["x-user"])
    protect(server := concierge(MCPServer("desk", request_state_security=security), effects))
    return server


async def test_a_bind_principal_that_fails_breaks_no_plain_call():
    async with posting(with_a_failing_bind_principal(effects := [])) as post:
        assert ((await post(PLAIN)).reason, effects) == (None, ["cinder"])


async def test_a_bind_principal_that_fails_gets_no_key_through():
    async with posting(with_a_failing_bind_principal(effects := [])) as post:
        assert ((await post(KEYED)).reason, effects) == ("forbidden", [])


async def test_a_bind_principal_that_fails_gets_no_token_through():
    asks = {"capabilities": {"elicitation": {}}}
    async with posting(with_a_failing_bind_principal(effects := [])) as post:
        leg = PLAIN | {"requestState": (await post(PLAIN, **asks)).token, "inputResponses": {}}
        assert ((await post(leg, **asks)).reason, effects) == ("invalid_request_state", [])
