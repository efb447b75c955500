"""Real processes on one SQLite store, whose time a test can move on and whose writes it can spoil."""

import asyncio
import contextlib
import json
import os
import sqlite3
import subprocess
import sys

import aiohttp

from examples.rig import processes
from examples.rig.wire import Reply, accept, request
from tests.desk import KEY
from tests.programs import LAST_RELEASE, NOT_THIS_CHECKOUT, python_with
from tests.tellers import until

WITH_TASKS = {"elicitation": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}}
RULES = ("--guard", "tests.servers.faulty_rules:guard")
HOUR = 3600


def answers(reply, said):
    """To each question in the reply."""
    fields = {key: asked["params"]["requestedSchema"]["required"][0] for key, asked in reply.questions.items()}
    return {key: accept(**{field: said}) for key, field in fields.items()}


class Scene:
    def __init__(self, folder, stack):
        self.folder, self._stack, self._skipped = folder, stack, 0
        self.worker = self._wrap = None
        (folder / "effects").touch()
        (folder / "clock").write_text("0")
        self.env = {"SCENE": str(folder), "SCENE_POLICY": "{}", "MRTR_STATE_KEYS": KEY}

    async def guard_the_depot(self, way, options=RULES, **policy):
        self.env["SCENE_POLICY"] = json.dumps(policy)
        if way == "proxy":
            self._upstream = self._stack.enter_context(processes.python("tests.servers.depot", env=self.env)).ready()
            self.worker = self.another_proxy(options)
            return
        command = [sys.executable, "-m", "mrtr_state", "wrap", *options, "--", sys.executable, "tests/servers/depot.py"]
        env = os.environ | self.env | ({} if "--guard" in options else {"MRTR_STATE_KEYS": ""})
        self._wrap = await asyncio.create_subprocess_exec(*command, stdin=-1, stdout=-1, cwd=processes.ROOT, env=env)
        self._stack.push_async_callback(self._wrap.wait)
        self._stack.callback(self._wrap.stdin.close)

    def another_proxy(self, options=RULES):
        proxy = processes.python("mrtr_state", "proxy", self._upstream.url, *options, env=self.env)
        return self._stack.enter_context(proxy).ready()

    def start_a_cashier(self, queue, *, mode="optional", release="tasks", **policy):
        env = self.env | {"SCENE_QUEUE": queue, "SCENE_MODE": mode, "SCENE_POLICY": json.dumps(policy)}
        env |= NOT_THIS_CHECKOUT if release == LAST_RELEASE else {}
        cashier = processes.python("tests.servers.cashier", env=env, exe=python_with(release))
        self.worker = self._stack.enter_context(cashier).ready()
        return self.worker

    def start_a_refund_desk(self, framework, *, release=None, **policy):
        env = self.env | {"SCENE_POLICY": json.dumps(policy)} | (NOT_THIS_CHECKOUT if release else {})
        exe = python_with(release) if release else sys.executable
        desk = processes.python("tests.servers.refund_desk", framework, env=env, exe=exe)
        self.worker = self._stack.enter_context(desk).ready()
        return self.worker

    async def restart_once_dead(self):
        await asyncio.to_thread(self.worker.popen.wait, 30)
        await asyncio.to_thread(self.worker.start().ready)

    @property
    def effects(self):
        return (self.folder / "effects").read_text().split()

    def fault(self, kind, writes_before=0):
        (self.folder / "fault").write_text(json.dumps([kind, writes_before]))

    def mishap(self, name):
        (self.folder / name).touch()

    async def held_up_in(self, step):
        await until((self.folder / f"in {step}").exists)

    def go_on_with(self, step):
        (self.folder / f"waits in {step}").unlink()

    def tell_the_depot(self, orders):
        (self.folder / "orders").write_text(json.dumps(orders))

    def time_passes(self, seconds):
        self._skipped += seconds
        (self.folder / "clock").write_text(str(self._skipped))
        with contextlib.closing(sqlite3.connect(self.folder / "state.db", timeout=30)) as store, store:
            store.execute("UPDATE mrtr_state_v1 SET written = written - :by, expires = expires - :by", {"by": seconds})

    def operator(self, *words):
        env = os.environ | self.env | {"MRTR_STATE_STORE": f"sqlite:///{self.folder}/state.db"}
        command = [sys.executable, "-m", "mrtr_state", *map(str, words)]
        return subprocess.run(command, env=env, cwd=processes.ROOT, capture_output=True, text=True)

    def stuck(self):
        return [json.loads(line) for line in self.operator("list", "--stuck", "--json").stdout.splitlines()]

    async def call(self, arguments, after=None, said=True, *, tool="pay", **options):
        """With `after`, it answers the questions of that reply."""
        answering = {"requestState": after.token, "inputResponses": answers(after, said)} if after else {}
        return await self.send("tools/call", {"name": tool, "arguments": arguments, **answering}, **options)

    async def task(self, verb, handle, **params):
        return await self.send(f"tasks/{verb}", {"taskId": handle.result["taskId"], **params})

    async def at_rest(self, handle):
        """Poll until the task asks or has ended."""
        async with asyncio.timeout(60):
            while (task := await self.task("get", handle)).result["status"] == "working":
                await asyncio.sleep(0.05)
        return task

    async def result(self, handle):
        return Reply((await self.at_rest(handle)).result)

    async def send(self, method, params, *, user="ann", capabilities=WITH_TASKS, older=False):
        """`None` if the worker dies."""
        body, headers = request(method, {**params, "_meta": {"example/user": user}}, None, capabilities)
        if older:
            body["params"]["_meta"] = {"example/user": user}
            headers = {"content-type": "application/json", "mcp-protocol-version": "2025-11-25", "mcp-session-id": "s"}
        if self._wrap:
            self._wrap.stdin.write(json.dumps(body).encode() + b"\n")
            return Reply(json.loads(await self._wrap.stdout.readline()))
        with contextlib.suppress(aiohttp.ClientError):
            async with aiohttp.request("POST", self.worker.url, json=body, headers=headers) as response:
                return Reply(json.loads((await response.text()).rpartition("\ndata:")[2]))
        return None
