"""Two workers of a server with real tasks, and one task on them."""

import asyncio
import json
import subprocess

from examples.rig import processes
from examples.rig.wire import ALL_CAPABILITIES, accept
from tests.programs import node, python_with
from tests.tellers import Tellers

TASKS = ALL_CAPABILITIES | {"extensions": {"io.modelcontextprotocol/tasks": {}}}
RULES = ("--guard", "tests.servers.shipping_rules:guard")


class Shippers(Tellers):
    def __enter__(self):
        if self.kind == "typescript":
            self.upstream = self.enter_context(processes.Process(node(), "tests/js/shipper.ts", "{port}", env=self.env))
        self.a, self.b = (worker.ready() for worker in [self.worker(), self.worker()])
        return self

    def worker(self, **env):
        if self.kind == "typescript":
            return self.enter_context(
                processes.python("mrtr_state", "proxy", self.upstream.ready().url, *RULES, env=self.env)
            )
        env = self.env | {"SHIPPER_QUEUE": self._options["queue"]} | env
        module = "tests.servers.shipper_behind_asgi" if self.kind == "asgi" else "tests.servers.shipper"
        return self.enter_context(processes.python(module, env=env, exe=python_with("tasks")))

    def own_client(self, tool, arguments, answers):
        command = [python_with("tasks"), "tests/servers/tasks_client.py", self.a.url]
        if self.kind == "typescript":
            command = [node(), "tests/js/tasks_client.ts", f"{self.a.url},{self.b.url}"]
        return json.loads(
            subprocess.check_output(
                [*command, tool, json.dumps(arguments), json.dumps(answers)], cwd=processes.ROOT, timeout=60
            )
        )


class Job:
    def __init__(self, shippers, wire, tag, tool="ship", **arguments):
        self.shippers, self.wire, self.tool, self.arguments = shippers, wire, tool, {"tag": tag, **arguments}

    async def call(self, *sent, capabilities=TASKS):
        reply = await self.wire.call(self.shippers.a.url, self.tool, self.arguments, *sent, capabilities=capabilities)
        self.id = reply.result.get("taskId") or getattr(self, "id", None)
        return reply

    async def send(self, method, answers=None, on=None, **options):
        url, params = (on or self.shippers.b).url, {"taskId": options.pop("id", self.id)}
        return await self.wire.send(url, f"tasks/{method}", params, None, answers, capabilities=TASKS, **options)

    async def settled(self):
        while (task := await self.send("get")).result["status"] == "working":
            await asyncio.sleep(0.02)
        return task

    async def answer(self, count):
        (key,) = (await self.settled()).questions
        assert "error" not in await self.send(
            "update", {key: count if isinstance(count, dict) else accept(count=count)}
        )

    @property
    def effects(self):
        return self.shippers.effects(self.arguments["tag"])
