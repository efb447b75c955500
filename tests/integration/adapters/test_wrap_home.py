"""What `wrap` remembers in the user's home, from one process to the next."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.adapters.host import PATIENCE, shredder

WINDOW = ("--repeat-window", "60")


@pytest.fixture
def folder():
    return Path(os.environ["HOME"], ".mrtr-state")


@pytest.fixture
def call(start):
    """One call, in a `wrap` of its own."""

    async def call(*options, arguments={}, **settings):  # noqa: B006
        host = await start(*options, capabilities={}, **settings)
        host.call(1, **arguments)
        call.host = host
        return await host.next()

    return call


@pytest.mark.parametrize("arguments", [{}, {"idempotency_key": "1"}])
async def test_a_window_outlives_its_process(call, arguments):
    reasons = [(await call(*WINDOW, arguments=arguments)).reason for _ in range(3)]
    assert (reasons, call.host.effects) == ([None, "needs_confirmation", "needs_confirmation"], ["shred"])


async def test_a_code_outlives_its_process(call):
    code = (await call("--confirm", "*", "--relay")).result["_meta"]["mrtr-state/confirmation-code"]
    reasons = [(await call("--confirm", "*", "--relay", arguments={"confirmation_code": code})).reason for _ in "12"]
    assert (reasons, call.host.effects) == ([None, "repeated"], ["shred"])


@pytest.mark.parametrize("options", [(), ("--audience", "files")])
async def test_an_idempotency_key_does_not_outlive_its_process(call, options):
    for _ in range(2):
        await call(*options, arguments={"idempotency_key": "1"})
    assert call.host.effects == ["shred"] * 2


async def test_an_idempotency_key_holds_within_its_process(start):
    host = await start(*WINDOW)
    for id in (1, 2):
        host.call(id, idempotency_key="1")
        reply = await host.next()
    assert (reply.replayed, host.effects) == (True, ["shred"])


@pytest.mark.parametrize("differs", ["environment", "command"])
async def test_servers_that_differ_share_no_window(call, tmp_path, differs):
    for mode in ("test", "live"):
        await call(
            *WINDOW, **{"env": {"MODE": mode}} if differs == "environment" else {"command": shredder(tmp_path, mode)}
        )
    assert call.host.effects == ["shred"] * 2


async def test_an_audience_outlasts_a_change_of_the_environment(call):
    for mode in ("test", "live"):
        await call(*WINDOW, "--audience", "files", env={"MODE": mode})
    assert call.host.effects == ["shred"]


async def test_nothing_is_made_before_it_is_needed(call, folder):
    await call()
    assert (call.host.effects, folder.exists()) == (["shred"], False)


async def test_the_folder_is_for_its_owner_alone(call, folder):
    folder.mkdir(mode=0o755)
    await call(*WINDOW)
    modes = {path.name: path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())}
    assert ({"key", "state.db"} <= modes.keys(), set(modes.values())) == (True, {0})


async def test_processes_that_start_at_once_share_one_window(start):
    hosts = await asyncio.gather(*(start(*WINDOW, capabilities={}) for _ in range(4)))
    for host in hosts:
        host.call(1)
    reasons = [(await host.next()).reason for host in hosts]
    assert (reasons.count("needs_confirmation"), hosts[0].effects) == (3, ["shred"])


async def test_the_memory_store_remembers_nothing(call, folder):
    for _ in range(2):
        await call(*WINDOW, env={"MRTR_STATE_STORE": "memory://"})
    assert (call.host.effects, folder.exists()) == (["shred"] * 2, False)


@pytest.mark.parametrize("fault", ["a file in its place", "no such home", "no HOME", "a damaged key"])
async def test_a_folder_that_cannot_be_used_gives_way_to_memory(start, folder, fault):
    if fault == "a file in its place":
        folder.touch()
    if fault == "a damaged key":
        folder.mkdir()
        (folder / "key").write_text("half")
    env = {"no such home": {"HOME": str(folder / "nowhere")}, "no HOME": {"HOME": ""}}.get(fault, {})
    host = await start(*WINDOW, env=env, capabilities={})
    for id in (1, 2):
        host.call(id)
        await host.next()
    host.process.stdin.close()
    await host.status()
    assert (host.effects, "nothing outlives this process" in host.log) == (["shred"], True)


@pytest.mark.parametrize("words", [("list", "--stuck"), ("inbox",)], ids=" ".join)
def test_no_command_takes_a_folder_that_cannot_be_used_for_an_empty_one(folder, words):
    folder.mkdir()
    (folder / "key").write_text("half")
    command, env = [sys.executable, "-m", "mrtr_state", *words], os.environ | {"BROWSER": "true"}
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert (ended.returncode, "is damaged" in ended.stderr) == (1, True)


async def test_the_operators_commands_find_its_records(call):
    await call(arguments={"name": "die", "idempotency_key": "1"})
    listed = subprocess.check_output([sys.executable, "-m", "mrtr_state", "list", "--stuck", "--json"])
    assert json.loads(listed)["name"] == "die"
