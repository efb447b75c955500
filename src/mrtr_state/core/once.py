"""`Guard.once`: a claim around any action."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from .callbacks import off_loop
from .config import Config
from .handler import running_leg
from .idempotency import clean_key, flow_id, record_info
from .ledger.claims import LegStart
from .ledger.ledger import Ledger, unknown
from .ledger.moves import Attempt, LegResult
from .protocol import Call, Effect, InnerRefusal, NoEffect, Refused, limits, outcomes, replace
from .telemetry import OTHER, Observation
from .tokens import Binding, bind, digest, too_deep


async def once(config: Config, ledger: Ledger, call: Call, key: str, action: Callable[[], Any]) -> Any:
    observation = Observation()
    try:
        if (cleaned := clean_key(key)) is None:
            raise Refused("key_required")
        policy, flow = config.policy_for(call), flow_id(config.audience, call, cleaned)
        attempt = Attempt(
            flow, _bind(config, call), policy.retain, policy.rerun_after_crash, about=record_info(call, policy)
        )
        result = await ledger.run(attempt, lambda start: _act(action, start))
        observation.replayed = result.replayed
        if isinstance(result.error, NoEffect):
            result.error.inner = True
        if result.error:
            raise result.error
        assert result.reply
        if "error" in result.reply:
            raise unknown(flow, "its action raised an exception")
        observation.outcome = "completed"
        return result.reply["result"]
    except Refused as refused:
        observation.outcome = refused.reason
        if running_leg():  # A framework may show its text as the call's reply.
            raise InnerRefusal(refused.reason) from refused
        raise
    finally:
        observation.end(call.method, OTHER, OTHER)


def _bind(config: Config, call: Call) -> Binding:
    try:
        return bind(config.bound_to, call)
    except TypeError:
        return bind(config.bound_to, replace(call, arguments=_as_json(call.arguments, limits.NESTING)))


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


async def _act(action: Callable[[], Any], start: LegStart) -> LegResult:
    try:
        value = await off_loop(action, start.claim.last_start if start.claim else None)
    except Exception as error:
        did_nothing = isinstance(error, NoEffect) and not error.inner
        return LegResult(outcomes.crash(), Effect.NONE if did_nothing else Effect.UNKNOWN, error=error)
    try:  # The first caller sees what a replay will see.
        return LegResult({"result": to_jsonable_python(value, inf_nan_mode="null")}, Effect.UNKNOWN)
    except ValueError:
        text = "The action ran, but its result cannot be kept. Return a value with a JSON form."
        return LegResult(None, Effect.UNKNOWN, error=TypeError(text))
