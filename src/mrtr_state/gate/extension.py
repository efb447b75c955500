"""The gate on the core's seam. Its questions go out, and come back, as any others do."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from ..core.admission import owner_is_known, with_tool
from ..core.config import Config
from ..core.ledger.claims import Claim
from ..core.ledger.moves import LegResult
from ..core.leg import SCHEMA_ONLY, ask_at_once
from ..core.policy import Policy, is_gated
from ..core.protocol import Call, CannotAsk, Effect, Json, Refused, jsontext, limits, outcomes, replace
from ..core.questions import Asking, refuse
from ..core.request import Extension, Leg, Proceed, Request
from ..core.telemetry import log
from ..core.tokens import Continuation, too_deep
from . import codes
from .questions import KEY, YES, GateState, Question, check, confirmation, may_repeat
from .selection import Selection, matches
from .window import PreviousCall, Window
from .wording import CUT_OFF, DISMISSED, USE_APPROVALS, repeat_notice


class Gate(Extension):
    def __init__(self, config: Config) -> None:
        policies = config.fixed_policies
        rules = [(option, getattr(policy, option)) for policy in policies for option in ("confirm", "approve")]
        self.patterns = [
            (option, each) for option, rule in rules if isinstance(rule, Selection) for each in rule.patterns
        ]
        """Each with the command line's option that gave it."""
        self.may_amend_tools = callable(config.policy) or any(map(is_gated, policies))

    def unmatched(self, names: Collection[str]) -> list[tuple[str, str]]:
        return [
            (option, pattern) for option, pattern in self.patterns if not any(matches(name, pattern) for name in names)
        ]

    def list_tools(self, call: Call, policy: Policy) -> Mapping[str, Any] | None:
        return codes.listed(call, policy)

    async def around_request(self, request: Request, proceed: Proceed) -> LegResult:
        if _applies_to(request):
            request.needs_tool = False
            result = await codes.redeem(request, proceed)
        else:
            result = await proceed()
        return codes.for_client(request, result)

    async def around_leg(self, leg: Leg, proceed: Proceed) -> LegResult:
        if leg.start.continuation.is_of_an_extension or _applies_to(leg.request):
            return await _Gating(leg, proceed).run()
        return codes.unmarked(await proceed())


def _applies_to(request: Request) -> bool:
    return request.call.method == "tools/call" and is_gated(request.policy)


