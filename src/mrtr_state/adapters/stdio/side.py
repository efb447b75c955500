"""The host and the server, as the guard sees them during one call."""

from collections.abc import Mapping
from typing import Any

from ...guard.host import Host
from ...protocol import Call, CannotAsk, Json, NotRun, Refused, is_modern, outcomes
from ...telemetry import log
from ..catalog import FAILURES, Catalog, own_meta
from .peer import Peer


async def forward(server: Peer, message: Json) -> Json:
    try:
        reply = await server.request(message)
    except BrokenPipeError:
        raise NotRun from None
    if not reply:
        why = "stopped before it replied" if reply is None else "gave a reply that is malformed or too large"
        raise Refused("outcome_unknown", f"The server {why}.")
    return reply


class Side(Host):
    def __init__(self, host: Peer, server: Peer, catalog: Catalog, call: Call) -> None:
        self._host, self._server, self._catalog, self._call = host, server, catalog, call
        if not is_modern(call):
            self.send = self._send

    async def tool(self, call: Call) -> Mapping[str, Any] | None:
        try:
            return (await self._catalog.tools(b"", self.request)).get(call.name)
        except FAILURES as error:
            log.error("The server's tools/list failed with %s.", type(error).__name__)
            return None

    async def request(self, method: str, params: Json) -> Json:
        meta = own_meta(self._call) | params.get("_meta", {})
        return await forward(self._server, {"method": method, "params": params | ({"_meta": meta} if meta else {})})

    async def _send(self, request: Json) -> object:
        try:
            reply = await self._host.request(request)
        except BrokenPipeError:
            return None
        if reply and reply.get("error", {}).get("code") == outcomes.METHOD_NOT_FOUND:
            raise CannotAsk
        return None if reply is None or "error" in reply else reply.get("result", {})
