"""`Guard`, the public face of the core."""

import os
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

from ..ledger.ledger import Ledger
from ..ledger.rate import Rate
from ..ledger.records import Records
from ..policy import Policy, check_function, check_seconds
from ..protocol import ASKING_METHODS, Call, Handler, Json
from ..stores import MemoryStore, Store
from ..tokens import Clock, Issuer, KeyRing, Keys
from .audit import Hook
from .config import Authorize, Config, Principal, Site, choose_store
from .entrance import Doors, Entrance
from .host import Host
from .once import once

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
        tasks: Whether adapters guard the Tasks extension. With `False`, its requests pass untouched.
        audit: Hears of each question, answer, step and ending.
        new_flows_per_minute: How many flows each principal may open on each worker.
        clock: Seconds since the epoch, by which tokens expire.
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
        tasks: bool = True,
        audit: Hook | None = None,
        new_flows_per_minute: int | None = None,
        clock: Clock = time.time,
    ) -> None:
        check_seconds("ttl", ttl)
        check_seconds("lease", lease)
        check_seconds("wait", wait, zero=True)
        check_function("principal", principal)
        check_function("authorize", authorize)
        check_function("audit", audit)
        if (kind := str(backend).strip().lower()) not in ("sealed", "opaque"):
            raise ValueError('backend must be "sealed" or "opaque".')
        if audience is not None and not audience.strip():
            raise ValueError("audience is empty. Pass the name of this service.")
        if not (new_flows_per_minute is None or (type(new_flows_per_minute) is int and new_flows_per_minute > 0)):
            raise ValueError("new_flows_per_minute must be a whole number above 0, or None for no limit.")
        rate = Rate(new_flows_per_minute, clock) if new_flows_per_minute else None
        ring = KeyRing(os.urandom(32) if keys is None else keys)
        issuer, chosen = Issuer(ring, opaque=kind == "opaque"), choose_store(store, has_keys=keys is not None)
        if chosen is None and issuer.opaque:
            raise ValueError('Opaque tokens live in the store. Choose a store other than "none", or backend="sealed".')
        shared, ledger = chosen is not None and not isinstance(chosen, MemoryStore), None
        if chosen is not None:
            records = Records(chosen, ring, ttl, private=not shared and chosen is not store)
            ledger = Ledger(records, issuer, clock, ttl, lease, wait, rate)
        self._config = Config(
            issuer, ledger, shared, clock, ttl, principal, authorize, policy, dict(policies), audit, tasks
        )
        self._doors = Doors(self._config, audience, own_key=keys is None)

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
        if call.method == "tools/list":
            return Entrance(Site(self._config, "", b"")).amended(call, await handler(call))
        if call.method not in ASKING_METHODS:
            return await handler(call)
        return await self._doors.own().serve(call, handler, Host())

    async def once(
        self, key: str, action: Callable[[], Any], *, principal: str | None = None, arguments: object = None
    ) -> Any:
        """Run `action`, sync or async, once for this key and principal. Return the JSON form of its result.

        Raises `Refused` where a flow would get an outcome. If the action raises, so does this method, and later
        calls get `outcome_unknown`. Only `NoEffect` frees the key.
        """
        if self._config.ledger is None:
            raise ValueError('Guard.once needs a store. Choose a store other than "none".')
        if not callable(action):
            raise TypeError("action must be a function. Pass `lambda: work(...)`, not `work(...)`.")
        call = Call("once", "", {} if arguments is None else arguments, principal=principal)  # type: ignore[arg-type]
        return await once(self._doors.own().site, self._config.ledger, call, key, action)

    async def ping(self) -> None:
        """Return if the store can take a new flow now. Otherwise raise `Refused("store_unavailable")`."""
        if self._config.ledger:
            await self._config.ledger.records.ping()

    async def aclose(self) -> None:
        """Give running legs 25 seconds to finish, then close the store's connections. Adapters do this at shutdown."""
        if ledger := self._config.ledger:
            await ledger.background.drain(DRAIN_SECONDS)
            await ledger.records.store.aclose()


def doors_of(guard: Guard) -> Doors:
    """For this package's adapters and command line. As a method, it would be part of the released surface."""
    return guard._doors  # noqa: SLF001
