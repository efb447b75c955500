"""The gate as a stage of a leg: its questions go out, and come back, as any others do."""

import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from ..gate import codes, gate, wording
from ..gate.gate import Mark, Question
from ..gate.window import Earlier, Window
from ..ledger.claims import Claim
from ..ledger.ledger import Start
from ..ledger.moves import Ending
from ..policy import Policy
from ..protocol import Call, CannotAsk, Effect, InvalidState, Json, Refused, Value, jsontext, limits, outcomes
from ..telemetry import log
from ..tokens import Continuation, too_deep
from . import keys
from .admission import Admitted, WrongCode, authorize, can_be_asked
from .bridge import Bridge
from .config import Site
from .host import Host
from .questions import Asking, cut_short, receive

RULES = Policy(input_schema=False)
"""The tool's own rules for answers are not about the gate's."""

Run = Callable[[], Awaitable[Ending]]


class Gating(Value, frozen=True):
    site: Site
    host: Host
    bridge: Bridge | None
    admitted: Admitted
    start: Start

    async def enter(self, call: Call, answers: Json | None, run: Run) -> Ending | Run:
        """The ending that keeps the call from its handler, or `run` within its window."""
        continuation, window = self.start.continuation, self._window(call)
        if yes := Mark.read(continuation.state):
            if (answers or {}).get(gate.KEY) != gate.YES:
                return await self._no(call, yes, window)
            if (
                self.admitted.by_code
                and not self.admitted.policy.relay
                and await gate.confirmation(call, self.admitted.policy)
            ):
                return self._unasked(call)
        found: Question | Claim | Earlier | None
        if yes or self._is_first():
            while isinstance(found := await gate.check(call, self.admitted.policy, window, yes), Question):
                if ending := await self._ask(call, found, window):
                    return ending
                yes = found.mark
        else:
            found = await window.claim_again(self._saw()) if window else None
            if isinstance(found, Earlier):
                return self._repeated(call, found)
        if window and isinstance(found, Claim):
            return partial(window.hold, found, run, has_answers=bool(call.answers))
        return run

    async def record(self, call: Call, ending: Ending) -> None:
        """A flow that the guard has ended, and that may have acted, counts like any failed call."""

        async def ended() -> Ending:
            return ending

        with contextlib.suppress(Refused):
            if (window := self._window(call)) and isinstance(claim := await window.claim_again(None), Claim):
                await window.hold(claim, ended)

    def _saw(self) -> bytes | None:
        """The window's version as the flow's last leg left it. A checkpoint does not say, but its record may."""
        if not (dead := self.start.dead):
            return self.start.continuation.saw
        return (dead.continuation and dead.continuation.saw) or b""

    def _is_first(self) -> bool:
        """A leg that is taken over may have died before its yes."""
        attempt, continuation = self.admitted.attempt, self.start.continuation
        return not (attempt and attempt.token) and (continuation.state, continuation.questions) == (None, b"{}")

    def _window(self, call: Call) -> Window | None:
        admitted, config = self.admitted, self.site.config
        keyed = admitted.attempt and admitted.attempt.retain
        if not (admitted.policy.repeat_window and config.ledger) or keyed or gate.may_repeat(call):
            return None
        if not (config.principal or keys.owner_is_known(call, self.host)):
            log.warning("The repeat window is skipped: a caller has no verified subject. Set Guard(principal=...).")
            return None
        if admitted.binding is None:
            raise too_deep()
        anyone = call.principal is None and bool(call.headers)
        seconds, seed = admitted.policy.repeat_window, self.start.continuation.seed
        return Window(config.ledger, admitted.binding, seconds, seed, keeps_content=not anyone)

    async def _ask(self, call: Call, question: Question, window: Window | None) -> Ending | None:
        """`None` for a yes that came at once."""
        if len(jsontext.dumps(question.requests)) > limits.REPLY_BYTES:
            raise Refused("too_large", "The question before a call may take 1 MiB.")
        if can_be_asked(call, self.host):
            if not self.bridge:
                return self._open(question, outcomes.question(question.requests), code=False)
            with contextlib.suppress(CannotAsk):
                deadline = self.start.claim.last_start if self.start.claim else None
                answered = await self.bridge.consult(Asking(question.requests), self._judge, deadline)
                return None if answered.kept[gate.KEY] == gate.YES else await self._no(call, question.mark, window)
        if question.mark.confirms and not self.admitted.policy.relay:
            return self._unasked(call)
        if codes.has_own(call.tool):
            log.warning(
                "A tool has an argument %s of its own, so the gate's question cannot be relayed.", codes.ARGUMENT
            )
            return self._unasked(call) if question.mark.confirms else await self._no(call, question.mark, window)
        return self._open(question, codes.pending(question), code=True)

    async def _judge(self, asking: Asking, responses: Any) -> Asking:
        await authorize(self.site, self.admitted.call, self.host)
        return await receive(self.admitted.call, RULES, asking, responses)

    def _open(self, question: Question, reply: Json, *, code: bool) -> Ending:
        so_far = self.start.continuation
        continuation = Continuation(so_far.seed, question.mark.as_state(code=code), jsontext.dumps(question.requests))
        return Ending(reply, so_far.effect, continuation.after(so_far.effect))

    def _unasked(self, call: Call) -> Ending:
        log.warning(
            "A call was declined, as its client cannot be asked. To take the model's word, set relay or --relay."
        )
        detail = "This tool runs only after the user's yes, and this client cannot be asked. Tell the user so."
        return cut_short(call, Refused("declined", detail), self.start.continuation.effect)

    async def _no(self, call: Call, mark: Mark, window: Window | None) -> Ending:
        effect, earlier = self.start.continuation.effect, Earlier()
        if not mark.repeats:
            return cut_short(call, Refused("declined", "The user did not confirm it."), effect)
        with contextlib.suppress(Refused):  # A no stands without the store.
            earlier = await window.look(wait=False) if window else earlier
        return self._repeated(call, earlier)

    def _repeated(self, call: Call, earlier: Earlier) -> Ending:
        effect = self.start.continuation.effect
        ending = cut_short(call, Refused("repeated", wording.repeat_notice(earlier) if earlier.version else ""), effect)
        assert ending.reply
        return Ending(codes.with_earlier(ending.reply, earlier.content), effect)


async def by_code(call: Call, claimed: Awaitable[Ending]) -> Ending:
    """A model that sends a code twice may mean a second call, so a replayed success would be a lie."""
    try:
        ending = await claimed
        if isinstance(ending.error, InvalidState):
            raise ending.error
    except InvalidState as invalid:
        raise WrongCode(invalid.cause) from None
    except Refused as refused:
        if refused.reason not in ("already_answered", "already_done"):
            raise
        return Ending(codes.spent(call, {}), Effect.NONE)
    if ending.replayed and ending.reply and not outcomes.is_question(ending.reply):
        return Ending(codes.spent(call, ending.reply), Effect.NONE)
    return ending
