"""Servers that nobody here wrote, through `wrap`, under the official clients."""

import asyncio
import json
import subprocess
import sys

import pytest
from fastmcp.server.providers.addressing import hashed_backend_name
from mcp import Client, MCPError, StdioServerParameters, types

from examples.rig.processes import ROOT
from tests.programs import node, python_with, reference_server
from tests.tellers import until

# The official clients pass on few variables, and an installed copy of the package may not be this one.
WRAP = ["env", f"PYTHONPATH={ROOT}/src", sys.executable, "-m", "mrtr_state", "wrap"]
CLIENTS = ["python 2", "python 1", "typescript"]


def play(client, calls, answers, *command):
    runner = [python_with("mcp1") if client == "python 1" else sys.executable, ROOT / "tests/servers/stdio_client.py"]
    runner = [node(), ROOT / "tests/js/stdio_client.ts"] if client == "typescript" else runner
    script = json.dumps({"calls": calls, "answers": answers})
    return json.loads(subprocess.check_output([*runner, script, *WRAP, *command], timeout=120))


@pytest.fixture
def tally(tmp_path):
    """A file, and a call that adds one stroke to it each time that it runs."""
    (path := tmp_path / "tally").write_text(".")
    return path, ["edit_file", {"path": str(path), "edits": [{"oldText": ".", "newText": "|."}]}]


@pytest.mark.parametrize("client", CLIENTS)
def test_the_filesystem_server_edits_only_after_a_yes(client, tally):
    path, edit = tally
    calls = [["read_text_file", {"path": str(path)}], edit, edit, edit, edit]
    options = ("--confirm-destructive", "--repeat-window", "60", "--", *reference_server("filesystem"), path.parent)
    report = play(client, calls, [False, True, False, True], *options)
    assert (report["reasons"], path.read_text()) == (["ok", "declined", "ok", "repeated", "ok"], "||.")
    assert ["already ran" in text for text in report["asked"]] == [False, False, True, True]


@pytest.mark.parametrize("client", CLIENTS[:2])
@pytest.mark.parametrize(
    ("options", "reasons", "strokes"),
    [
        ("--confirm-destructive", ["declined"] * 2, "."),
        ("--confirm-destructive --relay", ["needs_confirmation", "ok"] * 2, "||."),
        ("--repeat-window 60", ["ok", "needs_confirmation", "ok"], "||."),
    ],
)
def test_a_client_that_declares_no_elicitation(client, tally, options, reasons, strokes):
    path, edit = tally
    report = play(client, [edit, edit], None, *options.split(), "--", *reference_server("filesystem"), path.parent)
    assert (report["reasons"], path.read_text()) == (reasons, strokes)


@pytest.mark.parametrize(
    ("client", "version"), [*zip(CLIENTS, ["2026-07-28", "2025-11-25", "2026-07-28"], strict=True)]
)
def test_the_git_server_makes_a_branch_only_after_a_yes(client, version, tmp_path):
    def git(words):
        return subprocess.check_output(["git", *words.split()], cwd=tmp_path, text=True)

    git("init -b main")
    git("-c user.name=test -c user.email=test@example.com commit --allow-empty -m first")
    no, yes = (["git_create_branch", {"repo_path": str(tmp_path), "branch_name": name}] for name in ("no", "yes"))
    calls = [["git_status", {"repo_path": str(tmp_path)}], no, yes, yes]
    options = ("--confirm", "git_create_*", "--repeat-window", "60", "--", *reference_server("git"))
    report = play(client, calls, [False, True, False], *options)
    assert (report["version"], report["reasons"]) == (version, ["ok", "declined", "ok", "repeated"])
    assert git("branch --format=%(refname:short)").split() == ["main", "yes"]


