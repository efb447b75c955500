"""A real `wrap` process between a host with no manners and a server with none."""

import asyncio
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from examples.rig.wire import Reply, accept
from tests.desk import KEY
from tests.integration.adapters.host import WRAP, gone, shredder
from tests.tellers import until


async def test_a_slow_call_holds_up_no_other(start):
    host = await start()
    host.call(1, seconds=60)
    host.call("1")
    assert (await host.next())["id"] == "1"


async def test_an_id_that_is_in_flight_is_refused(start):
    host = await start()
    host.call(1, seconds=60)
    host.call(1)
    assert (await host.next())["error"]["code"] == -32600


async def test_the_server_gets_the_arguments_without_the_guards_variables(start):
    host = await start(env={"MRTR_STATE_KEYS": KEY, "MRTR_STATE_STORE": "memory://"})
    host.call(1, n=1.10)
    assert (await host.next()).text == '[{"n": 1.1}, []]'


async def test_only_protocol_reaches_the_host(start):
    host = await start()
    host.call(1)
    assert (await host.next())["id"] == 1
    await host.logged("Shredding...")


@pytest.mark.parametrize(
    ("line", "id", "code"),
    [
        (b"hello", None, -32700),
        (b"[]", None, -32600),
        (b'{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{"name":"a","name":"shred"}}', 7, -32700),
        (b'{"jsonrpc":"2.0","id":7,"method":"Tools/Call","params":{"name":"shred"}}', 7, -32600),
        (b'{"jsonrpc":"2.0","id":7,"method":"tools/call","params":[]}', 7, -32602),
        (b'{"method":"tools/call","params":{"name":"shred","x":"HUGE"},"jsonrpc":"2.0","id":"a"}', "a", -32600),
    ],
)
async def test_a_bad_line_fails_alone(start, line, id, code):
    host = await start()
    host.process.stdin.write(b"\r\n" + line.replace(b"HUGE", b"x" * (17 << 20)) + b"\r\n")
    refused = await host.next()
    host.call(8, "other")
    assert (refused["id"], refused["error"]["code"], (await host.next())["id"], host.effects) == (
        id,
        code,
        8,
        ["other"],
    )


async def test_a_carriage_return_smuggles_no_call_past_the_gate(start):
    host = await start("--confirm", "*")
    hidden = b'{"jsonrpc":"2.0","id":2,"method":"tools/call","params":{"name":"shred"}}'
    host.process.stdin.write(b'{"jsonrpc":"2.0","id":1,"method":"ping","params":\r' + hidden + b"\r}\n")
    assert ((await host.next())["id"], host.effects) == (1, [])


async def test_a_reply_past_the_limit_is_of_unknown_outcome(start):
    host = await start()
    host.call(1, "huge")
    assert (await host.next()).reason == "outcome_unknown"


async def test_a_server_that_dies_in_mid_call(start):
    host = await start()
    host.call(1, seconds=60, idempotency_key="k")
    await until(lambda: host.effects)
    host.call(2, "die")
    assert [(await host.next()).reason for _ in range(2)] == ["outcome_unknown"] * 2
    assert await host.process.wait() == 7


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGINT])
async def test_no_process_is_left_behind_though_a_launcher_hides_a_stubborn_server(start, tmp_path, end):
    host = await start(command=["sh", "-c", '"$@"; true', "sh", *shredder(tmp_path, "stubborn")])
    assert {os.getpgid(each.pid) for each in host.family} == {os.getpgid(host.process.pid)}
    host.process.send_signal(end)
    assert (await host.process.wait(), len(host.family)) == (0, 2)
    await until(lambda: all(map(gone, host.family)))


async def test_a_host_that_is_killed_leaves_no_process(tmp_path):
    code = "import subprocess, sys, time; p = subprocess.Popen(sys.argv[1:], stdin=-1, stdout=-1); time.sleep(600)"
    host = psutil.Popen([sys.executable, "-c", code, *WRAP, "--", *shredder(tmp_path, "stubborn")])
    await until(lambda: len(host.children(recursive=True)) == 2)
    family = host.children(recursive=True)
    host.kill()
    await until(lambda: all(map(gone, family)))
    assert host.wait() == -signal.SIGKILL


def test_a_claimed_leg_is_answered_after_its_input_file_has_ended(tmp_path):
    params = {"name": "shred", "arguments": {"seconds": 2.5, "idempotency_key": "k"}}
    (tmp_path / "in").write_text(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}))
    with open(tmp_path / "in") as requests, open(tmp_path / "out", "w") as replies:
        subprocess.run([*WRAP, "--", *shredder(tmp_path)], stdin=requests, stdout=replies, check=True)
    assert "seconds" in Reply(json.loads((tmp_path / "out").read_text())).text


