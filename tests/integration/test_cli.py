import asyncio
import importlib.metadata
import json
import os
import re
from collections import Counter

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


def test_keygen_version_and_help(capsys):
    assert [run("keygen"), run("keygen"), run("--version"), run("--help"), run()] == [0, 0, 0, 0, 2]
    one, two, version, *help = capsys.readouterr().out.splitlines()
    assert Sealer([one, two]) and one != two
    assert version == f"mrtr-state {importlib.metadata.version('mrtr-state')}"
    assert {"keygen", "free", "proxy"} <= set(" ".join(help).split())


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


@pytest.mark.parametrize("kind", ["sqlite", "redis", "postgres"])
async def test_list_show_and_settle(kind, request, monkeypatch, tmp_path, capsys, tag):
    async def command(*argv):
        return await asyncio.to_thread(run, *argv) or capsys.readouterr().out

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
    for key in range(450):
        await guard.once(key, hold)
    listed = [json.loads(line) for line in (await command("list", "--json")).splitlines()]
    assert Counter(each["phase"] for each in listed if each["phase"] != "unreadable") == {"ended": 450, "dead": 1}
    (line,) = (line for line in (await command("list", "--stuck")).splitlines() if "unreadable" not in line)
    assert line.startswith(record) and line.endswith(r'refund  "ann\u001b[2J"  pay: in doubt')
    assert "hold: finished" in (shown := await command("show", record)) and "SECRET" not in shown + str(listed)
    assert ("no such" in await command("show", "0" * 64), "settle" in await command("free", record)) == (True, True)
    assert "takes JSON" in await command("settle", record, "pay", "--ran", "paid")
    assert "Settled" in await command("settle", record, "pay", "--ran", ' "paid" ')
    assert json.loads(await command("show", record, "--json"))["phase"] == "settled"
    assert (Reply(await guard.handle(call, handler)).text, runs) == ("paid", ["pay"])
    await guard.aclose()


async def test_a_store_with_three_methods_cannot_be_listed(desk):
    with pytest.raises(ValueError, match="cannot list"):
        await anext(endpoints_of(desk.a).config.ledger.records.scan())


def test_a_tasks_record_is_shown_as_one():
    record = Record("ended", None, 0, task=b"{}")
    assert operator.describe(bytes(32), StoredRecord(b"", record), 0)["phase"] == "task"
