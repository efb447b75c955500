"""A host with no manners, on the pipes of a real `wrap` process."""

import asyncio
import contextlib
import json
import sys

import psutil

from examples.rig.processes import ROOT
from examples.rig.wire import Reply
from tests.tellers import until

WRAP = [sys.executable, "-m", "mrtr_state", "wrap"]
PATIENCE = 20  # seconds, after which a test that would hang fails


def line(**message):
    return json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"


class Host:
    def __init__(self, process, folder):
        self.process, self._folder = process, folder

    def send(self, **message):
        self.process.stdin.write(line(**message))

    def call(self, id, name="shred", **arguments):
        self.send(id=id, method="tools/call", params={"name": name, "arguments": arguments})

    async def next(self):
        return Reply(json.loads(await asyncio.wait_for(self.process.stdout.readline(), PATIENCE)))

    async def status(self):
        return await asyncio.wait_for(self.process.wait(), PATIENCE)

    async def logged(self, text):
        """The log passes through a buffer, so a reply may overtake it."""
        await until(lambda: text in self.log)

    @property
    def effects(self):
        return (self._folder / "effects").read_text().split()

    @property
    def log(self):
        return (self._folder / "log").read_text()


def _command(script, folder, arguments):
    (folder / "effects").touch()
    return [sys.executable, str(ROOT / "tests/servers" / script), str(folder / "effects"), *arguments]


def shredder(folder, *arguments):
    return _command("shredder.py", folder, arguments)


def oddity(folder, *quirks):
    return _command("oddity.py", folder, quirks)


def gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
