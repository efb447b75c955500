import asyncio
import importlib.metadata
import json
import os
import re
from collections import Counter
from types import SimpleNamespace

import pytest

from examples.rig.wire import Reply
from mrtr_state import Call, Flow, Guard, Policy, Refused, Sealer, interactive
from mrtr_state.cli import main
from mrtr_state.core.ledger import operator
from mrtr_state.core.ledger.records import Record, StoredRecord
from mrtr_state.guard import endpoints_of
from tests.desk import KEY, OTHER_KEY, says


def run(*argv):
    """The exit code, or the message that the command exits with."""
    try:
        main(argv)
    except SystemExit as exit:
        return exit.code
    return 0


def test_keygen_prints_a_new_key_each_time(capsys):
    assert [run("keygen"), run("keygen")] == [0, 0]
    one, two = capsys.readouterr().out.splitlines()
    assert Sealer([one, two]) and one != two


def test_version_is_the_packages(capsys):
    assert (run("--version"), capsys.readouterr().out) == (
        0,
        f"mrtr-state {importlib.metadata.version('mrtr-state')}\n",
    )


def test_help_names_the_commands(capsys):
    assert run("--help") == 0
    assert {"keygen", "free", "proxy"} <= set(capsys.readouterr().out.split())


def test_no_command_is_a_usage_error():
    assert run() == 2


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["localhost:3000/mcp", "--anonymous"], "must read"),
        (["http://user:hunter2@localhost/mcp", "--anonymous"], "no password"),
        (["http://localhost/mcp?key=hunter2", "--anonymous"], "no password or query"),
        (["http://localhost/mcp", "--anonymous", "--ttl", "nan"], "ttl must"),
        (["http://localhost/mcp", "--anonymous", "--port", "99999"], "port must"),
        (["http://localhost/mcp", "--principal-header", ""], "name alone"),
    ],
)
def test_a_proxy_that_cannot_work_names_the_fix(arguments, fix):
    message = run("proxy", *arguments, "--audience", "desk")
    assert fix in message and "hunter2" not in message


def test_a_proxy_must_say_who_is_calling(capsys):
    assert run("proxy", "http://localhost/mcp", "--audience", "desk") == 2
    assert "--principal-header --anonymous" in capsys.readouterr().err


async def test_free_leaves_a_running_leg_alone(monkeypatch, tmp_path):
    def free(text):
        return asyncio.to_thread(run, "free", text)

    assert "64 hex digits" in await free("my-key")
    assert "MRTR_STATE_STORE" in await free("0" * 64)
    monkeypatch.setenv("MRTR_STATE_KEYS", KEY)
    monkeypatch.setenv("MRTR_STATE_STORE", f"sqlite:///{tmp_path}/state.db")
    assert "no such record" in await free("0" * 64)

    guard = Guard.from_env(audience="desk")
    with pytest.raises(ZeroDivisionError):
        await guard.once("k", lambda: 1 / 0)
    with pytest.raises(Refused) as stuck:
        await guard.once("k", lambda: 1)
    record = re.search("[0-9a-f]{64}", str(stuck.value))[0]
    assert await free(f" {record.upper()}.\n") == 0
    assert "still running" in await guard.once("k", lambda: free(record))
    assert "ended after all" in await free(record)
    await guard.aclose()
    monkeypatch.setenv("MRTR_STATE_KEYS", OTHER_KEY)
    assert "unreadable" in await free(record)

    (tmp_path / "state.db").write_text("x" * 999)
    assert "cannot be reached" in await free(record)


@pytest.fixture
def command(capsys):
    async def command(*argv):
        return await asyncio.to_thread(run, *argv) or capsys.readouterr().out

    return command


@pytest.fixture(params=["sqlite", "redis", "postgres"])
async def stuck(request, monkeypatch, tmp_path, tag):
    """A store with a repeat window, an ended flow, and the `record` of one that died in its step "pay"."""
    kind = request.param
    store = f"sqlite:///{tmp_path}/state.db" if kind == "sqlite" else request.getfixturevalue(f"{kind}_url")
    monkeypatch.setenv("MRTR_STATE_KEYS", os.urandom(32).hex())
    monkeypatch.setenv("MRTR_STATE_STORE", store + f"?prefix={tag}[*]" * (kind == "redis"))
    guard, runs = Guard.from_env(audience=tag, ttl=0.5, policies={"look": Policy(repeat_window=60)}), []

    async def pay() -> str:
        runs.append("pay")
        await asyncio.sleep(60)

    @interactive(resume=True)
    async def refund(flow: Flow):
        await flow.step("hold", hold)
        return await flow.step("pay", pay)

    def hold() -> str:
        return "SECRET"

    async def handler(call):
        return says("Free." if call.name == "look" else await refund())

    call = Call("tools/call", "refund", {"idempotency_key": "SECRET"}, principal="ann\x1b[2J")
    record = re.search("[0-9a-f]{64}", Reply(await guard.handle(call, handler)).text)[0]
    await guard.handle(Call("tools/call", "look", {}), handler)
    await guard.once(0, hold)
    yield SimpleNamespace(record=record, guard=guard, runs=runs, retry=lambda: guard.handle(call, handler))
    await guard.aclose()


async def test_list_goes_through_every_page_of_flows(stuck, command):
    for key in range(1, 450):
        await stuck.guard.once(key, lambda: "SECRET")
    listed = [json.loads(line) for line in (await command("list", "--json")).splitlines()]
    assert Counter(each["phase"] for each in listed if each["phase"] != "unreadable") == {"ended": 450, "dead": 1}


async def test_list_stuck_has_one_escaped_line_for_the_dead_flow(stuck, command):
    (line,) = (line for line in (await command("list", "--stuck")).splitlines() if "unreadable" not in line)
    assert line.startswith(stuck.record) and line.endswith(r'refund  "ann\u001b[2J"  pay: in doubt')


def test_list_says_that_a_store_is_empty(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MRTR_STATE_KEYS", "11" * 32)
    monkeypatch.setenv("MRTR_STATE_STORE", f"sqlite:///{tmp_path}/mistyped.db")
    status, printed = run("list", "--stuck"), capsys.readouterr()
    assert (status, printed.out, "no records at all" in printed.err) == (0, "", True)


async def test_show_says_how_far_a_flow_got(stuck, command):
    assert "hold: finished" in await command("show", stuck.record)


async def test_show_says_when_there_is_no_such_record(stuck, command):
    assert "no such" in await command("show", "0" * 64)


async def test_no_command_prints_a_key_or_a_result(stuck, command):
    assert "SECRET" not in await command("show", stuck.record) + await command("list", "--json")


async def test_free_points_to_settle_for_a_step_in_doubt(stuck, command):
    assert "settle" in await command("free", stuck.record)


async def test_settle_takes_only_json(stuck, command):
    assert "takes JSON" in await command("settle", stuck.record, "pay", "--ran", "paid")


async def test_settle_lets_a_retry_go_on_with_the_result(stuck, command):
    assert "Settled" in await command("settle", stuck.record, "pay", "--ran", ' "paid" ')
    assert json.loads(await command("show", stuck.record, "--json"))["phase"] == "settled"
    assert (Reply(await stuck.retry()).text, stuck.runs) == ("paid", ["pay"])


async def test_a_store_with_three_methods_cannot_be_listed(desk):
    with pytest.raises(ValueError, match="cannot list"):
        await anext(endpoints_of(desk.a).config.ledger.records.scan())


def test_a_tasks_record_is_shown_as_one():
    record = Record("ended", None, 0, task=b"{}")
    assert operator.describe(bytes(32), StoredRecord(b"", record), 0)["phase"] == "task"