class _Gating:
    """One leg at the gate."""

    def __init__(self, leg: Leg, proceed: Proceed) -> None:
        self._leg, self._proceed = leg, proceed
        self._request, self._start = leg.request, leg.start
        self._window: Window | None = None

    async def run(self) -> LegResult:
        leg, request = self._leg, self._request
        if not request.attempt:  # Its question, or an earlier reply, would not pass the framework's authorization.
            await request.transport.authorize(request.call)
        leg.call = replace(leg.call, tool=(await with_tool(request)).tool)
        self._window = self._its_window()
        if leg.failure:
            return await self._count_failure(leg.failure)
        if asked := GateState.read(self._start.continuation.state):
            return await self._answered(asked)
        return await (self._check(None) if self._is_first() else self._later_leg())

    async def _answered(self, asked: GateState) -> LegResult:
        request, answers = self._request, self._leg.call.answers or {}
        if answers.get(KEY) != YES:
            return await self._no(asked, answers.get(KEY))
        is_relay_forbidden = request.token_is_code and not request.policy.relay
        if is_relay_forbidden and await confirmation(request.call, request.policy):
            return self._unasked()
        # The handler gets an ordinary first leg.
        self._leg.call = replace(self._leg.call, answers=None)
        self._leg.start = replace(self._start, continuation=replace(self._start.continuation, state=None))
        return await self._check(asked)

    async def _check(self, yes: GateState | None) -> LegResult:
        """For a first leg, before or after a yes."""
        while True:
            found = await check(self._request.call, self._request.policy, self._window, yes, self._leg.may_repeat)
            if not isinstance(found, Question):
                return await self._let_pass(found)
            if result := await self._ask(found):
                return result
            yes = found.state

    async def _later_leg(self) -> LegResult:
        found = await self._window.claim_again(self._saw()) if self._window else None
        return self._repeated(found) if isinstance(found, PreviousCall) else await self._let_pass(found)

    async def _let_pass(self, claim: Claim | None) -> LegResult:
        if self._window and claim:
            has_answers = bool(self._leg.call.answers)
            return codes.unmarked(await self._window.hold(claim, self._proceed, has_answers=has_answers))
        return codes.unmarked(await self._proceed())

    async def _count_failure(self, failure: LegResult) -> LegResult:
        """A flow that the guard has ended, and that may have acted, counts like any failed call."""
        if self._window and failure.effect is not Effect.NONE:
            with contextlib.suppress(Refused):
                claim = await self._window.claim_again(None)
                return await self._let_pass(claim if isinstance(claim, Claim) else None)
        return failure

    def _is_first(self) -> bool:
        """A leg that is taken over may have died before its yes."""
        return self._request.token is None and self._start.continuation.is_blank

    def _saw(self) -> bytes | None:
        """The window's version as the flow's last leg left it. `None` lets it follow any call."""
        dead = self._start.dead
        if dead is None:
            return self._start.continuation.saw
        if dead.checkpoint:  # It has held the window, and must finish what it began.
            return None
        saw = dead.continuation.saw if dead.continuation else None
        return b"" if saw is None else saw

    def _its_window(self) -> Window | None:
        request, ledger = self._request, self._request.config.ledger
        is_keyed = request.attempt is not None and request.attempt.retain > 0 and not request.config.key_scope
        if not (request.policy.repeat_window and ledger) or is_keyed or may_repeat(request.call):
            return None
        if not owner_is_known(request):
            log.warning("The repeat window is skipped: a caller has no verified subject. Set Guard(principal=...).")
            return None
        if request.binding is None:
            raise too_deep()
        could_be_anyone = request.call.principal is None and bool(request.call.headers)
        seconds = request.policy.repeat_window
        return Window(ledger, request.binding, seconds, self._leg.seed, keeps_content=not could_be_anyone)

    async def _ask(self, question: Question) -> LegResult | None:
        """`None` for a yes that came at once."""
        request = self._request
        if self._start.continuation.effect is Effect.STARTED:  # This leg is a takeover, or follows one's question.
            question = replace(question, text=f"{CUT_OFF} {question.text}")
        if len(jsontext.dumps(question.requests)) > limits.REPLY_BYTES:
            raise Refused("too_large", "The question before a call may take 1 MiB.")
        if request.can_ask(question.requests):
            if not request.asker:
                return self._open(question, outcomes.question(question.requests), as_code=False)
            with contextlib.suppress(CannotAsk):
                answered = await ask_at_once(self._leg, Asking(question.requests), SCHEMA_ONLY)
                return None if answered.kept[KEY] == YES else await self._no(question.state, answered.kept[KEY])
        if question.state.confirms and not request.policy.relay:
            return self._unasked()
        if codes.has_own(request.call.tool):
            text = "A tool has an argument %s of its own, so the gate's question cannot be relayed."
            log.warning(text, codes.ARGUMENT)
            return self._unasked() if question.state.confirms else await self._no(question.state, None)
        return self._open(question, codes.pending(question), as_code=True)

    def _open(self, question: Question, reply: Json, *, as_code: bool) -> LegResult:
        effect = self._start.continuation.effect
        continuation = Continuation(self._leg.seed, question.state.pack(as_code), jsontext.dumps(question.requests))
        return LegResult(reply, effect, continuation.after(effect))

    def _unasked(self) -> LegResult:
        log.warning(
            "A call was declined, as its client cannot be asked. To ask on a page, set approve or --approve. "
            "To take the model's word, set relay or --relay."
        )
        detail = "This tool runs only after the user's yes, and this client cannot be asked. Tell the user so."
        return self._refuse(Refused("declined", f"{detail} {USE_APPROVALS}"))

    async def _no(self, asked: GateState, answer: Json | None) -> LegResult:
        if not asked.repeats and answer == {"action": "cancel"}:  # Hosts with no terminal send it by themselves.
            return self._refuse(Refused("declined", f"{DISMISSED} {USE_APPROVALS}"))
        if not asked.repeats:
            return self._refuse(Refused("declined", "The user did not confirm it."))
        previous = PreviousCall()
        if self._window:
            with contextlib.suppress(Refused):  # A no stands without the store.
                previous = await self._window.look(wait=False)
        return self._repeated(previous)

    def _repeated(self, previous: PreviousCall) -> LegResult:
        result = self._refuse(Refused("repeated", repeat_notice(previous) if previous.version else ""))
        assert result.reply
        return replace(result, reply=codes.with_previous_reply(result.reply, previous.content))

    def _refuse(self, refused: Refused) -> LegResult:
        return refuse(self._request.call, refused, self._start.continuation.effect)
