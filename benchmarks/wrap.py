"""What `wrap` adds to a call that it lets pass, with the official client over stdio."""

import sys
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from mcp import Client, StdioServerParameters, stdio_client

from examples.rig.processes import ROOT

from .timing import race, table

MODULES = ROOT / "tests/js/node_modules"
FILESYSTEM = [MODULES / ".bin/node", MODULES / "@modelcontextprotocol/server-filesystem/dist/index.js"]
OPTIONS = {"bare": None, "wrap": [], "wrap, with the gate": ["--confirm-destructive", "--repeat-window", "60"]}


async def call(client: Client, tool: str, arguments: dict[str, str]) -> None:
    assert not (await client.call_tool(tool, arguments)).is_error


async def run(quick: bool) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        (note := Path(folder, "note")).write_text("x" * 200)
        for title, server, tool, arguments in [
            ("server-filesystem, read_text_file", [*FILESYSTEM, folder], "read_text_file", {"path": str(note)}),
            (
                "a Python server, an empty tool",
                [sys.executable, "-m", "benchmarks.server"],
                "look",
                {"date": "1", "attendees": "1"},
            ),
        ]:
            async with AsyncExitStack() as stack:
                calls, starts = {}, {}
                for name, options in OPTIONS.items():
                    front = [] if options is None else [sys.executable, "-m", "mrtr_state", "wrap", *options, "--"]
                    command, *words = map(str, [*front, *server])
                    began = time.perf_counter()
                    transport = stdio_client(StdioServerParameters(command=command, args=words, cwd=ROOT), errlog=log)
                    calls[name] = partial(call, await stack.enter_async_context(Client(transport)), tool, arguments)
                    starts[name] = time.perf_counter() - began
                times = await race(calls, rounds=2 if quick else 100, repeats=20)
                rows += [
                    [
                        title,
                        name,
                        f"{times.microseconds(name):.0f} µs ({times.ratio(name, 'bare'):.2f})",
                        f"{starts[name]:.2f} s",
                    ]
                    for name in OPTIONS
                ]
    table("A call over stdio, and the time until the client is connected", ["server", "way", "call", "start"], rows)
