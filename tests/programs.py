"""Programs that some tests need. Without one a test is skipped, but in CI it fails."""

import glob
import os
import shutil

import pytest

from examples.rig.processes import ROOT

LAST_RELEASE = "5b76cd9"
NOT_THIS_CHECKOUT = {"PYTHONPATH": ""}
"""For the environment of an earlier release's process."""
_HOW = {
    "redis-server": "apt install redis-server, or brew install redis",
    "redis-cli": "apt install redis-server, or brew install redis",
    "valkey-server": "micromamba install -c conda-forge valkey-server, or brew install valkey",
    "postgres": "apt install postgresql, micromamba install -c conda-forge postgresql, or brew install postgresql",
    "pgbouncer": "apt install pgbouncer, or brew install pgbouncer",
    "chromium": "apt install chromium, or put a Chromium on PATH under that name",
    "node": "install npm, then run make js",
    "mcp1": "run make old-sdks",
    "git": "run make old-sdks",
    "agents": "run make agents",
    "tasks": "run make old-sdks",
    "release": "run make old-sdks",
    LAST_RELEASE: "run make old-sdks",
}


def _missing(name):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is missing: {_HOW[name]}")


def program(name):
    folders = [
        os.environ["PATH"],
        "/usr/sbin",
        *glob.glob("/usr/lib/postgresql/*/bin"),
        *glob.glob(f"{ROOT}/.tools/valkey/bin"),
    ]
    return shutil.which(name, path=":".join(folders)) or _missing(name)


def node(folder="tests/js"):
    path = ROOT / folder / "node_modules/.bin/node"
    return path if path.exists() else _missing("node")


def python_with(name):
    """The Python of one of the environments in .tools."""
    return ROOT / f".tools/{name}/bin/python" if (ROOT / f".tools/{name}/ready").exists() else _missing(name)


def reference_server(name):
    """The command of one of the MCP project's own stdio servers."""
    if name == "git":
        return [str(python_with("git")), "-m", "mcp_server_git"]
    return [str(node()), str(ROOT / f"tests/js/node_modules/@modelcontextprotocol/server-{name}/dist/index.js")]
