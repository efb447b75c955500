"""The official clients, answering from a list."""

import contextlib
import json
import subprocess

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import ElicitResult

from examples.rig.processes import ROOT
from tests.programs import node

VERSIONS = {"auto": "2026-07-28", "legacy": "2025-11-25"}


class User:
    """An elicitation callback. Each answer is content, `None` to decline, or a function that returns either."""

    def __init__(self, *answers):
        self.answers, self.asked = list(answers), []

    async def __call__(self, context, params):
        self.asked.append(params.message)
        answer = self.answers.pop(0)
        answer = await answer(params) if callable(answer) else answer
        return ElicitResult(action="decline") if answer is None else ElicitResult(action="accept", content=answer)


@contextlib.asynccontextmanager
async def python_client(*urls, bearer=lambda: "alice", **options):
    """The workers at `urls` take the legs in turn. `client.legs` lists who got each."""
    legs = []

    async def route(request):
        if bearer:
            request.headers.update({"authorization": f"Bearer {bearer()}", "x-user": bearer()})
        if request.headers.get("mcp-method") == "tools/call":
            legs.append(len(legs) % len(urls))
            request.url = httpx2.URL(urls[legs[-1]])

    async with (
        httpx2.AsyncClient(event_hooks={"request": [route]}, timeout=60, trust_env=False) as http,
        Client(streamable_http_client(urls[0], http_client=http), **options) as client,
    ):
        client.legs = legs
        yield client


def typescript_call(mode, tool, arguments, answers, *urls):
    command = [node(), ROOT / "tests/js/client.ts", mode, tool, json.dumps(arguments), json.dumps(answers), *urls]
    return json.loads(subprocess.check_output(command, timeout=120))
