"""The example, as `make approvals` runs it."""

import asyncio
import re
import signal
import sys
from asyncio.subprocess import PIPE

import pytest
import pytest_asyncio
from playwright.async_api import expect

from examples.rig.processes import ROOT

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest_asyncio.fixture(loop_scope="session")
async def demo():
    command = (sys.executable, "-m", "examples.approval_desk.demo")
    # A shell's background job ignores SIGINT, and so would its children.
    process = await asyncio.create_subprocess_exec(
        *command, stdout=PIPE, cwd=ROOT, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    yield process
    process.send_signal(signal.SIGINT)
    assert await process.wait() == 0


async def printed(demo, pattern):
    async for line in demo.stdout:
        if found := re.search(pattern, line.decode()):
            return found[1]


async def test_only_a_manager_lets_the_large_refund_through(demo, open_tab):
    link = await printed(demo, r"^chat .* (http\S+)")
    agent, manager = await open_tab(link), await open_tab(link)
    await agent.get_by_text("Sign in as agent").click()
    await expect(agent.get_by_role("alert")).to_contain_text("not yours to decide")
    await manager.get_by_text("Sign in as manager").click()
    await expect(manager.locator(".arguments")).to_contain_text("A-1042")
    await manager.get_by_role("button", name="Approve").click()
    assert await printed(demo, r"refunds for: (.*?)\.") == "A-1041, A-1042"
    await expect(manager.locator(".state strong")).to_have_text("Ran")
