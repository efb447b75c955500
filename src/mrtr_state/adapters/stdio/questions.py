"""The server's own `elicitation/create`, on an older session: its answer is validated, and asked for again."""

import asyncio
import contextlib
import itertools

from ...guard.questions import Asking, answers_digest, receive
from ...ledger.background import Background
from ...policy import Policy
from ...protocol import Call, Json, Refused, jsontext, limits, outcomes
from ...telemetry import log
from ...validation.answers import ELICIT, check_questions
from ...validation.schemas import BadQuestion
from .peer import Peer

_NO_TOOL = Call(ELICIT, "", {})
_OVER = outcomes.error(outcomes.REFUSED, "The call was cancelled, or its client is gone.")


class Questions:
    def __init__(self, host: Peer, server: Peer, background: Background) -> None:
        self._host, self._server, self._background = host, server, background
        self._open: dict[object, tuple[int, asyncio.Task[None]]] = {}
        self._moments = itertools.count()

    def now(self) -> int:
        return next(self._moments)

    def take(self, message: Json, *, wanted: bool) -> bool:
        """False if the request must pass as it is."""
        if not wanted:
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
        self._open[message["id"]] = (self.now(), self._background.start(self._ask(message["id"], request)))
        return True

    def withdraw(self, id: object) -> bool:
        _, task = self._open.pop(id, (0, None))
        return bool(task and task.cancel())

    def end_since(self, moment: int) -> None:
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
        while (reply := await self._host.request(asking.shown[""])) is not None:
            if "error" in reply:
                return reply
            answers_digest(result := reply.get("result", {}))
            asking = await receive(_NO_TOOL, Policy(), asking, {"": result})
            if not asking.reasons:
                return {"result": asking.kept[""] | {name: result[name] for name in ("_meta",) if name in result}}
            if refused := asking.dead_end():
                raise refused
        return _OVER
