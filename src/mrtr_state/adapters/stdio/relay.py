"""Which lines go through the guard. All others pass at once."""

import asyncio
import contextlib
import os
from dataclasses import dataclass

from ...guard.entrance import Entrance
from ...guard.turn import current
from ...ledger.background import Background
from ...protocol import ASKING_METHODS, VERSION, Call, Json, NotRun, Refused, jsontext, outcomes
from ...tasks.wire import Tasks, without_task_ids
from ...telemetry import log
from ...validation.answers import ELICIT
from .. import jsonrpc
from ..catalog import Catalog
from ..params import read_call, write_params
from .lines import Unread
from .peer import Peer
from .questions import Questions
from .side import Side, forward

_GONE = outcomes.error(outcomes.INTERNAL_ERROR, "The server has stopped, so it did not get this request.")


@dataclass(eq=False)
class _Forwarded:
    """A call that the server has."""

    id: object
    since: int
    claimed: bool
    wanted: bool


class Relay:
    def __init__(self, entrance: Entrance, host: Peer, server: Peer, principal: str) -> None:
        self.host, self.server, self.background = host, server, Background()
        self.catalog, self._questions = Catalog(self.background), Questions(host, server, self.background)
        self._entrance, self._tasks, self._principal = entrance, Tasks(entrance), principal
        self.calls: dict[object, asyncio.Task[None]] = {}
        """The host's requests that the guard has, by id."""
        self._forwarded: set[_Forwarded] = set()
        self._session: Json = {"protocol_version": "2025-03-26", "capabilities": {}}
        self._initialize: object = object()  # its id
        self.server_spoke = asyncio.Event()
        host.other, server.other = server, host
        host.listen(self._from_host)
        server.listen(self._from_server)

    @property
    def has_claims(self) -> bool:
        return any(each.claimed for each in self._forwarded)

    def _from_host(self, line: bytes | Unread) -> None:
        if isinstance(line, Unread):
            return self._reject(self.host, line, jsonrpc.Malformed("A message may take 16 MiB."))
        try:
            message = jsonrpc.parse(line)
        except jsonrpc.Malformed as malformed:
            return self._reject(self.host, Unread.of(line), malformed)
        match message:
            case {"method": method, "id": str(id) | int(id)} if self._guards(method):
                return self._take(id, message)
            case {"method": "notifications/cancelled", "params": {"requestId": str(id) | int(id)}} if id in self.calls:
                return self._cancel(id)
            case {"method": jsonrpc.LISTEN} if self._tasks.guarded:
                message = without_task_ids(message, 3)
            case {"method": "initialize", "id": id, "params": {"capabilities": dict(capabilities)}}:
                self._initialize, self._session["capabilities"] = id, capabilities
            case {"id": id} if "method" not in message and self.host.owns(id):
                return self.host.resolve(id, jsonrpc.reply_in(message))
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
                wanted = not self._forwarded or any(each.wanted for each in self._forwarded)
                if self._questions.take(message, wanted=wanted):
                    return None
            case {"method": "notifications/cancelled", "params": {"requestId": str(id) | int(id)}}:
                if self._questions.withdraw(id):
                    return None
            case {"method": "notifications/tools/list_changed"}:
                self.catalog.forget()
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

    def _guards(self, method: object) -> bool:
        return method in (*ASKING_METHODS, "tools/list") or self._tasks.handles(method)

    def _take(self, id: object, message: Json) -> None:
        method, params = message["method"], message.get("params")
        meta = params.get("_meta") if isinstance(params, dict) else None
        version = meta.get(VERSION) if isinstance(meta, dict) else None
        fields = {"protocol_version": version} if isinstance(version, str) else self._session
        named = {"name": "", "_meta": meta} if method == "tools/list" else params
        if (call := read_call(method, named, principal=self._principal, **fields)) is None:
            return self.host.respond(id, outcomes.error(outcomes.INVALID_PARAMS, "Invalid request parameters"))
        if id in self.calls:
            return self.host.respond(id, outcomes.error(jsonrpc.INVALID_REQUEST, "A request with this id is running."))
        self.calls[id] = self.background.start(self._answer(id, message, call))

    def _cancel(self, id: object) -> None:
        """The server hears of it unless the leg is claimed. That one goes on, but its questions do not."""
        self.calls.pop(id).cancel()
        for each in self._forwarded:
            if each.id == id and each.claimed:
                each.wanted = False
                self._questions.end_since(each.since)

    async def _answer(self, id: object, message: Json, call: Call) -> None:
        try:
            reply = await self._serve(id, message, call)
        except NotRun:
            reply = _GONE
        except Exception as error:
            log.error("A request failed in the guard with %s.", type(error).__name__)
            reply = outcomes.crash()
        if self.calls.get(id) is asyncio.current_task():
            del self.calls[id]
            self.host.respond(id, reply)

    async def _serve(self, id: object, message: Json, call: Call) -> Json:
        side, entrance, task = Side(self.host, self.server, self.catalog, call), self._entrance, asyncio.current_task()
        if entrance.wants_names:
            entrance.wants_names = False
            self.background.start(self._compare_names(side))
        if call.method == "tools/list":
            with contextlib.suppress(Refused):
                listing = await forward(self.server, message)
                self.catalog.forget()  # The guard must not judge by an older list than the host has.
                return entrance.amended(call, listing)
            return outcomes.crash()

        if self._tasks.handles(call.method):
            sent = message.get("params") or {}
            return await self._tasks.request(
                call, lambda params: forward(self.server, {**message, "params": sent | params}), side
            )

        async def handler(call: Call) -> Json:
            handover = current.get()
            assert handover
            entry = _Forwarded(id, self._questions.now(), bool(handover.turn.claim), self.calls.get(id) is task)
            self._forwarded.add(entry)
            try:
                return await forward(self.server, {**message, "params": write_params(message["params"], call)})
            finally:
                self._forwarded.discard(entry)

        return await self._tasks.serve(call, handler, side)

    async def _compare_names(self, side: Side) -> None:
        if (names := await self.catalog.names(b"", side.request)) is None:
            self._entrance.wants_names = True
        else:
            self._entrance.compare_names(names)
