"""One request to the app behind the middleware, and the reply picked out of its response."""

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable

from ...core.handler import current_leg
from ...core.ledger.background import Background
from ...core.protocol import Json, NotRun, Refused, jsontext, outcomes
from ...core.telemetry import log
from ..jsonrpc import RESPONSE_BYTES, envelope, from_server, id_text, reply_in
from ..params import read_headers
from .events import PING, Broken, EventReader, event
from .http import App, Headers, Message, Receive, Scope, TurnedAway, media_type, with_body, without

# What a server answers before it looks at a call. With any other failure, the handler may have run.
_NEVER_RAN = (401, 402, 403, 405, 406, 407, 411, 413, 414, 415, 421, 426, 428, 429, 431)
_NEVER_RAN_WITHOUT_REPLY = (307, 308, 400, 404)
_REJECTIONS = (outcomes.HEADER_MISMATCH, outcomes.UNSUPPORTED_VERSION)
_LINGER = 1  # seconds for the app to end a stream after the reply, so that its connection can be used again


class Exchange:
    """`relay` gets each event that comes before the reply, with the response's headers."""

    def __init__(
        self, app: App, background: Background, relay: Callable[[Headers, bytes], Awaitable[None]] | None
    ) -> None:
        self.status = 0
        self.headers: Headers = []
        self._app, self._background, self._relay = app, background, relay
        self._events: EventReader | None = None
        self._body = bytearray()
        self._hung_up = asyncio.Event()
        self._client_left = self._cancelled = False
        self._questions: list[object] = []  # the ids of the app's own requests, on an older session
        self._outcome: asyncio.Future[Json] = asyncio.get_running_loop().create_future()

    async def request(self, scope: Scope, message: Json, client: Receive | None = None) -> Json:
        """The reply. Raises a `NotRun` if the app certainly did not act, and `Refused` if that is unknown.

        The app hears that the client is gone only if `client` is given.
        """
        self._id, self._scope = message["id"], scope
        scope = {
            **scope,
            "headers": [*without(scope["headers"], (b"accept-encoding",)), (b"accept-encoding", b"identity")],
        }
        scope, receive = with_body(scope, jsontext.dumps(message), lambda: self._hang_up(client))
        context = contextvars.copy_context()
        context.run(current_leg.set, None)  # An @interactive handler in the app has no way to reach this leg.
        task = context.run(self._background.start, self._run(scope, receive))
        try:
            return await self._outcome
        except Broken as broken:
            if not self._client_left:
                log.error("The upstream gave no usable reply: %s.", broken)
            raise Refused("outcome_unknown", f"The server behind the guard gave no usable reply: {broken}.") from None
        except asyncio.CancelledError:
            task.cancel()
            raise
        finally:
            if not task.done():
                timer = asyncio.get_running_loop().call_later(_LINGER, self._hung_up.set)
                task.add_done_callback(lambda _: timer.cancel())

    async def cancel_questions(self) -> None:
        """The call goes on, but its questions are over: a late yes must do nothing."""

        async def ignore(message: Message) -> None:
            """The app only acknowledges."""

        self._cancelled = True
        while self._questions:
            body = envelope(self._questions.pop(), outcomes.error(outcomes.REFUSED, "The call was cancelled."))
            scope = {**self._scope, "headers": without(self._scope["headers"], (b"mcp-method", b"mcp-name"))}
            with contextlib.suppress(Broken, NotRun):
                await self._app(*with_body(scope, body, lambda: self._hang_up(None)), ignore)

    async def _hang_up(self, client: Receive | None) -> Message:
        if client:
            await client()
            self._client_left = True
        if not client or self._outcome.done():
            await self._hung_up.wait()
        return {"type": "http.disconnect"}

    async def _run(self, scope: Scope, receive: Receive) -> None:
        try:
            await self._app(scope, receive, self._take)
        except (Broken, NotRun) as error:
            self._settle(error)
        except Exception as error:
            self._settle(Broken(f"it failed with {type(error).__name__}"))
        finally:
            self._settle(Broken("its response ended without one"))

    def _settle(self, outcome: Json | Exception) -> None:
        if self._outcome.done():
            return
        if isinstance(outcome, Exception):
            self._outcome.set_exception(outcome)
        else:
            self._outcome.set_result(outcome)

    async def _take(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status, self.headers = message["status"], list(message.get("headers", ()))
            if self.status == 200 and media_type(read_headers(self.headers)) == "text/event-stream":
                self._events = EventReader()
        elif message["type"] == "http.response.body" and not self._outcome.done():
            try:
                await self._take_chunk(message.get("body", b""), last=not message.get("more_body"))
            except Broken as broken:
                self._settle(broken)

    async def _take_chunk(self, chunk: bytes, *, last: bool) -> None:
        if not self._events:
            self._body += chunk
            if len(self._body) > RESPONSE_BYTES:
                raise Broken("its response is too large")
            if last:
                self._settle(self._read_body())
            return None
        for data in self._events.feed(chunk):
            message = from_server(data or b"")
            if reply := self._reply_in(message):
                return self._settle(reply)
            if "method" in message and "id" in message:
                self._questions.append(message["id"])
            if self._cancelled:  # Its client wants to hear no more of it.
                await self.cancel_questions()
                continue
            # Anything else that looks like a reply could hold unsealed state, and is dropped.
            if self._relay and (data is None or ("method" in message and "result" not in message)):
                await self._relay(self.headers, PING if data is None else event(jsontext.dumps(message)))

    def _read_body(self) -> Json | Exception:
        reply = self._reply_in(from_server(bytes(self._body)))
        rejected = self.status == 400 and reply.get("error", {}).get("code") in _REJECTIONS
        turned_away = self.status in _NEVER_RAN and ("result" not in reply or self.status in (401, 403))
        has_session = "mcp-session-id" in read_headers(self._scope["headers"])
        session_is_gone = self.status == 404 and has_session and "result" not in reply
        if rejected or turned_away or session_is_gone or (not reply and self.status in _NEVER_RAN_WITHOUT_REPLY):
            return TurnedAway(self.status, self.headers, bytes(self._body))
        return reply if reply and self.status < 500 else Broken(f"it answered HTTP {self.status} without one")

    def _reply_in(self, message: Json) -> Json:
        return reply_in(message) if id_text(message.get("id")) == id_text(self._id) else {}
