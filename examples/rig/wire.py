"""An MCP 2026-07-28 client with no manners: it sends whatever state and answers it is given."""

import itertools
import json
from typing import Any, Self

import aiohttp

Json = dict[str, Any]

VERSION = "2026-07-28"
ALL_CAPABILITIES = {"elicitation": {"form": {}, "url": {}}, "sampling": {}, "roots": {}}
_ids = itertools.count(1)


def accept(**content: object) -> Json:
    return {"action": "accept", "content": content}


class Reply(dict[str, Any]):
    """A JSON-RPC response."""

    @property
    def result(self) -> Json:
        return dict(self.get("result", {}))

    @property
    def token(self) -> Any:
        return self.result.get("requestState")

    @property
    def questions(self) -> Json:
        return dict(self.result.get("inputRequests", {}))

    @property
    def text(self) -> str:
        return str(self["error"]["message"] if "error" in self else self.result["content"][0]["text"])

    @property
    def reason(self) -> str | None:
        if "error" in self:
            return (self["error"].get("data") or {}).get("reason")
        return self.result.get("_meta", {}).get("mrtr-state/reason")

    @property
    def replayed(self) -> bool:
        return self.result.get("_meta", {}).get("mrtr-state/replayed") is True


def request(method: str, params: Json, user: str | None, capabilities: Json = ALL_CAPABILITIES) -> tuple[Json, Json]:
    """The body and the headers. The user is named both as a bearer token and as a gateway would."""
    meta = {
        "io.modelcontextprotocol/protocolVersion": VERSION,
        "io.modelcontextprotocol/clientCapabilities": capabilities,
    }
    params = {**params, "_meta": meta | params.get("_meta", {})}
    headers = {
        "accept": "application/json, text/event-stream",
        "content-type": "application/json",
        "mcp-protocol-version": VERSION,
        "mcp-method": method,
    }
    if name := params.get("name") or params.get("uri") or params.get("taskId"):
        headers["mcp-name"] = name
    if user:
        headers |= {"authorization": f"Bearer {user}", "x-user": user}
    return {"jsonrpc": "2.0", "id": next(_ids), "method": method, "params": params}, headers


class Wire:
    def __init__(self, user: str | None = "alice") -> None:
        self.user = user
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2))

    async def call(
        self, url: str, name: str, arguments: Json, token: Any = None, answers: Any = None, **options: Any
    ) -> Reply:
        return await self.send(url, "tools/call", {"name": name, "arguments": arguments}, token, answers, **options)

    async def send(
        self, url: str, method: str, params: Json, token: Any = None, answers: Any = None, **options: Any
    ) -> Reply:
        """`options` are `user` and `capabilities`."""
        extras = {"requestState": token, "inputResponses": answers}
        params = params | {name: value for name, value in extras.items() if value is not None}
        body, headers = request(method, params, **{"user": self.user, **options})
        async with self.http.post(url, data=json.dumps(body), headers=headers) as response:
            text = await response.text()
        if response.content_type == "text/event-stream":
            text = [line[5:] for line in text.split("\n") if line.startswith("data:")][-1]
        return Reply(json.loads(text))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.http.close()
