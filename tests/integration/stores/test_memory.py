"""The memory store at its real size, in a real `wrap`."""

import asyncio
import json
import sys

from examples.rig.processes import ROOT
from examples.rig.wire import Reply


async def test_wrap_goes_on_after_more_large_replies_than_its_store_holds(tmp_path):
    server = [sys.executable, ROOT / "tests/servers/shredder.py", tmp_path / "effects"]
    command = [sys.executable, "-m", "mrtr_state", "wrap", "--repeat-window", "600", "--", *server]
    wrap = await asyncio.create_subprocess_exec(*command, stdin=-1, stdout=-1, stderr=-3, limit=1 << 21)

    async def send(method, **params):
        wrap.stdin.write(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode() + b"\n")
        return Reply(json.loads(await wrap.stdout.readline()))

    async def reasons(calls):
        return {(await send("tools/call", name="shred", arguments=arguments)).reason for arguments in calls}

    large = [{"n": n, "padding": 900_000} for n in range(400)]
    try:
        await send("initialize", capabilities={})
        first_times = await reasons([*large, *({"n": n} for n in range(1500))])
        repeats = await reasons(large[:100])
    finally:
        wrap.stdin.close()
        await wrap.wait()
    effects = len((tmp_path / "effects").read_text().split())
    assert (first_times, repeats, effects) == ({None}, {"needs_confirmation"}, 1900)
