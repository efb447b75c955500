"""`@interactive`: hides the `Flow` parameter, runs the handler, and turns its end into a reply."""

import copy
import functools
import inspect
import itertools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, cast

from .. import limits, outcomes
from ..errors import Declined, NoEffect, Refused
from ..host import Turn, current_turn
from ..jsontext import Json
from ..telemetry import log
from .flow import Flow
from .journal import FlowError, Journal
from .order import Pending
from .replay import Replay

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])

_WHY = {
    "decline": "the user declined",
    "cancel": "the user dismissed it",
    "cannot_ask": "this client cannot be asked",
    "no_options": "there is nothing to choose from",
    "gave_up": "it was asked too often, or the call has used up its questions",
}
_MAY_HAVE_ACTED = ("outcome_unknown", "in_progress", "already_done")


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
        turn = _take_turn(fn.__name__)

        def call(flow: Flow) -> Awaitable[Any]:
            fresh = kwargs
            if turn.consult:  # Each round must start from the caller's arguments, as a leg would.
                fresh = {k: copy.deepcopy(v) if k in turn.call.arguments else v for k, v in kwargs.items()}
            if by_position and len(args) >= position:
                return fn(*args[:position], flow, *args[position:], **fresh)
            return fn(*args, **fresh, **{name: flow})

        return await _play(turn, fn.__name__, call)

    visible = [parameter for parameter in parameters if parameter.name != name]
    annotations = {each.name: each.annotation for each in visible} | {"return": signature.return_annotation}
    handler.__annotations__ = {key: value for key, value in annotations.items() if value is not signature.empty}
    vars(handler)["__signature__"] = signature.replace(parameters=visible)
    del vars(handler)["__wrapped__"]  # Frameworks would follow it, and find the hidden parameter.
    return cast(F, handler)


def _take_turn(name: str) -> Turn:
    turn = current_turn.get()
    if turn is None or turn.over:
        raise RuntimeError(
            f"{name} is @interactive, so it runs only in a request to a protected server. "
            "Call mrtr_state.protect(server), or mrtr_state.testing.run in a test."
        )
    if turn.interactive:
        raise RuntimeError(f"A request has one flow. Pass it to {name} as an argument.")
    turn.interactive = True
    return turn


async def _play(turn: Turn, name: str, call: Callable[[Flow], Awaitable[Any]]) -> Any:
    turn.acted = True  # until the journal says otherwise
    journal, replay, rounds = Journal(), None, itertools.count()
    try:
        journal = Journal.load(turn.call.state)
        journal.crashed |= turn.taken_over
        turn.acted = journal.may_have_acted()
        journal.receive(turn.call.answers, turn.tries)
        while True:
            replay = Replay(turn, journal, last_round=next(rounds) == limits.ROUNDS)
            result = await _run(replay, call)
            if not isinstance(result, Pending):
                return result
            if not turn.consult:
                break
            answer = await turn.consult(turn, result.key, result.request, result.shown)
            journal.receive({result.key: answer}, turn.tries)
    except (Declined, NoEffect, Refused, FlowError) as error:
        if isinstance(error, FlowError):  # Its text has the flow's keys, which may be made of arguments.
            log.error("The handler %s broke a rule of Flow. Its reply says which.", name)
        turn.reply = _failure(turn, error, journal, replay.offered if replay else {})
        return turn.host.leave(turn.reply, error)
    turn.reply = outcomes.question({result.key: result.shown}, journal.dump())
    turn.asked = {result.key: result.request}
    return turn.host.leave(turn.reply, None)


async def _run(replay: Replay, call: Callable[[Flow], Awaitable[Any]]) -> Any:
    """The handler's result, or `Pending`: once a question is out, whatever else the handler did is discarded."""
    try:
        result = await call(Flow(replay))
    except (Exception, Pending, BaseExceptionGroup):
        if not replay.order.pending:
            raise
    finally:
        await replay.order.close()
    if replay.order.pending:
        return replay.order.pending
    replay.check_return()
    return result


def _failure(turn: Turn, error: Exception, journal: Journal, offered: dict[str, list[str]]) -> Json:
    call, history = turn.call, journal.history()
    if isinstance(error, NoEffect):
        return outcomes.no_effect(call, error, harmless=turn.harmless)
    if isinstance(error, Refused):
        harmless = turn.harmless and error.reason not in _MAY_HAVE_ACTED
        return outcomes.failure(call, f"{error} {history}", reason=error.reason, harmless=harmless)
    if isinstance(error, Declined):
        detail = f"Question {error.key!r}: {_WHY[error.reason]}. {history}"
        if error.reason == "cannot_ask" and error.key in offered:
            detail += f" Ask the user yourself, and call again with their choice of: {', '.join(offered[error.key])}."
        return outcomes.refusal(call, Refused("declined", detail), harmless=turn.harmless)
    return outcomes.failure(call, f"{error} {history}", harmless=turn.harmless)
