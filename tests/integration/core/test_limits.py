"""Each limit, far past its edge, in a process with a cap on memory and on processor time."""

import asyncio
import resource
import subprocess
import sys

import pytest

from examples.rig.processes import ROOT
from examples.rig.wire import Reply, accept
from mrtr_state import Call, Guard
from mrtr_state.adapters.asgi import events, http, parsing
from tests.desk import CINDER, asks, form, nested, says

LARGE = 64 << 20


def legs(*, question=None, reply=None, arguments=None, token=None, answers=CINDER):
    """The reason that a flow ends in, with its last leg sent twice."""

    async def handler(call):
        return (reply or says("Done.")) if call.answers else (question or asks())

    async def play():
        guard, call = Guard(), ("tools/call", "book", arguments)
        last = first = Reply(await guard.handle(Call(*call), handler))
        for _ in range(2 if first.token else 0):
            last = Reply(await guard.handle(Call(*call, token=token or first.token, answers=answers), handler))
        return last.reason or ("asked again" if last.token else "done")

    return asyncio.run(play())


def body(*chunks):
    async def read():
        left = list(chunks)

        async def receive():
            return {"type": "http.request", "body": left.pop(), "more_body": bool(left)}

        parsing.parse(await http.read_body(receive))

    try:
        asyncio.run(read())
    except http.TurnedAway as response:
        return str(response.status)


def endless_event(chunk):
    reader = events.EventReader()
    try:
        while True:
            list(reader.feed(chunk))
    except events.Broken:
        return "broken"


OPTIONS = {"properties": {"room": {"type": "array", "items": {"enum": ["a"]}}}}
LABELS = {"properties": {"room": {"oneOf": [{"const": str(number)} for number in range(2000)]}}}
CASES = {
    "state": (lambda: legs(question=asks(state="x" * LARGE)), "too_large"),
    "questions": (lambda: legs(question=asks({"room": form(message="x" * LARGE)})), "too_large"),
    "kept reply": (lambda: legs(reply=says("x" * LARGE)), "already_done"),
    "token": (lambda: legs(token="A" * LARGE), "invalid_request_state"),
    "key": (lambda: legs(arguments={"idempotency_key": "k" * LARGE}), "too_large"),
    "long answer": (lambda: legs(answers={"room": accept(room="x" * LARGE)}), "too_large"),
    "many answers": (lambda: legs(answers={"room": [[]] * 5_000_000}), "too_large"),
    "deep answer": (lambda: legs(answers={"room": nested(1_000_000)}), "too_large"),
    "deep arguments": (lambda: legs(arguments={"deep": nested(1_000_000)}), "too_large"),
    "many wrong options, within the limit": (
        lambda: legs(
            question=asks({"room": form(OPTIONS)}), answers={"room": accept(room=[*map(str, range(400_000))])}
        ),
        "asked again",
    ),
    "a long wrong choice among many, within the limit": (
        lambda: legs(question=asks({"room": form(LABELS)}), answers={"room": accept(room="x" * 4_000_000)}),
        "asked again",
    ),
    "request body": (lambda: body(*[b" " * 65536] * 100_000), "413"),
    "deep request": (lambda: body(b"[" * (15 << 20)), "400"),
    "long number": (lambda: body(b"9" * (15 << 20)), "400"),
    "one endless line": (lambda: endless_event(b"x" * 4096), "broken"),
    "endless lines": (lambda: endless_event((b"data: " + b"x" * 100 + b"\n") * 100), "broken"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces a cap on memory.")
@pytest.mark.parametrize("name", CASES)
def test_past_the_edge(name):
    command = [sys.executable, "-m", "tests.integration.core.test_limits", name]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == CASES[name][1]


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (768 << 20, 768 << 20))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    print(CASES[sys.argv[1]][0](), end="")
