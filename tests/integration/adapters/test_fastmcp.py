"""What is particular to FastMCP."""

import contextlib

import pytest
from fastmcp import FastMCP
from fastmcp.exceptions import InsufficientScopeError
from fastmcp.server.middleware import AuthMiddleware, Middleware
from fastmcp.server.middleware.rate_limiting import RateLimitError
from fastmcp.server.providers.addressing import hashed_backend_name
from fastmcp.server.transforms.search import RegexSearchTransform
from mcp import Client, MCPError

from examples.rig.wire import accept
from mrtr_state import Flow, Guard, Policy, interactive, protect
from tests.clients import User
from tests.desk import KEY
from tests.servers.concierge import concierge

REASON, REPLAYED = "mrtr-state/reason", "mrtr-state/replayed"


async def test_protecting_the_root_covers_mounted_servers():
    root, effects = FastMCP("root"), []
    root.mount(concierge(FastMCP("child"), effects), namespace="desk")
    protect(root)
    async with Client(root._mcp_server, elicitation_callback=User({"room": "atlantis"}, {"room": "cinder"})) as client:
        replies = [await client.call_tool("desk_book", {"tags": [], "idempotency_key": "k"}) for _ in range(2)]
    assert (replies[1].meta[REPLAYED], effects) == (True, ["cinder"])


@pytest.fixture(params=["tool", "mounted tool", "middleware", "mounted middleware"])
def pay_while(request):
    """Sends one keyed call for each state of the caller's permission. Returns their reasons, and the effects."""
    where, allowed, effects = request.param, [False], []

    def check(context):
        return allowed[0]

    server = owner = FastMCP("desk", middleware=[AuthMiddleware(auth=check)] if "middleware" in where else [])
    if "mounted" in where:
        (server := FastMCP("root")).mount(owner)

    @owner.tool(auth=check if "tool" in where else None)
    def pay() -> str:
        effects.append("pay")
        return "secret receipt"

    async def pay_while(*permissions):
        async with Client(server._mcp_server) as client:
            reasons = []
            for allowed[0] in permissions:
                reasons.append((await client.call_tool("pay", {"idempotency_key": "k"})).meta.get(REASON))
        return reasons, effects

    protect(server)
    return pay_while


async def test_a_denial_is_not_replayed(pay_while):
    assert await pay_while(False, True) == (["forbidden", None], ["pay"])


async def test_a_caller_gets_no_replay_while_revoked(pay_while):
    assert await pay_while(True, False, True) == ([None, "forbidden", None], ["pay"])


async def test_a_token_is_bound_to_the_tools_version():
    protect(server := FastMCP("desk"))
    for version in ("1", "2"):

        @server.tool(version=version)
        @interactive
        async def pay(flow: Flow) -> None:
            await flow.confirm("sure", "Pay?")

    async with Client(server._mcp_server, elicitation_callback=User()) as client:
        one, two = ({"fastmcp": {"version": version}} for version in ("1", "2"))
        asked = await client.session.call_tool("pay", {}, meta=one, allow_input_required=True)
        leg = {"request_state": asked.request_state, "input_responses": {"sure": accept(sure=True)}}
        with pytest.raises(MCPError, match="Invalid or expired"):
            await client.call_tool("pay", {}, meta=two, **leg)
        assert not (await client.call_tool("pay", {}, meta=one, **leg)).is_error


async def test_a_hashed_alias_does_not_escape_the_tools_policy():
    from fastmcp.apps import FastMCPApp

    server, app, effects = FastMCP("desk"), FastMCPApp("shop"), []

    @app.tool(model=True)
    def pay() -> None:
        effects.append("pay")

    server.add_provider(app)
    protect(server, Guard(policies={"pay": Policy(require_key=True)}))
    alias = hashed_backend_name("shop", "pay")
    async with Client(server._mcp_server) as client:
        assert (await client.call_tool(alias, {})).meta[REASON] == "key_required"
        assert not (await client.call_tool(alias, {"idempotency_key": "k"})).is_error
        await client.call_tool("pay", {"idempotency_key": "k"})
    assert effects == ["pay"]


def test_a_random_name_is_no_audience(tmp_path):
    with pytest.raises(ValueError, match="Give the server a name"):
        protect(FastMCP(), Guard(keys=KEY, store=f"sqlite:///{tmp_path}/state.db"))


def test_a_missing_hook_fails_at_start():
    server = FastMCP("desk")
    server._mcp_server = None
    with pytest.raises(RuntimeError, match="has no"):
        protect(server)


@pytest.mark.parametrize("kind", ["renamed tool", "prompt", "template", "resource"])
async def test_the_auth_middleware_of_a_server_mounted_two_deep_guards_every_replay(kind):
    allowed = [True]
    child = concierge(FastMCP("child", middleware=[AuthMiddleware(auth=lambda context: allowed[0])]), [])
    child.resource("room://all")(lambda: "secret")
    (middle := FastMCP("middle")).mount(child, namespace="a")
    (root := FastMCP("root")).mount(middle, namespace="b", tool_names={"a_book": "reserve"})
    protect(root, Guard(policy=Policy(idempotency_key=lambda call: "k")))
    async with Client(root._mcp_server, elicitation_callback=User({"room": "cinder", "word": "Hi"})) as client:

        async def send():
            if kind == "renamed tool":
                return await client.call_tool("b_reserve", {"tags": []})
            if kind == "prompt":
                return await client.get_prompt("b_a_greet", {"name": "Ann"})
            return await client.read_resource(f"room://b/a/{2 if kind == 'template' else 'all'}")

        assert [(await send()).meta.get(REPLAYED) for _ in range(2)] == [None, True]
        allowed[0] = False
        try:
            reason = (await send()).meta[REASON]
        except MCPError as error:
            reason = error.data["reason"]
        assert reason == "forbidden"


@pytest.mark.parametrize("by", ["middleware", "tool"])
async def test_a_rate_limit_spends_no_key_unless_the_tool_ran(by):
    limited, effects = [True], []

    class Limit(Middleware):
        async def on_call_tool(self, context, call_next):
            if by == "middleware" and limited:
                raise RateLimitError
            return await call_next(context)

    protect(server := FastMCP("desk", middleware=[Limit()]))

    @server.tool
    def pay() -> None:
        effects.append("pay")
        if limited:
            raise RateLimitError

    async with Client(server._mcp_server) as client:
        with contextlib.suppress(MCPError):
            assert (await client.call_tool("pay", {"idempotency_key": "k"})).is_error
        limited.clear()
        assert (await client.call_tool("pay", {"idempotency_key": "k"})).is_error is (by == "tool")
    assert effects == ["pay"]


async def test_a_transform_that_calls_tools_past_the_guard_is_reported_at_start(caplog):
    protect(server := FastMCP("desk", transforms=[RegexSearchTransform()]))
    async with Client(server._mcp_server):
        assert "RegexSearchTransform lets one tool call others" in caplog.text


async def test_a_refusal_names_the_scopes_that_the_caller_lacks():
    class NeedsScope(AuthMiddleware):
        async def on_call_tool(self, context, call_next):
            raise InsufficientScopeError(["rooms:write"])

    protect(server := concierge(FastMCP("desk", middleware=[NeedsScope(auth=lambda context: True)]), []))
    async with Client(server._mcp_server) as client:
        refused = await client.call_tool("book", {"tags": [], "idempotency_key": "k"})
    assert (refused.meta[REASON], "rooms:write" in refused.content[0].text) == ("forbidden", True)
