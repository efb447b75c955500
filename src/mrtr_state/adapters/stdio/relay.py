"""Lines between the host and the server. Those that the endpoint does not guard pass at once."""

import asyncio
import contextlib
import os

from ...core.ledger.background import Background
from ...core.protocol import VERSION, Call, Json, NotRun, outcomes
from ...core.telemetry import log
from ...core.validation.answers import ELICIT
from ...endpoint import Endpoint
from .. import jsonrpc
from ..catalog import Catalog
from ..params import read_call
from .lines import Unread, ids_of_replies, outlines
from .passage import Passage, naming
from .peer import Peer
from .questions import Questions
from .transport import StdioTransport

_GONE = outcomes.error(outcomes.INTERNAL_ERROR, "The server has stopped, so it did not get this request.")
_LOGGED_FIRST = 1  # seconds for the true reply to follow, since a server may log one before it sends it


class Relay:
    def __init__(self, endpoint: Endpoint, host: Peer, server: Peer, principal: str) -> None:
        self.host, self.server, self.background = host, server, Background()
        self._catalog, self._questions = Catalog(self.background), Questions(host, server, self.background)
        self._to_server, self._to_host = Passage(host, server), Passage(server, host)
        self._endpoint, self._principal = endpoint, principal
        self.calls: dict[object, asyncio.Task[None]] = {}
        """The host's requests that the guard has, by id."""
        self._session: Json = {"protocol_version": "2025-03-26", "capabilities": {}}
        self._initialize: object = object()  # its id
        self.server_spoke = asyncio.Event()
        host.listen(self._from_host, outlets=(server, host))  # The guard may reply by itself, as with a replay.
        server.listen(self._from_server, outlets=(host,))

    @property
    def has_claims(self) -> bool:
        return any(each.claimed for each in self._questions.calls)

    @property
    def owes_the_server(self) -> bool:
        """Whether the guard has a call or an answer that the server has yet to get."""
        forwarded = {each.id for each in self._questions.calls}
        return self._questions.are_open or any(id not in forwarded for id in self.calls)

    def _from_host(self, line: bytes | Unread) -> None:
        if isinstance(line, Unread):
            return self._reject(self.host, line, jsonrpc.Malformed("A message may take 16 MiB."))
        try:
            message = jsonrpc.parse(line)
        except jsonrpc.Malformed as malformed:
            return self._reject(self.host, line, malformed)
        self._catalog.forget_if_listed(message.get("method"))
        match message:
            case {"method": method, "id": str(id) | int(id)} if self._endpoint.guards(method):
                return self._take(id, message)
            case {"method": "notifications/cancelled", "params": {"requestId": str(id) | int(id)}} if id in self.calls:
                return self._cancel(id)
            case {"method": "initialize", "id": id, "params": {"capabilities": dict(capabilities)}}:
                self._initialize, self._session["capabilities"] = id, capabilities
            case {"method": method, "id": id, "params": params} if error := self._endpoint.rejection(method, params):
                return self.host.respond(id, error)
            case {"method": method, "params": params}:
                message["params"] = self._endpoint.passing(method, params)
        self._to_server.send(message)

    def _from_server(self, line: bytes | Unread) -> None:
        if isinstance(line, Unread):
            return self._reject(self.server, line, jsonrpc.Malformed("A message of the server may take 32 MiB."))
        self.server_spoke.set()
        message = jsonrpc.from_server(line)
        if "jsonrpc" not in message and not jsonrpc.is_response(message):
            return self._log(line)
        match message:
            case {"method": method, "id": str() | int()} if method == ELICIT:
                if self._questions.take(message):
                    return None
            case {"method": "notifications/cancelled", "params": {"requestId": str(id) | int(id)}}:
                if self._questions.withdraw(id):
                    return None
                if self._to_server.has(id):  # It ends a subscription.
                    return self.host.tell(naming(message, self._to_server.senders_id(id)))
            case {"method": "notifications/progress", "params": {"progressToken": token}} if self._is_unwanted(token):
                return None
            case {"method": "notifications/tools/list_changed"}:
                self._catalog.forget()
            case {"id": id, "result": {"protocolVersion": str(version)}}:
                if self._to_server.senders_id(id) == self._initialize:
                    self._session["protocol_version"] = version
        self._to_server.restore_subscription_id(message)
        self._to_host.send(message)

    def _log(self, stray: bytes) -> None:
        with contextlib.suppress(OSError):
            os.write(2, stray + b"\n")
        for id in ids_of_replies(stray):
            asyncio.get_running_loop().call_later(_LOGGED_FIRST, self.server.resolve, id, {})

    def _is_unwanted(self, progress_token: object) -> bool:
        """The server does not know that a claimed leg was cancelled, so it goes on reporting."""
        calls = [each for each in self._questions.calls if each.progress_token == progress_token]
        return bool(calls) and not any(each.wanted for each in calls)

    def _reject(self, sender: Peer, line: bytes | Unread, malformed: jsonrpc.Malformed) -> None:
        """Whoever waits for that line gets an error in its place. Nobody waits for a notification."""
        log.warning("A line was dropped. %s", malformed)
        error = outcomes.error(malformed.code, str(malformed))
        for message in outlines(line):
            match message:
                case {"id": id} if jsonrpc.is_response(message):
                    sender.resolve(id, {})
                case {"id": str(id) | int(id) | float(id)}:
                    sender.respond(id, error)
                case _ if sender is self.host and "method" not in message:
                    sender.respond(None, error)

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
