"""The host and the server, as the guard sees them during one call."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from ...core.handler import running_leg
from ...core.protocol import Call, CannotAsk, Json, NotRun, Refused, is_modern, outcomes
from ...core.telemetry import log
from ...core.transport import Transport
from ..catalog import FAILURES, Catalog, own_meta
from ..params import rewritten
from .peer import Peer
from .questions import Questions


class StdioTransport(Transport):
    is_wanted: Callable[[], bool]
    """Whether the host still waits for the reply."""

    def __init__(
        self, host: Peer, server: Peer, catalog: Catalog, questions: Questions, message: Json, call: Call
    ) -> None:
        self._host, self._server, self._catalog, self._questions = host, server, catalog, questions
        self._message, self._call = message, call
        if not is_modern(call):
            self.send = self._send

    async def forward(self, call: Call) -> Json:
        message, leg = rewritten(self._message, call), running_leg()
        if leg is None:
            reply = await self._exchange(message)
            self._catalog.forget_if_listed(call.method)
            return reply
        id, progress_token = message["id"], call.meta.get("progressToken")
        with self._questions.during_a_call(id, progress_token, claimed=bool(leg.claim), wanted=self.is_wanted()):
            return await self._exchange(message)

    async def list_names(self, report: Callable[[Collection[str] | None], None]) -> None:
        """In the background, since a server may never answer a method that it does not know."""

        async def list_and_report() -> None:
            report(await self._catalog.names(b"", self.request))

        self._catalog.background.start(list_and_report())

    async def tool(self, call: Call) -> Mapping[str, Any] | None:
        try:
            return await self._catalog.tool(call.name, b"", self.request)
        except FAILURES as error:
            log.error("The server's tools/list failed with %s.", type(error).__name__)
            return None

    async def request(self, method: str, params: Json) -> Json:
        meta = own_meta(self._call) | params.get("_meta", {})
        return await self._exchange({"method": method, "params": params | ({"_meta": meta} if meta else {})})

    async def notify(self, method: str, params: Json) -> None:
        if self._host.flushed.is_set():
            self._host.tell({"method": method, "params": params})

    def has_hung_up(self) -> bool:
        return self._host.ended.is_set() or not self.is_wanted()

    async def _exchange(self, message: Json) -> Json:
        try:
            reply = await self._server.reply_to(message)
        except BrokenPipeError:
            raise NotRun from None
        if not reply:
            why = "stopped before it replied" if reply is None else "gave a reply that is malformed or too large"
            raise Refused("outcome_unknown", f"The server {why}.")
        return reply

    async def _send(self, request: Json) -> object:
        try:
            reply = await self._host.reply_to(request)
        except BrokenPipeError:
            return None
        if reply and reply.get("error", {}).get("code") == outcomes.METHOD_NOT_FOUND:
            raise CannotAsk
        return None if reply is None or "error" in reply else reply.get("result", {})
