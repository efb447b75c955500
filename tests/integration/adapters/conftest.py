import asyncio
import os

import psutil
import pytest

from tests.integration.adapters.host import PATIENCE, WRAP, Host, shredder


@pytest.fixture
async def start(tmp_path):
    """Starts `wrap`, and opens a session of 2025-11-25."""
    processes = []

    async def start(*options, command=None, env={}, capabilities={"elicitation": {}}, stderr=None, first=b""):  # noqa: B006
        with open(tmp_path / "log", "w") as log:
            pipes = {"stdin": -1, "stdout": -1, "stderr": stderr or log, "env": os.environ | env, "cwd": tmp_path}
            process = await asyncio.create_subprocess_exec(
                *WRAP, *options, "--", *command or shredder(tmp_path), **pipes, limit=1 << 20
            )
        processes.append(process)
        host = Host(process, tmp_path)
        process.stdin.write(first)
        host.send(id=0, method="initialize", params={"capabilities": capabilities})
        host.greeting = await host.next()
        host.family = psutil.Process(process.pid).children(recursive=True)
        return host

    yield start
    for process in processes:
        try:
            process.stdin.close()
            await asyncio.wait_for(process.communicate(), PATIENCE)
        finally:
            if process.returncode is None:
                process.kill()
    assert "Traceback" not in (tmp_path / "log").read_text()
