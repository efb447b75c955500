"""The way of a request, from its admission to its end. Read it from top to bottom.

identify -> [around_request] -> admit -> claim -> judge -> [around_leg] -> handler -> end the claim
                                          |         '-> ask again ---------------------^
                                          '-> replay, wait or refuse
"""

import asyncio
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from .admission import admit, authorize, identify, log_invalid_token, with_tool
from .audit import Audit
from .config import Config
from .handler import run_handler, without_its_flow
from .idempotency import record_info
from .ledger.claims import LegStart
from .ledger.moves import LegResult
from .legacy import LegacyAsker
from .policy import Policy
from .protocol import Call, Effect, InvalidState, Json, Refused, jsontext, outcomes, replace
from .questions import Asking, receive, refuse
from .replies import for_caller
from .request import Extension, Leg, Proceed, Request
from .telemetry import Observation
from .tokens import FLOW_BYTES, Continuation, Token, decode_state, milliseconds, too_deep
from .transport import Transport

SCHEMA_ONLY = Policy(input_schema=False)
"""For answers to an extension's question. The tool's own rules are not about those."""


async def serve(config: Config, extensions: Sequence[Extension], sent: Call, transport: Transport) -> Json:
    """The reply to a call. What the handler raises is raised here."""
    observation = Observation()
    asker = LegacyAsker(transport.send, config.ttl) if transport.send else None
    try:
        reply, observation.replayed = await _reply(config, extensions, sent, transport, asker)
        observation.outcome = outcomes.label(reply)
        return reply
    except asyncio.CancelledError:
        observation.outcome = "cancelled"
        if asker:
            asker.hang_up()
        raise
    finally:
        observation.end(sent.method, config.label(sent), sent.protocol_version)


async def _reply(
    config: Config, extensions: Sequence[Extension], sent: Call, transport: Transport, asker: LegacyAsker | None
) -> tuple[Json, bool]:
    """Also says whether it is a replay."""
    try:
        request = await identify(config, sent, transport, asker)
        proceed: Proceed = partial(_admit_and_run, request, extensions)
        for extension in reversed(extensions):
            proceed = partial(extension.around_request, request, proceed)
        result = await proceed()
        if isinstance(result.error, Refused):
            raise result.error
    except InvalidState as invalid:
        log_invalid_token(config, sent, invalid)
        return outcomes.invalid_state(invalid), False
    except Refused as refused:
        return for_caller(sent, outcomes.refusal(sent, refused)), False
    if result.error:
        raise result.error
    assert result.reply
    reply = result.reply if result.untouched else for_caller(request.call, result.reply, result.replayed)
    return reply, result.replayed


async def _admit_and_run(request: Request, extensions: Sequence[Extension]) -> LegResult:
    await admit(request)
    ledger, attempt = request.config.ledger, request.attempt
    flow = attempt.flow if attempt else os.urandom(FLOW_BYTES)
    if trail := request.config.audit:
        request.audit = Audit(trail, flow, request.call)
    if ledger and attempt:
        on_end = request.audit.ended if request.audit else None
        return await ledger.run(attempt, partial(run_leg, request, extensions), on_end)
    return await _run_unclaimed(request, extensions, flow)


async def _run_unclaimed(request: Request, extensions: Sequence[Extension], flow: bytes) -> LegResult:
    """A first leg without a key, or a leg with a reusable token. Neither has a record yet."""
    start = LegStart(request.reusable, request.answers) if request.reusable else LegStart(Continuation.new())
    result = await run_leg(request, extensions, start)
    if result.continuation:
        result = await _with_a_token(request, flow, result)
    elif request.reusable:
        result = replace(result, untouched=False)
    if request.audit and (request.audit.heard or not result.untouched):
        await request.audit.ended(result)
    return result


async def _with_a_token(request: Request, flow: bytes, question: LegResult) -> LegResult:
    config, binding, continuation = request.config, request.binding, question.continuation
    assert continuation and question.reply
    if binding is None:
        raise too_deep()
    if ledger := request.single_use_ledger:
        reply = await ledger.begin(
            flow, binding, record_info(request.call, request.policy), continuation, question.reply
        )
        return LegResult(reply, question.effect)
    token = Token(b"", b"", milliseconds(config.clock() + config.ttl), binding, 0, continuation)
    return LegResult(outcomes.with_state(question.reply, config.issuer.issue(token)), question.effect)


async def run_leg(request: Request, extensions: Sequence[Extension], start: LegStart) -> LegResult:
    """Judge the answers, and run the handler. If this fails before the handler, the claim is given back."""
    leg = Leg(request, start, request.call)
    try:
        if (start.claim or request.reusable) and (asked_again := await _judge(leg)):
            return asked_again
        proceed: Proceed = partial(run_handler, leg)
        for extension in reversed(extensions):
            proceed = partial(extension.around_leg, leg, proceed)
        result = await proceed()
        return result if leg.report else without_its_flow(start, result)
    except Exception as error:
        if leg.stage != "before the handler":
            raise
        return LegResult(None, Effect.NOT_REACHED, error=error)


async def _judge(leg: Leg) -> LegResult | None:
    """Return what to ask again. Otherwise the leg has its state and a valid answer to each question, or a `failure`."""
    request, continuation = leg.request, leg.start.continuation
    if request.token_is_code and not (continuation.was_issued_as_code or leg.start.checkpoint):
        raise InvalidState("not issued as a code")
    leg.call = await with_tool(request)
    if continuation.state is not None and not continuation.is_of_an_extension:
        leg.call = replace(leg.call, state=decode_state(continuation.state))
    policy = SCHEMA_ONLY if continuation.is_of_an_extension else request.policy
    asking = await receive(leg.call, policy, Asking.of(continuation), leg.start.answers)
    if not asking.reasons:
        if request.audit:
            await request.audit.answered(asking.requests, asking.kept)
        if asking.kept:
            leg.call = replace(leg.call, answers=asking.kept)
        return None
    if refused := asking.dead_end():
        leg.failure = refuse(leg.call, refused, continuation.effect, rejected=True)
        return None
    again = replace(continuation, kept=jsontext.dumps(asking.kept), tries=asking.tries)
    return LegResult(outcomes.question(asking.shown), again.effect, again, rejected=True)


async def ask_at_once(leg: Leg, asking: Asking, policy: Policy) -> Asking:
    """On an older session, within the leg. Each answer is authorized and judged as that of a new leg would be."""
    request = leg.request
    assert request.asker

    async def judge(asking: Asking, responses: Any) -> Asking:
        await authorize(request)
        return await receive(await with_tool(request), policy, asking, responses)

    return await request.asker.consult(asking, judge, leg.deadline, request.audit)
