"""`@interactive`: hides the `Flow` parameter, runs the handler, and turns its end into a reply."""

import copy
import functools
import inspect
import itertools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, cast

from ..guard.turn import Handover, Report, as_failure, current
from ..protocol import Call, Declined, Effect, Json, NoEffect, Refused, limits, outcomes
from ..telemetry import log
from .flow import Flow
from .journal import FlowError, Journal
from .order import Pending
from .playback import Playback

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])

_WHY = {
    "decline": "the user declined",
    "cancel": "the user dismissed it",
    "cannot_ask": "this client cannot be asked",
    "no_options": "there is nothing to choose from",
    "gave_up": "it was asked too often, or the call has used up its questions",
}


def interactive(fn: F) -> F:
    """Make a handler of several legs out of an `async def` that has a parameter annotated `Flow`."""
    if not inspect.iscoroutinefunction(fn):
        raise TypeError("@interactive needs an `async def`, and goes below the server's own decorator.")
    signature = inspect.signature(fn, eval_str=True)
    parameters = list(signature.parameters.values())
    flows = [parameter for parameter in parameters if parameter.annotation is Flow]
    if len(flows) != 1:
        raise TypeError(f"@interactive needs exactly one parameter of {fn.__name__} to be annotated `Flow`.")
    name, position = flows[0].name, parameters.index(flows[0])
    by_position = flows[0].kind is not inspect.Parameter.KEYWORD_ONLY

    @functools.wraps(fn)
    async def handler(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(value, Flow) for value in (*args, *kwargs.values())):
            return await fn(*args, **kwargs)  # Another handler shares its flow.
        handover = _take_turn(fn.__name__)
        turn = handover.turn

        def call(flow: Flow) -> Awaitable[Any]:
            fresh = kwargs
            if turn.consult:  # Each round must start from the caller's arguments, as a leg would.
                fresh = {k: copy.deepcopy(v) if k in turn.call.arguments else v for k, v in kwargs.items()}
            if by_position and len(args) >= position:
                return fn(*args[:position], flow, *args[position:], **fresh)
            return fn(*args, **fresh, **{name: flow})

        return await _play(handover, fn.__name__, call)

    visible = [parameter for parameter in parameters if parameter.name != name]
    annotations = {each.name: each.annotation for each in visible} | {"return": signature.return_annotation}
    handler.__annotations__ = {key: value for key, value in annotations.items() if value is not signature.empty}
    vars(handler)["__signature__"] = signature.replace(parameters=visible)
    del vars(handler)["__wrapped__"]  # Frameworks would follow it, and find the hidden parameter.
    return cast(F, handler)


def _take_turn(name: str) -> Handover:
    handover = current.get()
    if handover is None or handover.over:
        raise RuntimeError(
            f"{name} is @interactive, so it runs only in a request to a protected server. "
            "Call mrtr_state.protect(server), or mrtr_state.testing.run in a test."
        )
    if handover.report:
        raise RuntimeError(f"A request has one flow. Pass it to {name} as an argument.")
    handover.report = Report(Effect.BEGUN)  # until the flow ends, and its journal says otherwise
    return handover


async def _play(handover: Handover, name: str, call: Callable[[Flow], Awaitable[Any]]) -> Any:
    turn, journal, playback, rounds = handover.turn, Journal(crashed=True), None, itertools.count()
    reply = asking = cause = None
    rejected = False
    try:
        journal = Journal.load(turn.call.state)
        journal.crashed |= turn.effect > journal.effect() and turn.effect is Effect.BEGUN
        journal.receive(turn.call.answers, turn.tries)
        while not asking:
            playback = Playback(turn, journal, last_round=next(rounds) == limits.ROUNDS)
            try:
                result = await _run(playback, call)
            finally:
                rejected |= playback.rejected
            if not isinstance(result, Pending):
                return result
            if turn.consult:
                answered = await turn.consult(result.asking)
                journal.receive(answered.kept, answered.tries)
            else:
                asking = result.asking
        reply = outcomes.question(asking.shown, journal.dump())
    except (Declined, NoEffect, Refused, FlowError) as error:
        if isinstance(error, FlowError):  # Its text has the flow's keys, which may be made of arguments.
            log.error("The handler %s broke a rule of Flow. Its reply says which.", name)
        reply, cause = _failure(turn.call, error, journal, playback.offered if playback else {}), error
    finally:
        handover.report = Report(journal.effect(), reply, asking, rejected)
    return turn.host.leave(reply, cause)


async def _run(playback: Playback, call: Callable[[Flow], Awaitable[Any]]) -> Any:
    """The handler's result, or `Pending`: once a question is out, whatever else the handler did is discarded."""
    try:
        result = await call(Flow(playback))
    except (Exception, Pending, BaseExceptionGroup):
        if not playback.order.pending:
            raise
    finally:
        await playback.order.close()
    if playback.order.pending:
        return playback.order.pending
    playback.check_return()
    return result


def _failure(call: Call, error: Exception, journal: Journal, offered: dict[str, list[str]]) -> Json:
    history, effect = journal.history(), journal.effect()
    if isinstance(error, NoEffect):
        return outcomes.failure(call, str(error) or "The call failed.", effect)
    if isinstance(error, Refused):
        refused = as_failure(error)
        effect = Effect.UNSEEN if refused.reason == "outcome_unknown" else effect
        return outcomes.failure(call, f"{refused} {history}", effect, refused.reason)
    if isinstance(error, Declined):
        detail = f"Question {error.key!r}: {_WHY[error.reason]}. {history}"
        if error.reason == "cannot_ask" and error.key in offered:
            detail += f" Ask the user yourself, and call again with their choice of: {', '.join(offered[error.key])}."
        return outcomes.refusal(call, Refused("declined", detail), effect)
    return outcomes.failure(call, f"{error} {history}", effect)
