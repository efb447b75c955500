"""Server processes on free loopback ports."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

ROOT = Path(__file__).parents[2]


def free_port() -> int:
    """One closed connection keeps the system from giving it to anyone else for a minute. A server may still bind it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return int(listener.getsockname()[1])


class Process:
    """Runs `command`, in which `{port}` stands for its port. Leaving a `with` block kills it."""

    def __init__(self, *command: object, env: dict[str, str] | None = None, port: int | None = None) -> None:
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self._command = [str(word).replace("{port}", str(self.port)) for word in command]
        self._env = {name: value for name, value in os.environ.items() if not name.startswith("MRTR_STATE_")}
        self._env |= env or {}
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - It lives as long as the process.
        self.start()

    def start(self) -> Self:
        self.popen = subprocess.Popen(self._command, env=self._env, cwd=ROOT, stdout=self._log, stderr=self._log)
        return self

    def ready(self) -> Self:
        deadline = time.monotonic() + 60
        while self.popen.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.02)
        raise RuntimeError(f"{self._command[:3]} did not start:\n{self.output()}")

    def output(self) -> str:
        return os.pread(self._log.fileno(), 1 << 26, 0).decode(errors="replace")

    def freeze(self) -> None:
        self.popen.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.popen.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._log.close()


def python(module: str, *arguments: object, env: dict[str, str] | None = None, exe: object = sys.executable) -> Process:
    return Process(exe, "-m", module, *arguments, "--port", "{port}", env=env)


def redis(folder: Path, *options: object, program: str = "redis-server", port: int | None = None) -> Process:
    folder.mkdir(parents=True, exist_ok=True)
    return Process(
        program, "--port", "{port}", "--bind", "127.0.0.1", "--dir", folder, "--save", "", *options, port=port
    )
