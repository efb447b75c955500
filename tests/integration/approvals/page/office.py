"""A team's page on loopback, mounted in a host's app, with a guard whose handler counts its runs."""

import asyncio
import contextlib
import re
import socket
import time

import aiohttp
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from mrtr_state import Call, Guard, Policy
from mrtr_state.approvals import Approvals
from mrtr_state.approvals.approvals import page_of
from mrtr_state.stores import MemoryStore
from tests.desk import KEY


class Store(MemoryStore):
    is_down = False

    async def read(self, id):
        if self.is_down:
            raise ConnectionError
        return await super().read(id)


class Server(uvicorn.Server):
    def capture_signals(self):
        return contextlib.nullcontext()


class Office:
    """The cookie `user` names the approver. Anyone but a `visitor` may approve."""

    def __init__(self, path="/approvals", mount=None, approve=True, **options):
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.origin = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        self.url, self.runs, self.skipped, self.store = self.origin + path, [], 0, Store()
        settings = {
            "url": self.url,
            "approver": lambda request: request.cookies.get("user"),
            "may_approve": lambda approver, call: approver != "visitor",
            "wait": 0,
        }
        self.approvals = Approvals(**settings | options)
        self.page = page_of(self.approvals)
        self.guard = Guard(
            keys=KEY,
            store=self.store,
            audience="refund-desk",
            policy=Policy(approve=approve),
            approvals=self.approvals,
            clock=lambda: time.time() + self.skipped,
        )
        app = mount(self.approvals.app) if mount else Starlette(routes=[Mount(path, self.approvals.app)])
        self._server = Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none"))

    async def __aenter__(self):
        self._serving = asyncio.create_task(self._server.serve([self._socket]))
        self.http = aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar())
        return self

    async def __aexit__(self, *_):
        await self.http.close()
        await self.stop_serving()
        await self.guard.aclose()

    async def stop_serving(self):
        self._server.should_exit = self._server.force_exit = True
        await self._serving
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        for task in self._server.server_state.tasks:
            task.cancel()

    async def call(self, arguments=None, *, name="refund", principal="agent", handler=None):
        """The reply's reason, or `ok`, and its text."""

        async def count(call):
            self.runs.append(call.arguments)
            return {"result": {"content": [{"type": "text", "text": "Done."}]}}

        call = Call("tools/call", name, {"cents": 90_000} if arguments is None else arguments, principal=principal)
        result = (await self.guard.handle(call, handler or count))["result"]
        return result.get("_meta", {}).get("mrtr-state/reason", "ok"), result["content"][0]["text"]

    async def ask(self, arguments=None, **options):
        """The id of the request that the call makes."""
        reason, text = await self.call(arguments, **options)
        assert reason == "awaiting_approval"
        return re.search("/([0-9a-f]{48})", text)[1]

    async def state_of(self, id):
        return (await self.page.decisions.find(id, "manager")).approval.state

    async def send(self, method, path="/", *, user="manager", headers=None, **options):
        """The response has its `body`. A header that is `None` is left out."""
        headers = {"cookie": user and f"user={user}"} | (headers or {})
        headers = {name: value for name, value in headers.items() if value is not None}
        async with self.http.request(method, self.url + path, headers=headers, **options) as response:
            response.body = await response.text()
        return response

    async def get(self, path="/", **options):
        return await self.send("GET", path, **options)

    async def token(self, id, user="manager"):
        return re.search('name="token" value="(.*?)"', (await self.get(f"/{id}", user=user)).body)[1]

    async def post(self, id, *, user="manager", headers=None, data=None, query="", **fields):
        """As a browser sends the form with Approve, but for what is passed."""
        if data is None:
            data = {"decision": "approve"} | fields
            data["token"] = fields["token"] if "token" in fields else await self.token(id, user)
        headers = {"origin": self.origin, "sec-fetch-site": "same-origin"} | (headers or {})
        return await self.send("POST", f"/{id}{query}", user=user, headers=headers, data=data, allow_redirects=False)