async def tour(command):
    """What a client sees of everything that server-everything offers."""
    seen = {"progress": [], "asked": [], "logs": [], "updates": []}

    async def elicit(context, params):
        seen["asked"].append(params.model_dump())
        return types.ElicitResult(action="accept", content={"name": "Ann", "check": True, "integer": 7})

    async def sample(context, params):
        seen["asked"].append(params.model_dump())
        return types.CreateMessageResult(role="assistant", model="m", content=types.TextContent(text="Hi"))

    async def roots(context):
        return types.ListRootsResult(roots=[types.Root(uri="file:///rooms", name="rooms")])

    async def log(params):
        seen["logs"].append(params.data)

    async def progress(*report):
        seen["progress"].append(report)

    async def notified(message):
        if getattr(message, "method", "") == "notifications/resources/updated":
            seen["updates"].append(message.params.uri)

    callbacks = {"elicitation_callback": elicit, "sampling_callback": sample, "list_roots_callback": roots}
    server = StdioServerParameters(command=command[0], args=command[1:])
    async with Client(server, **callbacks, logging_callback=log, message_handler=notified) as client:
        await until(lambda: any("Roots updated" in str(each) for each in seen["logs"]))
        document = (resources := await client.list_resources()).resources[0].uri
        seen["results"] = [
            *(resources, await client.list_tools(), await client.list_prompts(), await client.read_resource(document)),
            await client.get_prompt("args-prompt", {"city": "Oslo"}),
            await client.call_tool(
                "trigger-long-running-operation", {"duration": 0.3, "steps": 3}, progress_callback=progress
            ),
            await client.call_tool("trigger-sampling-request", {"prompt": "Greet"}),
            await client.call_tool("get-structured-content", {"location": "Chicago"}),
            *[
                await client.call_tool(name, {})
                for name in ("trigger-elicitation-request", "get-roots-list", "get-tiny-image", "echo", "none")
            ],
        ]
        with pytest.raises(MCPError) as unknown:
            await client.get_prompt("none")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.call_tool("trigger-long-running-operation", {"duration": 1, "steps": 1}), 0.2)
        await client.session.subscribe_resource(document)
        await client.call_tool("toggle-subscriber-updates", {})
        await until(lambda: seen["updates"])
        logs = [each for each in seen["logs"] if "Subscribe" in str(each)]
    return seen | {
        "error": str(unknown.value),
        "logs": logs,
        "updates": seen["updates"][0],
        "progress": seen["progress"][:2],
    }


@pytest.mark.filterwarnings("ignore::mcp.shared.exceptions.MCPDeprecationWarning")
async def test_with_no_option_the_everything_server_is_the_same_through_wrap():
    command = reference_server("everything")
    bare, wrapped = await tour(command), await tour([*WRAP, "--", *command])
    assert (wrapped, len(bare["asked"]), len(bare["progress"]), len(bare["logs"])) == (bare, 2, 2, 1)


def test_the_typescript_client_can_read_the_refusal_of_a_call_that_asked_for_an_older_task():
    script = {"calls": [["simulate-research-query", {"topic": "rooms"}]] * 3, "answers": [False, True, False]}
    client = [node(), ROOT / "tests/js/older_tasks_client.ts", json.dumps(script)]
    options = ("--confirm", "simulate-*", "--repeat-window", "60", "--", *reference_server("everything"))
    endings = json.loads(subprocess.check_output([*client, *WRAP, *options], timeout=120))
    assert endings == [[-31000, "declined"], "taskCreated", [-31000, "repeated"]]


@pytest.mark.parametrize("options", [("--confirm", "pay"), ("--approve", "pay", "--approve-wait", "0")], ids=str)
async def test_a_pattern_covers_a_tools_alias_in_fastmcp(tmp_path, options):
    (effects := tmp_path / "effects").touch()
    words = [*WRAP[1:], *options, "--", sys.executable, str(ROOT / "tests/servers/shop.py"), str(effects)]
    async with Client(StdioServerParameters(command="env", args=["BROWSER=true", *words])) as client:
        reply = await client.call_tool(hashed_backend_name("shop", "pay"), {})
    assert (effects.read_text(), "mrtr-state/reason" in reply.meta) == ("", True)
