"""`wrap --approve-destructive` under agent frameworks that cannot ask, with a scripted model and a real browser."""

import asyncio
import json
import os
import sys
from asyncio.subprocess import PIPE

import pytest
import pytest_asyncio
from aiohttp import web

from examples.rig.processes import ROOT, free_port
from tests.programs import python_with, reference_server
from tests.tellers import until

pytestmark = pytest.mark.asyncio(loop_scope="session")


class Model:
    """It calls `write_file` until it hears that the file is written. After a timeout, it first looks whether it is."""

    def __init__(self, path):
        self._path, self._arguments = path, json.dumps({"path": str(path), "content": "approved"})
        self.heard, self.has_begun = [], False

    async def complete(self, request):
        self.has_begun = True
        self.heard = [str(each["content"]) for each in (await request.json())["messages"] if each["role"] == "tool"]
        call = {"id": f"call{len(self.heard)}", "type": "function"}
        message = {"tool_calls": [call | {"function": {"name": "write_file", "arguments": self._arguments}}]}
        latest = "".join(self.heard[-1:])
        has_timed_out = "waits for a person's approval" not in latest
        if "Successfully" in latest or "The same call" in latest or (has_timed_out and self._path.exists()):
            message = {"content": "Done."}
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **message}}
        return web.json_response({"id": "1", "object": "chat.completion", "model": "scripted", "choices": [choice]})


@pytest_asyncio.fixture(loop_scope="session")
async def model(machine):
    model, app, port = Model(machine.file), web.Application(), free_port()
    app.router.add_post("/chat/completions", model.complete)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    model.url = f"http://127.0.0.1:{port}"
    yield model
    await runner.cleanup()


async def start_agent(machine, model, framework, wait):
    """All that reaches the server is copied to the file `sent`."""
    server = ["sh", "-c", 'tee -a "$0" | "$@"', machine.folder / "sent", *reference_server("filesystem")]
    wrap = [sys.executable, "-m", "mrtr_state", "wrap", "--approve-destructive", "--approve-wait", str(wait), "--"]
    agent = [python_with("agents"), ROOT / "tests/servers/agent.py", framework, model.url]
    env = {"HOME": os.environ["HOME"], "BROWSER": str(machine.browser), "PATH": os.environ["PATH"]}
    process = await asyncio.create_subprocess_exec(*agent, *wrap, *server, machine.file.parent, env=env, stdout=PIPE)
    machine.processes.append(process)
    async with asyncio.timeout(120):
        while not model.has_begun:
            await asyncio.sleep(0.1)
    return process


def effects(machine):
    return (machine.folder / "sent").read_text().count('"tools/call"')


async def click_and_see_it_end(machine, agent, tab):
    button = tab.get_by_role("button", name="Approve")
    await button.wait_for()
    before = effects(machine)
    await button.click()
    said, _ = await agent.communicate()
    return before, said.strip(), effects(machine), machine.file.read_text()


@pytest.mark.parametrize("framework", ["openai-agents", "langchain"])
async def test_the_file_is_written_once_after_the_click(machine, model, open_tab, framework):
    agent = await start_agent(machine, model, framework, wait=120)
    tab = await open_tab(await machine.link())
    assert await click_and_see_it_end(machine, agent, tab) == (0, b"Done.", 1, "approved")


@pytest.mark.parametrize("framework", ["openai-agents", "langchain"])
async def test_a_person_may_take_longer_than_the_wait(machine, model, open_tab, framework):
    await machine.start("inbox")
    tab = await open_tab(await machine.link())
    agent = await start_agent(machine, model, framework, wait=1)
    await until(lambda: any("waits for a person's approval" in text for text in model.heard))
    assert await click_and_see_it_end(machine, agent, tab) == (0, b"Done.", 1, "approved")


async def test_a_person_may_take_longer_than_the_client_waits(machine, model, open_tab):
    agent = await start_agent(machine, model, "openai-agents", wait=20)
    tab = await open_tab(await machine.link())
    await until(lambda: model.heard)
    assert await click_and_see_it_end(machine, agent, tab) == (0, b"Done.", 1, "approved")
