"""`Guard.once`: a claim around any action."""

from collections.abc import Callable
from typing import Any

from pydantic_core import to_jsonable_python

from ..callbacks import off_loop
from ..ledger.ledger import Ledger, unknown
from ..ledger.moves import Attempt, Ending
from ..protocol import Call, Effect, InnerRefusal, NoEffect, Refused, outcomes
from ..telemetry import OTHER, Observation
from ..tokens import bind
from .config import Site
from .keys import clean_key, flow_id
from .turn import current


async def once(site: Site, ledger: Ledger, call: Call, key: str, action: Callable[[], Any]) -> Any:
    observation = Observation()
    try:
        if (cleaned := clean_key(key)) is None:
            raise Refused("key_required")
        policy, flow = site.config.policy_for(call), flow_id(site.audience, call, cleaned)
        attempt = Attempt(flow, bind(site.bound_to, call), policy.retain, policy.rerun_after_crash)
        ending = await ledger.run(attempt, lambda _: _act(action))
        observation.replayed = ending.replayed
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


async def _act(action: Callable[[], Any]) -> Ending:
    try:
        value = await off_loop(action)
    except Exception as error:
        return Ending(outcomes.crash(), Effect.NONE if isinstance(error, NoEffect) else Effect.UNSEEN, error=error)
    try:  # The first caller sees what a replay will see.
        return Ending({"result": to_jsonable_python(value, inf_nan_mode="null")}, Effect.UNSEEN)
    except ValueError:
        text = "The action ran, but its result cannot be kept. Return a value with a JSON form."
        return Ending(None, Effect.UNSEEN, error=TypeError(text))
