"""Lines between the host and the server. Those that the endpoint does not guard pass at once."""

import asyncio
import contextlib
import os

from ...core.ledger.background import Background
from ...core.protocol import VERSION, Call, Json, NotRun, jsontext, outcomes
from ...core.telemetry import log
from ...core.validation.answers import ELICIT
from ...endpoint import Endpoint
from .. import jsonrpc
from ..catalog import Catalog
from ..params import read_call
from .lines import Unread
from .peer import Peer
from .questions import Questions
from .transport import StdioTransport

_GONE = outcomes.error(outcomes.INTERNAL_ERROR, "The server has stopped, so it did not get this request.")


class Relay:
    def __init__(self, endpoint: Endpoint, host: Peer, server: Peer, principal: str) -> None:
        self.host, self.server, self.background = host, server, Background()
        self._catalog, self._questions = Catalog(self.background), Questions(host, server, self.background)
        self._endpoint, self._principal = endpoint, principal
        self.calls: dict[object, asyncio.Task[None]] = {}
        """The host's requests that the guard has, by id."""
        self._session: Json = {"protocol_version": "2025-03-26", "capabilities": {}}
        self._initialize: object = object()  # its id
        self.server_spoke = asyncio.Event()
        host.other, server.other = server, host
        host.listen(self._from_host)
        server.listen(self._from_server)

    @property
    def has_claims(self) -> bool:
        return any(each.claimed for each in self._questions.calls)

    def _from_host(self, line: bytes | Unread) -> None:
        if isinstance(line, Unread):
            return self._reject(self.host, line, jsonrpc.Malformed("A message may take 16 MiB."))
        try:
            message = jsonrpc.parse(line)
        except jsonrpc.Malformed as malformed:
            return self._reject(self.host, Unread.of(line), malformed)
        self._catalog.forget_if_listed(message.get("method"))
        match message:
            case {"method": method, "id": str(id) | int(id)} if self._endpoint.guards(method):
                return self._take(id, message)
            case {"method": "notifications/cancelled", "params": {"requestId": str(id) | int(id)}} if id in self.calls:
                return self._cancel(id)
            case {"method": "initialize", "id": id, "params": {"capabilities": dict(capabilities)}}:
                self._initialize, self._session["capabilities"] = id, capabilities
            case {"id": id} if "method" not in message and self.host.owns(id):
                return self.host.resolve(id, jsonrpc.reply_in(message))
            case {"method": method, "params": params}:
                message["params"] = self._endpoint.passing(method, params)
        self.server.write(jsontext.dumps(message))  # Written anew: some servers take a carriage return for a line end.

    def _from_server(self, line: bytes | Unread) -> None:
        if isinstance(line, Unread):
            return self._reject(self.server, line, jsonrpc.Malformed("A message of the server may take 32 MiB."))
        self.server_spoke.set()
        message = jsonrpc.from_server(line)
        match message:
            case {"id": id} if "method" not in message and self.server.owns(id):
                return self.server.resolve(id, jsonrpc.reply_in(message))
            case {"method": method, "id": str() | int()} if method == ELICIT:
                if self._questions.take(message):
                    return None
            case {"method": "notifications/cancelled", "params": {"requestId": str(id) | int(id)}}:
                if self._questions.withdraw(id):
                    return None
            case {"method": "notifications/tools/list_changed"}:
                self._catalog.forget()
            case {"id": id, "result": {"protocolVersion": str(version)}} if id == self._initialize:
                self._session["protocol_version"] = version
            case _ if "jsonrpc" not in message:
                with contextlib.suppress(OSError):
                    os.write(2, line + b"\n")
                return self.server.spoiled(line)
        self.host.write(line)

    def _reject(self, sender: Peer, line: Unread, malformed: jsonrpc.Malformed) -> None:
        """Whoever waits for that line gets an error in its place."""
        log.warning("A line was dropped. %s", malformed)
        id, error = line.id, outcomes.error(malformed.code, str(malformed))
        if not line.is_response:
            sender.respond(id, error)
        elif sender.owns(id):
            sender.resolve(str(id), {})
        elif id is not None:
            sender.other.respond(id, error)

    def _take(self, id: object, message: Json) -> None:
        method, params = message["method"], message.get("params")
        meta = params.get("_meta") if isinstance(params, dict) else None
        version = meta.get(VERSION) if isinstance(meta, dict) else None
        fields = {"protocol_version": version} if isinstance(version, str) else self._session
        if (call := read_call(method, params, principal=self._principal, **fields)) is None:
            return self.host.respond(id, outcomes.error(outcomes.INVALID_PARAMS, "Invalid request parameters"))
        if id in self.calls:
            return self.host.respond(id, outcomes.error(jsonrpc.INVALID_REQUEST, "A request with this id is running."))
        self.calls[id] = self.background.start(self._answer(id, message, call))

    def _cancel(self, id: object) -> None:
        """The server hears of it unless the leg is claimed. That one goes on, but its questions do not."""
        self.calls.pop(id).cancel()
        self._questions.end_those_of(id)

    async def _answer(self, id: object, message: Json, call: Call) -> None:
        task = asyncio.current_task()
        transport = StdioTransport(self.host, self.server, self._catalog, self._questions, message, call)
        transport.is_wanted = lambda: self.calls.get(id) is task
        try:
            reply = await self._endpoint.serve(call, transport)
        except NotRun:
            reply = _GONE
        except Exception as error:
            log.error("A request failed in the guard with %s.", type(error).__name__)
            reply = outcomes.crash()
        if transport.is_wanted():
            del self.calls[id]
            self.host.respond(id, reply)
