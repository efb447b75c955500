"""The way of a leg:

    limits -> principal -> open the token -> authorize -> claim -> validate -> handler -> record -> reply
                                                            |          '-> ask again ------^
                                                            '-> replay, wait or refuse

Nothing before the claim writes to the store, so a forged, foreign or unauthorized request never spends a token.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from . import idempotency, outcomes
from .bridge import Bridge
from .call import Call, changed
from .callbacks import settled
from .canonical import too_deep
from .claims import Claim
from .errors import InvalidState, NoEffect, NotRun, Refused
from .host import Handler, Host, Turn, current_turn
from .jsontext import SCALARS, Json
from .ledger import Attempt, Ledger, unknown
from .policy import Policy, key_argument, relies_on_keys
from .questions import Ending, answers_digest, end_of_turn, receive_answers
from .records import Continuation, Record, Seen
from .settings import Settings
from .telemetry import Observation, log, method_label
from .tokens import Binding, bind, decode_state, expiry, has_passed

_KEY_HINT = "Pass it as the argument idempotency_key."


class Leg:
    _policy: Policy
    _single_use: bool
    _in_flow = True
    _reached_handler = False
    _bridge: Bridge | None = None

    def __init__(self, settings: Settings, call: Call, handler: Handler, host: Host) -> None:
        self._settings, self._handler, self._host = settings, handler, host
        self._token, self._answers = call.token, call.answers
        bare = call.token is None and call.answers is None and call.state is None
        self._call = call if bare else changed(call, token=None, answers=None, state=None)
        if host.send:
            self._bridge = Bridge(host.send, self._readmit, settings)

    async def serve(self) -> Json:
        self._observation = observation = Observation()
        try:
            try:
                reply = await (self._first() if self._token is None else self._later())
            except InvalidState as invalid:
                if self._reached_handler:
                    raise
                method, name = method_label(self._call.method), self._settings.label(self._call)
                log.warning("Refused a requestState for %s %s: %s.", method, name, invalid.cause)
                reply = outcomes.invalid_state(invalid)
            except Refused as refused:
                reply = outcomes.refusal(self._call, refused)
            if self._in_flow:
                reply = outcomes.for_caller(self._call, reply, replayed=observation.replayed)
            observation.outcome = outcomes.label(reply)
            return reply
        except asyncio.CancelledError:
            observation.outcome = "cancelled"
            if self._bridge:
                self._bridge.hang_up()
            raise
        finally:
            observation.end(self._call.method, self._settings.label(self._call), self._call.protocol_version)

    async def _first(self) -> Json:
        await self._identify()
        await self._authorize()
        ledger = self._settings.ledger
        if ledger and self._single_use and (key := await self._key()):
            flow = idempotency.flow_id(self._settings.audience[0], self._call, key)
            attempt = Attempt(flow, self._bind(self._call), self._policy.retain, self._policy.rerun_after_crash)
            await self._host.admit(self._call)
            return await ledger.tasks.outlive(self._enter(ledger, attempt, None))

        binding = self._bind_later()
        ending = await self._turn(self._call, None)
        if ending.continuation is None:
            self._in_flow = ending.guarded
            return ending.reply
        if not (ledger and self._single_use):
            return self._reusable(binding(), ending)
        bound = binding()
        try:
            return await ledger.begin(bound, ending.continuation, ending.reply)
        except Refused:
            if ending.acted:
                raise Refused("outcome_unknown", "It began, and could not be recorded.") from None
            raise

    async def _later(self) -> Json:
        answered = answers_digest(self._answers)
        await self._identify()
        token, seen = await self._settings.tokens.open(self._token, self._bind(self._call))
        ledger = self._settings.ledger
        if token.flow and not ledger:
            raise InvalidState("single-use, and this worker has no store")
        if not token.flow and self._single_use:
            raise InvalidState("reusable, where the policy is single use")
        if not token.flow and has_passed(token.expires):
            raise InvalidState("expired")
        await self._authorize()
        await self._host.admit(self._call)

        if ledger and token.flow:
            self._single_use = True
            rerun = self._policy.rerun_after_crash
            attempt = Attempt(token.flow, token.binding, token.retain, rerun, token, self._answers, answered)
            return await ledger.tasks.outlive(self._enter(ledger, attempt, seen))
        assert token.continuation
        ending = await self._run(token.continuation, self._answers)
        return self._reusable(token.binding, ending) if ending.continuation else ending.reply

    async def _identify(self) -> None:
        if self._settings.principal:
            self._call = changed(self._call, principal=await settled(self._settings.principal(self._call)))
        if not (self._call.principal is None or isinstance(self._call.principal, str)):
            raise TypeError(f"A principal must be a string or None, not {type(self._call.principal).__name__}.")
        self._policy = self._settings.policy_for(self._call)
        self._single_use = self._policy.single_use and self._settings.ledger is not None

    async def _authorize(self) -> None:
        if self._settings.authorize and not await settled(self._settings.authorize(self._call)):
            raise Refused("forbidden")

    def _bind(self, call: Call) -> Binding:
        return bind(self._settings.audience[1], idempotency.as_bound(call))

    def _bind_later(self) -> Callable[[], Binding]:
        """For a call that may never ask. The handler can change its arguments, and limits count only if it asks."""
        arguments = dict(self._call.arguments)
        if SCALARS.issuperset(map(type, arguments.values())):
            return lambda: self._bind(changed(self._call, arguments=arguments))
        try:
            binding = self._bind(self._call)
        except Refused:
            return _too_deep
        return lambda: binding

    async def _key(self) -> str | None:
        policy = self._policy
        found = policy.idempotency_key(self._call) if policy.idempotency_key else None
        if found is None and not policy.require_key:
            return None
        found = await settled(found)
        if found is not None:
            await self._find_tool()
            read_only = ((self._call.tool or {}).get("annotations") or {}).get("readOnlyHint") is True
            if read_only and not relies_on_keys(policy):
                return None
        key = idempotency.clean_key(found)
        if key is None and policy.require_key:
            raise Refused("key_required", _KEY_HINT if policy.idempotency_key is key_argument else "")
        if key and not self._settings.principal:
            idempotency.check_owner(self._call, self._host)
        return key

    async def _find_tool(self) -> None:
        if self._call.method == "tools/call" and (tool := self._call.tool or await self._host.tool(self._call)):
            self._call = changed(self._call, tool=tool)
            self._settings.learn_name(self._call.name)

    async def _enter(self, ledger: Ledger, attempt: Attempt, seen: Seen | None) -> Json:
        claim = await ledger.enter(attempt, seen)
        if not isinstance(claim, Claim):
            self._observation.replayed = True
            return claim
        try:
            ending = await claim.hold(lambda: self._run(claim.continuation, claim.answers, claim))
        except Exception as error:
            if isinstance(error, NotRun) or not self._reached_handler:
                await claim.give_back()
            elif isinstance(error, Refused):  # Only `outcome_unknown` gets this far.
                await claim.abandon()
            else:
                log.error("A handler raised %s. A resend will get an internal error.", type(error).__name__)
                await claim.end(outcomes.crash())
            raise
        if claim.taken_over and ending.rejected:  # Perhaps by the dead leg's own effect, such as the room it took.
            await claim.abandon()
            raise unknown(claim.flow, "its leg crashed, and that leg's answers no longer hold")
        if ending.continuation:
            return await ledger.ask(claim, ending.continuation, ending.reply)
        await claim.end(ending.reply, freed=outcomes.frees_key(ending.reply) and not (ending.acted or claim.taken_over))
        return ending.reply

    async def _run(self, continuation: Continuation, answers: Any, claim: Claim | None = None) -> Ending:
        state = None if continuation.state is None else decode_state(continuation.state)
        await self._find_tool()
        call = changed(self._call, state=state)
        judged = await receive_answers(call, self._policy, continuation, answers)
        if isinstance(judged, Ending):
            return judged
        return await self._turn(changed(call, answers=judged or None), continuation, claim)

    async def _turn(self, call: Call, continuation: Continuation | None, claim: Claim | None = None) -> Ending:
        turn = Turn(call, self._host, self._bridge.consult if self._bridge else None, self._single_use)
        if claim:
            turn.claimed, turn.taken_over = True, claim.taken_over
        if continuation:
            turn.seed, turn.tries = continuation.seed, continuation.tries
        self._reached_handler = True
        reset = current_turn.set(turn)
        try:
            reply = await self._handler(idempotency.as_accepted(call) if call.tool else call)
        except Exception as error:
            if turn.reply is None:
                turn.reply = _reply_for(call, error)
        finally:
            turn.over = True
            current_turn.reset(reset)
        return end_of_turn(turn, turn.reply or reply)

    def _reusable(self, binding: Binding, ending: Ending) -> Json:
        record = Record("open", binding, 0, expires=expiry(self._settings.ttl), continuation=ending.continuation)
        return {"result": {**ending.reply["result"], "requestState": self._settings.tokens.issue(b"", record)}}

    async def _readmit(self) -> Call:
        """Authorize again, and look up the tool, for an answer that came over the bridge."""
        await self._authorize()
        await self._host.admit(self._call)
        await self._find_tool()
        return self._call


def _too_deep() -> Binding:
    raise too_deep()


def _reply_for(call: Call, error: Exception) -> Json:
    if isinstance(error, NoEffect):
        return outcomes.no_effect(call, error, harmless=True)
    if isinstance(error, Refused) and error.reason != "outcome_unknown":
        return outcomes.refusal(call, error)
    raise error
