"""A real HTTP server that records each request, and answers `tools/call` as a test tells it to."""

import json

from aiohttp import web

from examples.rig.wire import Reply, request
from tests.desk import CINDER, asks, says

STATE = "plain-text-state"
RAW = web.RequestKey("raw", bytes)


def reply(body, answer, **options):
    return web.json_response({"jsonrpc": "2.0", "id": body["id"], **answer}, **options)


def event(message):
    return f"id: 7\nevent: message\ndata: {json.dumps({'jsonrpc': '2.0', **message})}\n\n".encode()


async def stream(incoming):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(incoming)
    return response


class Upstream:
    def __init__(self):
        self.requests, self.calls, self.script, self.listings = [], [], [], []
        self.listing = {"tools": []}

    async def start(self, port):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", port).start()

    async def stop(self):
        await self._runner.cleanup()

    async def _handle(self, incoming):
        incoming[RAW] = await incoming.read()
        self.requests.append(incoming)
        body = json.loads(incoming[RAW] or "{}")
        if body.get("method") == "tools/list":
            return self.listings.pop(0) if self.listings else reply(body, {"result": self.listing})
        self.calls.append(incoming)
        if self.script:
            return await self.script.pop(0)(incoming, body)
        if body.get("method") != "tools/call":
            return web.Response(text="passed")
        return reply(body, says("Booked.") if "inputResponses" in body["params"] else asks(state=STATE))


class Caller:
    """Sends `book`, as it is or spoiled."""

    def __init__(self, wire, url):
        self.wire, self.url, self.token = wire, url, None

    async def ask(self):
        self.token = (await self.wire.call(self.url, "book", {})).token

    def post(self, *, edit=lambda text: text, headers=None, query="", **params):
        leg = {"requestState": self.token, "inputResponses": CINDER} if self.token else {}
        body, usual = request("tools/call", {"name": "book", "arguments": {}} | leg | params, "alice")
        headers = {name: value for name, value in (usual | (headers or {})).items() if value is not None}
        return self.wire.http.post(self.url + query, data=edit(json.dumps(body)), headers=headers)

    async def answer(self, **options):
        async with self.post(**options) as response:
            text = await response.text()
        answer = Reply(json.loads(text.rpartition("data: ")[2] or "{}"))
        answer.status, answer.headers, answer.raw = response.status, response.headers, text
        return answer
