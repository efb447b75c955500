"""Each way into the guard, as two worker processes that a test can treat alike."""

import asyncio
import concurrent.futures
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading

import psutil
import pytest
from mcp import Client, StdioServerParameters, stdio_client

from examples.rig import processes
from examples.rig.wire import ALL_CAPABILITIES, Reply, Wire, request
from tests.clients import python_client
from tests.programs import node
from tests.tellers import Tellers

WAYS = ("handle", "lowlevel", "mcpserver", "fastmcp", "asgi", "proxy", "wrap")
BACKENDS = ("sealed", "opaque")
RULES = ("--guard", "tests.servers.teller_rules:guard")
USER = "com.example/user"  # A pipe has no headers, so under `wrap` the caller is named in `_meta`.
LEASE = 2


def fleets(backends=BACKENDS, **left_out):
    """The parameters of the `tellers` fixture. Each keyword names a way to leave out, and says why."""
    assert set(left_out) <= set(WAYS)
    return [f"{way}-{backend}" for way in WAYS if way not in left_out for backend in backends]


def on(backends=BACKENDS, **left_out):
    return pytest.mark.parametrize("tellers", fleets(backends, **left_out), indirect=True, scope="module")


def wrap_command(rules, script):
    return [sys.executable, "-m", "mrtr_state", "wrap", *rules, "--", str(node()), script]


class Wrap:
    """A `wrap` process, in the place of a `Process`. It is its own `url`, which `AnyWire` understands."""

    def __init__(self, command, env):
        self.url, self._waiting = self, {}
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - It lives as long as the process.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self.popen = subprocess.Popen(command, env=os.environ | env, cwd=processes.ROOT, **pipes)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.popen.stdout:
            if "method" not in (reply := Reply(json.loads(line))):
                # The error for a line that does not parse may have no id.
                self._waiting.pop(reply["id"] or max(self._waiting)).set_result(reply)
        for future in self._waiting.values():
            future.set_exception(ConnectionError(self.output()))

    def _write(self, message):
        self.popen.stdin.write(json.dumps(message).encode() + b"\n")
        self.popen.stdin.flush()

    def _submit(self, body):
        self._waiting[body["id"]] = future = concurrent.futures.Future()
        future.set_running_or_notify_cancel()
        self._write(body)
        return future

    async def exchange(self, body):
        try:
            return await asyncio.wrap_future(self._submit(body))
        except asyncio.CancelledError:  # what a dropped connection is over HTTP
            self._write({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": body["id"]}})
            raise

    def ready(self):
        self._submit(request("server/discover", {}, None)[0]).result(60)
        return self

    def output(self):
        return os.pread(self._log.fileno(), 1 << 26, 0).decode(errors="replace")

    def kill(self):
        if self.popen.poll() is None:
            for each in [process := psutil.Process(self.popen.pid), *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        self.popen.wait()
        self._reader.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        for file in (self.popen.stdin, self.popen.stdout, self._log):
            file.close()


class AnyWire(Wire):
    async def send(self, url, method, params, token=None, answers=None, **options):
        if not isinstance(url, Wrap):
            return await super().send(url, method, params, token, answers, **options)
        extras = {"requestState": token, "inputResponses": answers, "_meta": {USER: options.get("user", self.user)}}
        params = params | {name: value for name, value in extras.items() if value is not None}
        return await url.exchange(request(method, params, None, options.get("capabilities", ALL_CAPABILITIES))[0])


class Fleet(Tellers):
    """Every way has the same guard, that of `tests/servers/teller_rules.py`."""

    def __init__(self, folder, store, way, backend):
        super().__init__(folder, store, way)
        self.backend, self.folder, self.telemetry = backend, folder, folder / "telemetry"
        options = {"backend": backend, "lease": LEASE, "telemetry": str(self.telemetry), "approvals": 120}
        options |= {"user_in_meta": USER} if way == "wrap" else {}
        self.env |= {"TELLER_GUARD": json.dumps(options), "TELLER_STEPS": "1"}

    def __enter__(self):
        super().__enter__()
        self._spare = self.worker()
        return self

    def spare(self):
        """A third worker, for a test to end. It has started up while the tests before it ran."""
        taken = (self._spare or self.worker()).ready()
        self._spare = self.worker() if self.backend == "sealed" else None  # Only one test ends an opaque worker.
        return taken

    def worker(self):
        if self.kind == "wrap":
            return self.enter_context(Wrap(wrap_command(RULES, "tests/js/teller.ts"), self.env))
        if self.kind == "proxy":
            words = ("mrtr_state", "proxy", self.upstream.url, "--principal-header", "x-user", *RULES)
        else:
            words = ("tests.servers.teller_by_hand",) if self.kind == "handle" else ("tests.servers.teller", self.kind)
        return self.enter_context(processes.python(*words, env=self.env))

    def official_client(self, *workers, **options):
        """Over HTTP the workers take the legs in turn. Over stdio the client starts a worker of its own."""
        if self.kind != "wrap":
            return python_client(*(worker.url for worker in workers), **options)
        command, *args = wrap_command(RULES, "tests/js/teller.ts")
        server = StdioServerParameters(command=command, args=args, env=os.environ | self.env, cwd=processes.ROOT)
        return Client(stdio_client(server, sys.__stderr__), **options)

    @contextlib.contextmanager
    def an_hour_later(self):
        (late := self.folder / "effects.late").touch()
        try:
            yield
        finally:
            late.unlink()
