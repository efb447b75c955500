"""The decorator on each framework, with the official clients of each protocol version."""

import asyncio
import importlib
import subprocess
import sys

import pytest
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.server import MCPServer
from mcp_types import CreateMessageResult, ElicitResult, ErrorData, ListRootsResult, TextContent
from pydantic import BaseModel

from examples.rig.processes import ROOT, python
from mrtr_state import Flow, Guard, interactive, protect
from tests.clients import VERSIONS, User, typescript_call
from tests.programs import python_with
from tests.servers.concierge import concierge

CINDER, ATLANTIS = {"room": "cinder"}, {"room": "atlantis"}
STDIO = [sys.executable, "-m", "tests.servers.concierge"]
REASON = "mrtr-state/reason"


@pytest.fixture(params=["MCPServer", "FastMCP"])
def framework(request):
    if request.param == "MCPServer":
        return MCPServer
    import fastmcp

    return fastmcp.FastMCP


@pytest.fixture(params=VERSIONS)
def mode(request):
    return request.param


@pytest.fixture
def effects():
    return []


@pytest.fixture
def connect(framework, effects, mode):
    def connect(user=None, guard=None, **options):
        protect(server := concierge(framework("concierge"), effects), guard)
        return Client(getattr(server, "_mcp_server", server), mode=mode, elicitation_callback=user, **options)

    return connect


@pytest.fixture(scope="module")
def url():
    with python("tests.servers.concierge") as server:
        yield server.ready().url


async def test_a_bad_answer_is_asked_again(connect, effects, mode):
    async with connect(user := User(ATLANTIS, CINDER)) as client:
        await client.call_tool("book", {"tags": []})
        assert client.protocol_version == VERSIONS[mode]
    assert ("Please answer again" in user.asked[1], effects) == (True, ["cinder"])


async def test_each_round_starts_from_the_arguments(connect):
    async with connect(User(ATLANTIS, CINDER)) as client:
        assert (await client.call_tool("book", {"tags": []})).content[0].text == "Booking 1: cinder, 1 tags."


@pytest.mark.parametrize(("answers", "reason"), [([None], "declined"), ([ATLANTIS] * 3, "invalid_answer")])
async def test_a_flow_without_an_answer_ends_in_a_reason(connect, effects, answers, reason, caplog):
    async with connect(User(*answers)) as client:
        ended = await client.call_tool("book", {"tags": [], "idempotency_key": "k"})
    assert (ended.is_error, ended.meta[REASON], effects) == (True, reason, [])
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.parametrize("answers", [[None], [ATLANTIS] * 3])
async def test_a_flow_without_an_answer_frees_its_key(connect, effects, answers, caplog):
    async with connect(User(*answers, CINDER)) as client:
        _, first, again = [await client.call_tool("book", {"tags": [], "idempotency_key": "k"}) for _ in range(3)]
    assert (first.structured_content, effects) == (again.structured_content, ["cinder"])
    assert not [record for record in caplog.records if record.exc_info]


async def test_a_client_that_cannot_be_asked_gets_the_options(connect, effects):
    async with connect() as client:
        assert "basalt, cinder" in (await client.call_tool("book", {"tags": []})).content[0].text
    assert effects == []


async def test_a_client_that_cannot_be_asked_calls_again_with_its_choice(connect, effects):
    async with connect() as client:
        await client.call_tool("book", {"tags": []})
        await client.call_tool("book", {"tags": [], "room": "cinder"})
    assert effects == ["cinder"]


async def test_a_permission_revoked_while_the_user_thinks_stops_the_flow(connect, effects):
    revoked = []

    async def think(params):
        revoked.append(True)
        return CINDER

    async with connect(User(think), Guard(authorize=lambda call: not revoked)) as client:
        assert ((await client.call_tool("book", {"tags": []})).meta[REASON], effects) == ("forbidden", [])


@pytest.mark.filterwarnings("ignore:.*deprecated")
async def test_a_question_that_is_no_form_gets_its_answer(connect):
    async def opened(context, params):
        return ElicitResult(action="accept" if params.url == "https://bank.example.com/1" else "decline")

    async def roots(context):
        return ListRootsResult(roots=[{"uri": "file:///a"}])

    async def sample(context, params):
        return CreateMessageResult(role="assistant", model="m", content=TextContent(text="Hello"))

    async with connect(opened, list_roots_callback=roots, sampling_callback=sample) as client:
        assert (await client.call_tool("everything", {})).structured_content == {"result": ["file:///a", "Hello"]}


async def test_a_prompt_can_ask(connect):
    async with connect(User({"word": "Hi"})) as client:
        assert (await client.get_prompt("greet", {"name": "Ann"})).messages[0].content.text == "Hi Ann"


async def test_a_resource_template_can_ask(connect):
    async with connect(User(CINDER)) as client:
        assert (await client.read_resource("room://2")).contents[0].text == "cinder on 2"


async def test_a_decline_outside_tools_is_an_error_with_a_reason(connect):
    async with connect(User(None, None)) as client:
        for declined in (client.get_prompt("greet", {"name": "Ann"}), client.read_resource("room://3")):
            with pytest.raises(MCPError) as raised:
                await declined
            assert raised.value.data["reason"] == "declined"


