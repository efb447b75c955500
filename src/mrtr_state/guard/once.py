"""`Guard.once`: a claim around any action."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ..callbacks import off_loop
from ..ledger.ledger import Ledger, Start, unknown
from ..ledger.moves import Attempt, Ending
from ..protocol import Call, Effect, InnerRefusal, NoEffect, Refused, limits, outcomes, replace
from ..telemetry import OTHER, Observation
from ..tokens import Binding, bind, digest, too_deep
from .config import Site
from .keys import about, clean_key, flow_id
from .turn import current


async def once(site: Site, ledger: Ledger, call: Call, key: str, action: Callable[[], Any]) -> Any:
    observation = Observation()
    try:
        if (cleaned := clean_key(key)) is None:
            raise Refused("key_required")
        policy, flow = site.config.policy_for(call), flow_id(site.audience, call, cleaned)
        attempt = Attempt(flow, _bind(site, call), policy.retain, policy.rerun_after_crash, about=about(call))
        ending = await ledger.run(attempt, lambda start: _act(action, start))
        observation.replayed = ending.replayed
        if isinstance(ending.error, NoEffect):
            ending.error.inner = True
        if ending.error:
            raise ending.error
        assert ending.reply
        if "error" in ending.reply:
            raise unknown(flow, "its action raised an exception")
        observation.outcome = "completed"
        return ending.reply["result"]
    except Refused as refused:
        observation.outcome = refused.reason
        if (around := current.get()) and not around.over:  # A framework may show its text as the call's reply.
            raise InnerRefusal(refused.reason) from refused
        raise
    finally:
        observation.end(call.method, OTHER, OTHER)


def _bind(site: Site, call: Call) -> Binding:
    try:
        return bind(site.bound_to, call)
    except TypeError:
        return bind(site.bound_to, replace(call, arguments=_as_json(call.arguments, limits.NESTING)))


def _as_json(value: Any, room: int) -> Any:
    """As pydantic writes it. But a set has no order of its own, and two secrets must not look alike."""
    if room < 0:
        raise too_deep()
    if hasattr(value, "get_secret_value"):
        value = value.get_secret_value()
    if isinstance(value, BaseModel) or (is_dataclass(value) and not isinstance(value, type)):
        value = dict(value) if isinstance(value, BaseModel) else {f.name: getattr(value, f.name) for f in fields(value)}
    if isinstance(value, Mapping):
        value = {name: _as_json(item, room - 1) for name, item in value.items()}
    elif isinstance(value, (list, tuple, set, frozenset)):
        items = [_as_json(item, room - 1) for item in value]
        return items if isinstance(value, (list, tuple)) else sorted(items, key=digest)
    try:
        return to_jsonable_python(value, bytes_mode="base64")
    except ValueError:
        raise TypeError(f"A value of type {type(value).__name__} is not JSON, nor can pydantic write it so.") from None


async def _act(action: Callable[[], Any], start: Start) -> Ending:
    try:
        value = await off_loop(action, start.claim.last_start if start.claim else None)
    except Exception as error:
        return Ending(
            outcomes.crash(),
            Effect.NONE if isinstance(error, NoEffect) and not error.inner else Effect.UNSEEN,
            error=error,
        )
    try:  # The first caller sees what a replay will see.
        return Ending({"result": to_jsonable_python(value, inf_nan_mode="null")}, Effect.UNSEEN)
    except ValueError:
        text = "The action ran, but its result cannot be kept. Return a value with a JSON form."
        return Ending(None, Effect.UNSEEN, error=TypeError(text))
