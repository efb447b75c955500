"""The server's own `elicitation/create`, on an older session: its answer is validated, and asked for again."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ...core.ledger.background import Background
from ...core.legacy import ask_until_valid
from ...core.policy import Policy
from ...core.protocol import Call, Json, Refused, jsontext, limits, outcomes
from ...core.questions import Asking, receive
from ...core.telemetry import log
from ...core.validation.answers import ELICIT, check_questions
from ...core.validation.schemas import BadQuestion
from .peer import Peer

_NO_TOOL = Call(ELICIT, "", {})
_OVER = outcomes.error(outcomes.REFUSED, "The call was cancelled, or its client is gone.")


@dataclass(eq=False)
class ForwardedCall:
    """A call that the server has."""

    id: object
    progress_token: object
    since: int
    claimed: bool
    wanted: bool


class _Failed(Exception):
    """The host has answered with this error."""


class Questions:
    def __init__(self, host: Peer, server: Peer, background: Background) -> None:
        self._host, self._server, self._background = host, server, background
        self._open: dict[object, tuple[int, asyncio.Task[None]]] = {}
        self._moments = itertools.count()
        self.calls: set[ForwardedCall] = set()

    @property
    def are_open(self) -> bool:
        return bool(self._open)

    @contextlib.contextmanager
    def during_a_call(self, id: object, progress_token: object, *, claimed: bool, wanted: bool) -> Iterator[None]:
        self.calls.add(call := ForwardedCall(id, progress_token, next(self._moments), claimed, wanted))
        try:
            yield
        finally:
            self.calls.discard(call)

    def take(self, message: Json) -> bool:
        """False if the request must pass as it is."""
        if self.calls and not any(call.wanted for call in self.calls):
            self._server.respond(message["id"], _OVER)
            return True
        request = {"method": ELICIT, "params": message.get("params")}
        try:
            if len(jsontext.dumps(request)) > limits.REPLY_BYTES:
                raise BadQuestion("It takes more than 1 MiB.")
            check_questions({"": request})
        except BadQuestion as bad:
            log.warning("The answer to a question of the server cannot be validated. %s", bad)
            return False
        if "task" in message["params"]:  # Its answer is a task of 2025-11-25.
            return False
        self._open[message["id"]] = (next(self._moments), self._background.start(self._ask(message["id"], request)))
        return True

    def withdraw(self, id: object) -> bool:
        _, task = self._open.pop(id, (0, None))
        return bool(task and task.cancel())

    def end_those_of(self, cancelled: object) -> None:
        for call in self.calls:
            if call.id == cancelled and call.claimed:
                call.wanted = False
                self._end_since(call.since)

    def _end_since(self, moment: int) -> None:
        """Nothing says which call a question is for. So all end that may be a cancelled call's."""
        for id in [id for id, (opened, _) in self._open.items() if opened > moment]:
            self.withdraw(id)
            self._server.respond(id, _OVER)

    async def _ask(self, id: object, request: Json) -> None:
        reply = _OVER
        try:
            with contextlib.suppress(BrokenPipeError):
                reply = await self._valid_reply(Asking({"": request}))
        except Refused as refused:
            reply = outcomes.refusal(_NO_TOOL, refused)
        self._open.pop(id, None)
        self._server.respond(id, reply)

    async def _valid_reply(self, asking: Asking) -> Json:
        meta: Json = {}

        async def ask(asking: Asking) -> Json | None:
            nonlocal meta
            if (reply := await self._host.reply_to(asking.shown[""])) is None:
                return None
            if "error" in reply:
                raise _Failed(reply)
            result: Json = reply.get("result", {})
            meta = {"_meta": result["_meta"]} if "_meta" in result else {}
            return result

        try:
            answered = await ask_until_valid(asking, ask, partial(receive, _NO_TOOL, Policy()))
        except _Failed as failed:
            return dict(failed.args[0])
        return {"result": answered.kept[""] | meta} if answered else _OVER
