"""A call that waits for its approval, under the official client: its progress, and its end when that client leaves."""

import asyncio
import contextlib
import os
import sys

import pytest
from mcp import Client, StdioServerParameters, stdio_client

from examples.rig import processes
from tests.clients import python_client
from tests.desk import KEY
from tests.servers.vault import make_guard

WAYS = ["mcpserver", "json", "fastmcp", "asgi", "wrap"]


class Vault:
    def __init__(self, folder):
        self._effects = folder / "effects"
        self._effects.touch()
        self.store, self.url = f"sqlite:///{folder}/state.db", None
        self.env = {"MRTR_STATE_KEYS": KEY, "MRTR_STATE_STORE": self.store, "VAULT_EFFECTS": str(self._effects)}

    def effects(self, door):
        return self._effects.read_text().split().count(door)

    def client(self, mode):
        if self.url:
            return python_client(self.url, bearer=None, mode=mode)
        server = [sys.executable, "-m", "tests.servers.vault", "stdio"]
        words = ["-m", "mrtr_state", "wrap", "--guard", "tests.servers.vault:guard", "--", *server]
        wrap = StdioServerParameters(command=sys.executable, args=words, env=os.environ | self.env, cwd=processes.ROOT)
        return Client(stdio_client(wrap, sys.__stderr__), mode=mode)


@pytest.fixture(params=WAYS, scope="module")
def vault(request, tmp_path_factory):
    vault = Vault(tmp_path_factory.mktemp("vault"))
    vault.way = request.param
    with contextlib.ExitStack() as stack:
        if vault.way != "wrap":
            vault.url = (
                stack.enter_context(processes.python("tests.servers.vault", vault.way, env=vault.env)).ready().url
            )
        yield vault


@pytest.fixture
async def approvals(vault):
    guard, approvals = make_guard(keys=KEY, store=vault.store)
    yield approvals
    await guard.aclose()


async def request_for(approvals, door):
    async with asyncio.timeout(60):
        while not (found := [each for each in await approvals.pending() if each.call.arguments["door"] == door]):
            await asyncio.sleep(0.05)
    return found[0]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_waiting_call_reports_progress_until_its_yes(vault, approvals, tag, mode):
    reports = asyncio.Queue()

    async def report(progress, total, message):
        reports.put_nowait(progress)

    async with vault.client(mode) as client:
        call = asyncio.create_task(client.call_tool("unlock", {"door": tag}, progress_callback=report))
        request = await request_for(approvals, tag)
        if vault.way != "json":  # One JSON body has no room for progress.
            assert await asyncio.wait_for(reports.get(), 30) < await asyncio.wait_for(reports.get(), 30)
        before = vault.effects(tag)
        await approvals.decide(request.id, approve=True, by="manager")
        assert ((await call).content[0].text, before, vault.effects(tag)) == ("Unlocked.", 0, 1)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_call_that_was_cancelled_does_not_spend_its_yes(vault, approvals, tag, mode):
    async with vault.client(mode) as client:
        call = asyncio.create_task(client.call_tool("unlock", {"door": tag}))
        request = await request_for(approvals, tag)
        call.cancel()
        await asyncio.sleep(1)
        await client.list_tools()
        await approvals.decide(request.id, approve=True, by="manager")
        await asyncio.sleep(1)
        assert vault.effects(tag) == 0
        assert ((await client.call_tool("unlock", {"door": tag})).content[0].text, vault.effects(tag)) == (
            "Unlocked.",
            1,
        )
