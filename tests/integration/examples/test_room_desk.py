import os
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from examples.rig.processes import ROOT, Process
from examples.room_desk import demo, rooms
from examples.room_desk.scenes import SCENES
from tests.clients import User
from tests.programs import node
from tests.tellers import proxy


def test_the_demo_shows_wrong_outcomes_in_the_bare_column_alone():
    table = subprocess.check_output([sys.executable, "-m", "examples.room_desk.demo"], cwd=ROOT, text=True)
    rows = table.splitlines()[1 : len(SCENES) + 1]
    assert [row[58:].split("  ")[0] for row in rows] == [scene.right for scene in SCENES]
    assert any("(!)" in row[:58] for row in rows) and not any("(!)" in row[58:] for row in rows)
    assert [row[34:58].strip() for row in table.splitlines()[-2:]] == ["2 lunches (!)", "1 lunch"]


def test_the_demo_leaves_nothing_in_the_users_home():
    subprocess.check_output([sys.executable, "-m", "examples.room_desk.demo"], cwd=ROOT)
    assert not (Path.home() / ".mrtr-state").exists()


def test_the_demo_fails_if_a_protected_column_is_wrong(monkeypatch, capsys):
    start = demo.python
    monkeypatch.setattr(demo, "python", lambda module, **how: start(module.replace("protected", "careless"), **how))
    assert demo.main() == 1


@pytest.mark.parametrize("module", ["protected", "straight"])
async def test_the_official_client_over_stdio(module):
    arguments = ["-m", f"examples.room_desk.{module}"]
    server = StdioServerParameters(command=sys.executable, args=arguments, cwd=ROOT, env=dict(os.environ))
    async with Client(server, elicitation_callback=User({"room": "aurora"}, {"room": "cinder"})) as client:
        await client.call_tool("book_room", {"date": "2027-01-01", "attendees": 6})
    assert rooms.booked("2027-01-01") == ["cinder"]


async def test_the_proxy_puts_the_careless_typescript_server_right(wire, tmp_path):
    env = {"MRTR_STATE_KEYS": os.urandom(32).hex(), "MRTR_STATE_STORE": f"sqlite:///{tmp_path}/state.db"}
    scenes = [scene for scene in SCENES if not scene.needs_business_rule]
    with (
        Process(node("examples/proxy"), "examples/proxy/server.ts", "{port}") as upstream,
        proxy(upstream.url, "--principal-header", "x-user", env=env) as a,
        proxy(upstream.url, "--principal-header", "x-user", env=env) as b,
    ):
        bare = [await scene.outcome(wire, [upstream.ready().url] * 2) for scene in scenes]
        guarded = [await scene.outcome(wire, [a.ready().url, b.ready().url]) for scene in scenes]
    assert guarded == [scene.right for scene in scenes]
    assert sum(one != other for one, other in zip(bare, guarded, strict=True)) == 9