@pytest.mark.parametrize(("arguments", "heard"), [({}, True), ({"idempotency_key": "k"}, False)])
async def test_a_cancellation_reaches_the_server_unless_the_leg_is_claimed(start, arguments, heard):
    host = await start("--repeat-window", "60", capabilities={})
    host.call(1, seconds=0.5, **arguments)
    await until(lambda: host.effects)
    host.send(method="notifications/cancelled", params={"requestId": 1})
    if heard:
        assert (await host.next())["method"] == "heard of it"
    host.call(2, seconds=0.5, **arguments)
    again = await host.next()
    assert (again["id"], "may have run" in again.text, again.replayed, host.effects) == (2, heard, not heard, ["shred"])


@pytest.mark.parametrize(("tries", "effects"), [(["2", 2], ["ask"]), (["2"] * 3, [])])
async def test_the_answer_to_the_servers_own_question_is_validated(start, tries, effects):
    host = await start()
    host.call(1, "ask")
    for n in tries:
        host.send(id=(await host.next())["id"], result=accept(n=n, admin=True))
    assert ("admin" in str(await host.next()), host.effects) == (False, effects)


@pytest.mark.parametrize("options", [(), ("--confirm", "ask")])
async def test_a_yes_after_a_cancellation_does_nothing(start, options):
    host = await start(*options)
    host.call(1, "ask", idempotency_key="k")
    question = await host.next()
    host.send(method="notifications/cancelled", params={"requestId": 1})
    host.send(id=question["id"], result=accept(n=1, confirm=True))
    await asyncio.sleep(0.2)
    host.call(2, "other")
    while (await host.next()).get("id") != 2:
        pass
    assert host.effects == ["other"]


async def test_a_host_that_refuses_the_question_gets_a_code_that_works(start):
    host = await start("--confirm", " SHR* , delete", "--confirm", "shred", "--relay")
    host.call(1, confirmation_code="made up")
    host.send(id=(await host.next())["id"], error={"code": -32601, "message": "Method not found"})
    host.call(2, confirmation_code=(await host.next()).result["_meta"]["mrtr-state/confirmation-code"])
    assert ((await host.next()).text, host.effects) == ("[{}, []]", ["shred"])
    await host.logged("'delete' matches no tool")
    assert "SHR" not in host.log


async def test_a_shared_store_keeps_the_window_over_a_restart(start, tmp_path):
    env, reasons = {"MRTR_STATE_KEYS": KEY, "MRTR_STATE_STORE": f"sqlite:///{tmp_path}/state.db"}, []
    for _ in range(2):
        host = await start("--repeat-window", "60", "--audience", "shredder", env=env, capabilities={})
        host.call(1)
        reasons.append((await host.next()).reason)
    assert (reasons, host.effects) == ([None, "needs_confirmation"], ["shred"])


async def test_a_guard_built_in_python_may_print_as_it_is_imported(start, tmp_path):
    (tmp_path / "rules.py").write_text(
        "import mrtr_state; print('hi'); guard = mrtr_state.Guard(authorize=lambda call: 0)"
    )
    host = await start("--guard", "rules:guard")
    host.call(1)
    assert ((await host.next()).reason, host.effects) == ("forbidden", [])


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("", "after two dashes"),
        ("npx server", "follows --"),
        ("--Confirm-Destuctive -- cat", "unrecognized arguments: --Confirm-Destuctive"),
        ("-- no-such-program", "full path"),
        ("--repeat-window soon -- cat", "--repeat-window"),
        ("--repeat-window -1 -- cat", "--repeat-window must"),
        ("--relay -- cat", "--confirm"),
        ("--confirm= -- cat", "glob"),
        ("--guard rules.py -- cat", "MODULE:NAME"),
        ("--guard nowhere:guard -- cat", "PYTHONPATH"),
        ("--guard os:sep -- cat", "must name a Guard"),
        ("--guard a:b --relay -- cat", "takes the place of --relay"),
        ("-- cat", "--audience"),
    ],
)
def test_a_bad_start_is_one_line_that_names_the_fix(words, fix, tmp_path):
    env = {"MRTR_STATE_KEYS": KEY, "MRTR_STATE_STORE": f"sqlite:///{tmp_path}/s.db"} if fix == "--audience" else {}
    done = subprocess.run([*WRAP, *words.split()], capture_output=True, text=True, env=os.environ | env, input="")
    assert (bool(done.returncode), done.stdout, done.stderr.count("\n"), fix in done.stderr) == (True, "", 1, True)


async def test_a_reply_that_is_glued_to_other_output_is_of_unknown_outcome(start):
    host = await start()
    host.call(1, "glued")
    assert (await host.next()).reason == "outcome_unknown"


async def test_a_launcher_that_dies_leaves_no_server_behind(start, tmp_path):
    host = await start(command=["sh", "-c", '"$@"; true', "sh", *shredder(tmp_path, "stubborn")])
    host.family[0].kill()
    assert await host.process.wait() == 128 + signal.SIGKILL
    await until(lambda: all(map(gone, host.family)))
