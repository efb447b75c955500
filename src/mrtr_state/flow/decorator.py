"""`@interactive`: hides the `Flow` parameter from the framework, and supplies it."""

import copy
import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, cast, overload

from ..core.handler import running_leg
from ..core.protocol import Effect, Refused
from ..core.request import FlowReport, Leg
from .flow import Flow
from .runner import FlowRunner

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])


@overload
def interactive(fn: F, *, resume: bool = False) -> F: ...
@overload
def interactive(*, resume: bool = False) -> Callable[[F], F]: ...
def interactive(fn: Any = None, *, resume: bool = False) -> Any:
    """Make a handler of several legs out of an `async def` that has a parameter annotated `Flow`.

    `resume=True` says that every effect of the handler is in a step. A retry then finishes what a crash interrupted.
    """
    return functools.partial(_interactive, resume=resume) if fn is None else _interactive(fn, resume=resume)


def is_interactive(fn: object) -> bool:
    return hasattr(fn, "_mrtr_state_resumes")


def resumes(fn: object) -> bool:
    return getattr(fn, "_mrtr_state_resumes", False) is True


def _interactive(fn: F, *, resume: bool) -> F:
    if isinstance(fn, bool):
        raise TypeError("Write @interactive(resume=True), with the keyword.")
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
        leg = _take_leg(fn.__name__)

        def call(flow: Flow) -> Awaitable[Any]:
            fresh = kwargs
            if leg.request.asker:  # Each round must start from the caller's arguments, as a leg would.
                fresh = {k: copy.deepcopy(v) if k in leg.call.arguments else v for k, v in kwargs.items()}
            if by_position and len(args) >= position:
                return fn(*args[:position], flow, *args[position:], **fresh)
            return fn(*args, **fresh, **{name: flow})

        runner = FlowRunner(leg, fn.__name__, call, resume=resume is True)
        return await (runner.run() if leg.claim else runner.run_unclaimed())

    visible = [parameter for parameter in parameters if parameter.name != name]
    annotations = {each.name: each.annotation for each in visible} | {"return": signature.return_annotation}
    handler.__annotations__ = {key: value for key, value in annotations.items() if value is not signature.empty}
    vars(handler)["__signature__"] = signature.replace(parameters=visible)
    vars(handler)["_mrtr_state_resumes"] = resume
    del vars(handler)["__wrapped__"]  # Frameworks would follow it, and find the hidden parameter.
    return cast(F, handler)


def _take_leg(name: str) -> Leg:
    leg = running_leg()
    if leg is None:
        raise RuntimeError(
            f"{name} is @interactive, so it runs only in a request to a protected server. "
            "Call mrtr_state.protect(server), or mrtr_state.testing.run in a test."
        )
    if leg.report:
        raise RuntimeError(f"A request has one flow. Pass it to {name} as an argument.")
    # This stands until the flow ends, and its journal says otherwise. A time limit may end the leg before that.
    cut_off = Refused("outcome_unknown", "It was cut off.") if leg.claim else None
    leg.report = FlowReport(Effect.STARTED, halt=cut_off)
    return leg
