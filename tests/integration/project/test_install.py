"""The package as users get it: outside the checkout, in an environment of its own."""

import shutil
import subprocess
import sys
import venv

import pytest

from examples.rig.processes import ROOT

pytestmark = pytest.mark.timeout(900)

NEEDS_APPROVALS = "install mrtr-state[approvals]"
OF_THE_PAGE = ("templates/list.html", "templates/card.html", "static/page.css", "static/page.js")


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def complaint(*command):
    failed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
    assert failed.returncode == 1
    return failed.stderr.splitlines()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_it_protects_the_example(tmp_path, source):
    clone, python = tmp_path / "clone", tmp_path / "env/bin/python"
    shutil.copytree(ROOT / "src", clone / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    if source == "wheel":
        run(sys.executable, "-m", "build", cwd=clone)
        url = next(clone.glob("dist/*.whl")).as_uri()
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            run("git", *command.split(), cwd=clone)
        url = f"git+{clone.as_uri()}"
    venv.create(tmp_path / "env")
    install = (sys.executable, "-m", "pip", "--python", python, "install", "--no-compile")

    if source == "wheel":
        run(*install, url, cwd=tmp_path)
        assert len(run(python.with_name("mrtr-state"), "keygen", cwd=tmp_path)) == 65
        line = '{"jsonrpc":"2.0"}'
        assert run(python.with_name("mrtr-state"), "wrap", "--", "echo", line, cwd=tmp_path).strip() == line
        for needs, code in [
            ("redis", "stores.RedisStore"),
            ("postgres", "stores.PostgresStore"),
            ("sql", "__import__('mrtr_state.flow.receipts')"),
            ("proxy", "__import__('mrtr_state.adapters.proxy.server')"),
        ]:
            failed = subprocess.run([python, "-c", f"from mrtr_state import stores, testing; {code}"], stderr=-1)
            assert f"install mrtr-state[{needs}]" in failed.stderr.decode()
        approvals = "from mrtr_state.approvals import Approvals; Approvals(url='', approver=id, may_approve=id)"
        assert NEEDS_APPROVALS in complaint(python, "-c", approvals)[-1]
        for command in (["wrap", "--approve", "*", "--", "cat"], ["inbox"]):
            assert [NEEDS_APPROVALS in line for line in complaint(python.with_name("mrtr-state"), *command)] == [True]
    run(*install, f"mrtr-state[mcp] @ {url}", cwd=tmp_path)
    shutil.rmtree(clone)
    listing = "import importlib.resources as r; print(*r.files('mrtr_state').rglob('*'))"
    installed = run(python, "-c", listing, cwd=ROOT)
    assert all(name in installed for name in (str(tmp_path), "py.typed", "swap.lua", *OF_THE_PAGE))
    shown = run(sys.executable, "-m", "examples.room_desk.demo", python, cwd=ROOT)
    assert "cinder, same reply" in shown and "1 lunch" in shown
