"""`Guard`, the public face of the core."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

from .call import ASKING_METHODS, Call
from .errors import Refused
from .host import Handler, Host
from .idempotency import clean_key, flow_id, run_once
from .jsontext import Json
from .keys import Keys
from .ledger import Attempt
from .leg import Leg
from .policy import Policy
from .settings import Authorize, Principal, Settings
from .stores import Store
from .telemetry import OTHER, Observation
from .tokens import bind

DRAIN_SECONDS = 25  # within the 30 that Kubernetes allows by default


class Guard:
    """Seals questions, validates answers, and lets each token and each idempotency key take effect once.

    Args:
        keys: Each 64 hex digits or 32 bytes. The first seals, all open. Without them, a key for this process.
        store: A `Store`, `"memory://"`, `"sqlite:///path"`, `"redis://..."`, or `"none"`: no single use and no keys.
        backend: Whether a continuation travels in its token (`"sealed"`) or stays in the store (`"opaque"`).
        ttl: Seconds that a question stays answerable, and that a claimed leg may run.
        lease: Seconds of silence after which a running leg counts as dead.
        wait: Seconds that a duplicate waits for a running leg.
        audience: The name of this service. Without it, the name of the server that is protected first.
        principal: Says who is calling. Without it, the identity that the framework verified.
        authorize: Runs on every leg and every replay.
        policy: The default policy, or a function that picks one.
        policies: Policies by the name of a tool or prompt.
    """

    def __init__(
        self,
        *,
        keys: Keys | None = None,
        store: Store | str | None = None,
        backend: Literal["sealed", "opaque"] = "sealed",
        ttl: float = 600,
        lease: float = 30,
        wait: float = 20,
        audience: str | None = None,
        principal: Principal | None = None,
        authorize: Authorize | None = None,
        policy: Policy | Callable[[Call], Policy] = Policy(),  # noqa: B008 - It is frozen.
        policies: Mapping[str, Policy] = {},
    ) -> None:
        self._settings = Settings(
            keys=keys,
            store=store,
            backend=backend,
            ttl=ttl,
            lease=lease,
            wait=wait,
            audience=audience,
            principal=principal,
            authorize=authorize,
            policy=policy,
            policies=policies,
        )

    @classmethod
    def from_env(cls, **overrides: Any) -> Self:
        """Read `MRTR_STATE_KEYS` (comma-separated) and `MRTR_STATE_STORE`. A blank variable counts as unset."""
        for name in ("keys", "store"):
            overrides.setdefault(name, os.environ.get(f"MRTR_STATE_{name.upper()}", "").strip() or None)
        return cls(**overrides)

    async def handle(self, call: Call, handler: Handler) -> Json:
        """Take one request through the guard, for any framework.

        Both `handler` and this method return a JSON-RPC response without its id: `{"result": ...}` or
        `{"error": ...}`. The handler's `Call` has its `state` back, and only valid `answers`. If the handler raises,
        so does this method, and a resend gets an internal error.
        """
        if call.method not in ASKING_METHODS:
            return await handler(call)
        return await Leg(self._settings, call, handler, Host()).serve()

    async def once(
        self, key: str, action: Callable[[], Any], *, principal: str | None = None, arguments: object = None
    ) -> Any:
        """Run `action`, sync or async, once for this key and principal. Return the JSON form of its result.

        Raises `Refused` where a flow would get an outcome. If the action raises, so does this method, and later
        calls get `outcome_unknown`. Only `NoEffect` frees the key.
        """
        settings = self._settings
        if settings.ledger is None:
            raise ValueError('Guard.once needs a store. Choose a store other than "none".')
        if not callable(action):
            raise TypeError("action must be a function. Pass `lambda: work(...)`, not `work(...)`.")
        call = Call("once", "", {} if arguments is None else arguments, principal=principal)  # type: ignore[arg-type]
        observation = Observation()
        try:
            cleaned = clean_key(key)
            if cleaned is None:
                raise Refused("key_required")
            policy, (audience, audience_digest) = settings.policy_for(call), settings.audience
            flow, binding = flow_id(audience, call, cleaned), bind(audience_digest, call)
            attempt = Attempt(flow, binding, policy.retain, policy.rerun_after_crash)
            result = await settings.ledger.tasks.outlive(run_once(settings.ledger, attempt, action, observation))
            observation.outcome = "completed"
            return result
        except Refused as refused:
            observation.outcome = refused.reason
            raise
        finally:
            observation.end(call.method, OTHER, OTHER)

    async def aclose(self) -> None:
        """Give running legs 25 seconds to finish, then close the store's connections. Adapters do this at shutdown."""
        if ledger := self._settings.ledger:
            await ledger.tasks.drain(DRAIN_SECONDS)
            await ledger.records.store.aclose()
