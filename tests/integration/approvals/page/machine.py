"""A user's machine, with real processes of `wrap` and `inbox` in front of the MCP project's filesystem server."""

import asyncio
import itertools
import json
import os
import sys
from asyncio.subprocess import PIPE

from tests.programs import reference_server
from tests.tellers import until

BROWSER = """#!{python} -I
import json, os, sys
stdio = [os.path.samestat(os.fstat(each), os.stat(os.devnull)) for each in range(3)]
seen = dict(link=sys.argv[1], has_no_stdio=all(stdio), variables=list(os.environ), session=os.getsid(0))
with open({log!r}, "a") as log:
    print(json.dumps(seen), file=log)
"""


class Machine:
    """Its browser is a script that notes how it was started."""

    def __init__(self, folder):
        self.folder, self.file, self._log, self.processes = folder, folder / "files/note", folder / "opened", []
        self.file.parent.mkdir()
        self._log.touch()
        self.browser = folder / "browser"
        self.browser.write_text(BROWSER.format(python=sys.executable, log=str(self._log)))
        self.browser.chmod(0o700)

    def opened(self):
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1]]

    async def link(self, number=1):
        await until(lambda: len(self.opened()) >= number)
        return self.opened()[number - 1]["link"]

    async def start(self, *words, stdout=PIPE, **env):
        env = os.environ | {"BROWSER": str(self.browser)} | env
        command = (sys.executable, "-P", "-m", "mrtr_state", *words)
        options = {"stdin": PIPE, "stdout": stdout, "stderr": PIPE, "env": env, "cwd": self.folder}
        self.processes.append(await asyncio.create_subprocess_exec(*command, **options))
        return self.processes[-1]

    async def wrap(self, wait, *options, **env):
        server = (*reference_server("filesystem"), self.file.parent)
        words = ("wrap", "--approve-destructive", "--approve-wait", str(wait), *options, "--", *server)
        host = Host(await self.start(*words, **env), self.file)
        client = {"name": "test", "version": "1"}
        await host.ask("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client})
        host.send({"method": "notifications/initialized"})
        return host


class Host:
    def __init__(self, process, file):
        self.process, self._file, self._ids, self.heard = process, file, itertools.count(), b""

    def send(self, message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0"} | message).encode() + b"\n")

    async def ask(self, method, params):
        self.send({"id": (id := next(self._ids)), "method": method, "params": params})
        while True:
            self.heard += (line := await self.process.stdout.readline())
            if (message := json.loads(line)).get("id") == id:
                return message["result"]

    async def write(self, content="approved"):
        """The reply's text."""
        params = {"name": "write_file", "arguments": {"path": str(self._file), "content": content}}
        return (await self.ask("tools/call", params))["content"][0]["text"]

    async def write_until_told(self, words, content="approved"):
        async with asyncio.timeout(60):
            while words not in (text := await self.write(content)):
                await asyncio.sleep(0.1)
        return text

    async def end(self):
        """Its stderr."""
        self.process.stdin.close()
        rest, errors = await self.process.communicate()
        self.heard += rest
        return errors.decode()