@pytest.mark.parametrize("mode", ["legacy"])
async def test_an_older_session_gets_ten_rounds(connect):
    async with connect(user := User(*({f"sure {number}": True} for number in range(99)))) as client:
        assert ((await client.call_tool("nag", {})).meta[REASON], len(user.asked)) == ("declined", 10)


@pytest.mark.parametrize("mode", ["legacy"])
async def test_an_older_clients_error_counts_as_a_cancel(connect, effects):
    async def broken(context, params):
        return ErrorData(code=-32603, message="No screen.")

    async with connect(broken) as client:
        assert "dismissed" in (await client.call_tool("book", {"tags": []})).content[0].text


@pytest.mark.parametrize("mode", ["legacy"])
async def test_cancelling_a_call_that_waits_for_an_older_client_frees_the_key(connect, effects):
    asked, arguments = asyncio.Event(), {"tags": [], "idempotency_key": "k"}

    async def away(params):
        asked.set()
        await asyncio.sleep(3600)

    async with connect(User(away, CINDER)) as client:
        call = asyncio.create_task(client.call_tool("book", arguments))
        await asked.wait()
        call.cancel()
        await asyncio.sleep(0.2)
        assert not (await client.call_tool("book", arguments)).is_error
    assert effects == ["cinder"]


class Receipt(BaseModel):
    total: int


@pytest.mark.parametrize("returns", [str, Receipt, list[Receipt], dict[str, int], int | None, None])
async def test_the_decorator_changes_no_schema(framework, returns):
    if framework is MCPServer:
        from mcp.server.mcpserver import Context
    else:
        from fastmcp import Context

    async def listing(fn):
        fn.__name__, fn.__doc__ = "pay", "Pay."
        (server := framework("shop")).tool()(fn)
        async with Client(getattr(server, "_mcp_server", server)) as client:
            return (await client.list_tools()).tools

    async def plain(ctx: Context, receipt: Receipt, count: int = 1) -> returns: ...
    async def pay(ctx: Context, flow: Flow, receipt: Receipt, count: int = 1) -> returns: ...

    assert await listing(interactive(pay)) == await listing(plain)


async def test_an_unprotected_server_refuses_the_call(framework, effects):
    server = concierge(framework("concierge"), effects)
    async with Client(getattr(server, "_mcp_server", server)) as client:
        assert ((await client.call_tool("book", {"tags": [], "room": "cinder"})).is_error, effects) == (True, [])


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_server_process_with_the_official_client(url, mode, transport):
    process = StdioServerParameters(command=STDIO[0], args=STDIO[1:], cwd=ROOT)
    target = url if transport == "http" else stdio_client(process, sys.__stderr__)
    async with Client(target, mode=mode, elicitation_callback=User(ATLANTIS, CINDER)) as client:
        assert (await client.call_tool("book", {"tags": []})).content[0].text.endswith("cinder, 1 tags.")


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_1_x_client(url, transport):
    command = [python_with("mcp1"), "tests/servers/old_client.py", *([url] if transport == "http" else STDIO)]
    words = subprocess.check_output(command, cwd=ROOT, text=True, timeout=120).split()
    assert (words[0], words[3]) == ("2025-11-25", "cinder,")


def test_the_typescript_client(url, mode):
    report = typescript_call(mode, "book", {"tags": []}, [CINDER], url)
    assert (report["version"], report["result"]["content"][0]["text"].split()[2]) == (VERSIONS[mode], "cinder,")


async def test_a_stateless_server_cannot_ask_an_older_client_so_the_fallback_stands():
    with python("tests.servers.concierge", "--stateless") as server:
        async with Client(server.ready().url, mode="legacy", elicitation_callback=User()) as client:
            assert (await client.call_tool("book", {"tags": []})).meta[REASON] == "declined"
            assert not (await client.call_tool("book", {"tags": [], "room": "cinder"})).is_error
        assert server.output().count("made its own key") == 1


@pytest.mark.parametrize("kind", ["mcpserver", "fastmcp", "fastmcp, mounted"])
async def test_a_leg_that_dies_before_its_first_step_resumes_where_the_adapter_sees_the_function(kind):
    framework = MCPServer if kind == "mcpserver" else importlib.import_module("fastmcp").FastMCP
    server, runs = framework("desk"), []

    @server.tool()
    @interactive(resume=True)
    async def refund(flow: Flow, idempotency_key: str) -> str:
        runs.append(1)
        await asyncio.sleep(60 * (len(runs) == 1))
        return "Refunded."

    if "mounted" in kind:
        server, inner = framework("root"), server
        server.mount(inner)
    protect(server, Guard(ttl=0.5))
    async with Client(getattr(server, "_mcp_server", server)) as client:
        texts = [(await client.call_tool("refund", {"idempotency_key": "k"})).content[0].text for _ in range(2)]
    assert ("ran for too long" in texts[0], texts[1]) == (True, "Refunded.")
