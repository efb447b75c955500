import asyncio
import importlib.metadata
import re

import pytest

from mrtr_state import Guard, Refused, Sealer
from mrtr_state.cli import main
from tests.desk import KEY, OTHER_KEY


def run(*argv):
    """The exit code, or the message that the command exits with."""
    try:
        main(argv)
    except SystemExit as exit:
        return exit.code
    return 0


def test_keygen_version_and_help(capsys):
    assert [run("keygen"), run("keygen"), run("--version"), run("--help"), run()] == [0, 0, 0, 0, 2]
    one, two, version, *help = capsys.readouterr().out.splitlines()
    assert Sealer([one, two]) and one != two
    assert version == f"mrtr-state {importlib.metadata.version('mrtr-state')}"
    assert {"keygen", "free", "proxy"} <= set(" ".join(help).split())


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["localhost:3000/mcp", "--anonymous"], "must read"),
        (["http://user:hunter2@localhost/mcp", "--anonymous"], "no password"),
        (["http://localhost/mcp?key=hunter2", "--anonymous"], "no password or query"),
        (["http://localhost/mcp", "--anonymous", "--ttl", "nan"], "ttl must"),
        (["http://localhost/mcp", "--anonymous", "--port", "99999"], "port must"),
        (["http://localhost/mcp", "--principal-header", ""], "name alone"),
    ],
)
def test_a_proxy_that_cannot_work_names_the_fix(arguments, fix):
    message = run("proxy", *arguments, "--audience", "desk")
    assert fix in message and "hunter2" not in message


def test_a_proxy_must_say_who_is_calling(capsys):
    assert run("proxy", "http://localhost/mcp", "--audience", "desk") == 2
    assert "--principal-header --anonymous" in capsys.readouterr().err


async def test_free_leaves_a_running_leg_alone(monkeypatch, tmp_path):
    def free(text):
        return asyncio.to_thread(run, "free", text)

    assert "64 hex digits" in await free("my-key")
    assert "MRTR_STATE_STORE" in await free("0" * 64)
    monkeypatch.setenv("MRTR_STATE_KEYS", KEY)
    monkeypatch.setenv("MRTR_STATE_STORE", f"sqlite:///{tmp_path}/state.db")
    assert "no such record" in await free("0" * 64)

    guard = Guard.from_env(audience="desk")
    with pytest.raises(ZeroDivisionError):
        await guard.once("k", lambda: 1 / 0)
    with pytest.raises(Refused) as stuck:
        await guard.once("k", lambda: 1)
    record = re.search("[0-9a-f]{64}", str(stuck.value))[0]
    assert await free(f" {record.upper()}.\n") == 0
    assert "still running" in await guard.once("k", lambda: free(record))
    assert "ended after all" in await free(record)
    await guard.aclose()
    monkeypatch.setenv("MRTR_STATE_KEYS", OTHER_KEY)
    assert "unreadable" in await free(record)

    (tmp_path / "state.db").write_text("x" * 999)
    assert "cannot be reached" in await free(record)
