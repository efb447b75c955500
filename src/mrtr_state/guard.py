"""`Guard`: the settings, and the endpoints that are made from them."""

import dataclasses
import os
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

from .core.audit import Hook, Trail
from .core.config import Authorize, Config, Principal
from .core.ledger.ledger import Ledger
from .core.ledger.rate import Rate
from .core.ledger.records import Records
from .core.policy import Policy, check_function, check_seconds
from .core.protocol import ASKING_METHODS, Call, Handler, Json
from .core.store import Store
from .core.telemetry import log
from .core.tokens import Clock, Issuer, KeyRing, Keys, digest, text_digest
from .core.transport import FunctionTransport
from .endpoint import Endpoint
from .stores.memory import MemoryStore
from .stores.urls import choose_store
from .tasks.extension import Tasks

if TYPE_CHECKING:
    from .approvals.approvals import Approvals, Page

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
        approvals: The page on which people decide what a policy's `approve` asks for.
        tasks: Whether adapters guard the Tasks extension. With `False`, its requests pass untouched.
        audit: Hears of each question, answer, step and ending.
        audit_required: Whether a handler must not run on an answer that `audit` did not take.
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
        approvals: "Approvals | None" = None,
        tasks: bool = True,
        audit: Hook | None = None,
        audit_required: bool = False,
        new_flows_per_minute: int | None = None,
        clock: Clock = time.time,
    ) -> None:
        check_seconds("ttl", ttl)
        check_seconds("lease", lease)
        check_seconds("wait", wait, zero=True)
        check_function("principal", principal)
        check_function("authorize", authorize)
        check_function("audit", audit)
        if audit_required and audit is None:
            raise ValueError("audit_required=True needs a hook. Pass audit=.")
        if (kind := str(backend).strip().lower()) not in ("sealed", "opaque"):
            raise ValueError('backend must be "sealed" or "opaque".')
        if audience is not None and not audience.strip():
            raise ValueError("audience is empty. Pass the name of this service.")
        if not (new_flows_per_minute is None or (type(new_flows_per_minute) is int and new_flows_per_minute > 0)):
            raise ValueError("new_flows_per_minute must be a whole number above 0, or None for no limit.")
        rate = Rate(new_flows_per_minute, clock) if new_flows_per_minute else None
        ring = keys if isinstance(keys, KeyRing) else KeyRing(os.urandom(32) if keys is None else keys)
        issuer, chosen = Issuer(ring, opaque=kind == "opaque"), choose_store(store, has_keys=keys is not None)
        if chosen is None and issuer.opaque:
            raise ValueError('Opaque tokens live in the store. Choose a store other than "none", or backend="sealed".')
        shared, ledger = chosen is not None and not isinstance(chosen, MemoryStore), None
        if chosen is not None:
            records = Records(
                chosen, ring, ttl, private=not shared and chosen is not store, can_hang=type(chosen) is not MemoryStore
            )
            ledger = Ledger(records, issuer, clock, ttl, lease, wait, rate)
        trail = Trail((audit,), clock, bool(audit_required)) if audit else None
        self._config = Config(
            issuer,
            ledger,
            shared,
            clock,
            ttl,
            principal,
            authorize,
            policy,
            dict(policies),
            trail,
            tasks,
            approvals is not None,
        )
        self._config.check_own_policies()
        self._endpoints = Endpoints(self._config, audience, own_key=keys is None)
        if approvals is not None:
            from .approvals.approvals import page_of

            self._endpoints.use_page(page_of(approvals))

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
            return await self._endpoints.for_listings.serve(call, FunctionTransport(handler))
        if call.method not in ASKING_METHODS:
            return await handler(call)
        return await self._endpoints.for_functions.serve(call, FunctionTransport(handler))

    async def once(
        self, key: str, action: Callable[[], Any], *, principal: str | None = None, arguments: object = None
    ) -> Any:
        """Run `action`, sync or async, once for this key and principal. Return the JSON form of its result.

        Raises `Refused` where a flow would get an outcome. If the action raises, so does this method, and later
        calls get `outcome_unknown`. Only `NoEffect` frees the key.
        """
        from .core.once import once  # It needs pydantic, which is slow to import.

        if self._config.ledger is None:
            raise ValueError('Guard.once needs a store. Choose a store other than "none".')
        if not callable(action):
            raise TypeError("action must be a function. Pass `lambda: work(...)`, not `work(...)`.")
        call = Call("once", "", {} if arguments is None else arguments, principal=principal)  # type: ignore[arg-type]
        return await once(self._endpoints.for_functions.config, self._config.ledger, call, key, action)

    async def ping(self) -> None:
        """Return if the store can take a new flow now. Otherwise raise `Refused("store_unavailable")`."""
        if self._config.ledger:
            await self._config.ledger.records.ping()

    async def aclose(self) -> None:
        """Give running legs 25 seconds to finish, then close the store's connections. Adapters do this at shutdown."""
        if ledger := self._config.ledger:
            await ledger.background.drain(DRAIN_SECONDS)
            await ledger.records.store.aclose()


class Endpoints:
    """Makes a guard's endpoints, and gives each its audience."""

    def __init__(self, config: Config, audience: str | None, *, own_key: bool) -> None:
        self.config, self._own_key, self._is_named = config, own_key, audience is not None
        self._first = None if audience is None else self._with_audience(audience)
        self._first_server: str | None = None
        self._page: Page | None = None

    def use_page(self, page: "Page") -> None:
        page.attach(self.config)
        self._page = page

    @cached_property
    def for_functions(self) -> Endpoint:
        """For `Guard.handle` and `Guard.once`, which have no tasks."""
        return Endpoint(self._first_config(""), page=self._page)

    @cached_property
    def for_listings(self) -> Endpoint:
        """For `tools/list` through `Guard.handle`, which needs no audience."""
        return Endpoint(self.config)

    def for_the_wire(self, *, stable_principal: bool = True) -> Endpoint:
        """For a server behind the guard, which has no name that the guard knows."""
        config = self._first_config("")
        return Endpoint(config, Tasks(config, stable_principal=stable_principal), self._page)

    def for_server(self, name: str | None) -> Endpoint:
        """`None` is a name that cannot be relied on."""
        name = (name or "").strip()
        config = dataclasses.replace(self._first_config(name), names=set(self.config.policies))
        if self._first_server is None:
            self._first_server = name
        if not self._is_named and name != self._first_server:
            # Its keyed flows have their ids under the first server's name, and must not be forgotten.
            log.warning("One Guard protects two servers, so they share idempotency keys. Give each a Guard of its own.")
            config = dataclasses.replace(config, bound_to=digest(config.audience, name))
        return Endpoint(config, Tasks(config), self._page)

    def add_audit(self, hook: Hook) -> None:
        trail = self.config.audit or Trail((), self.config.clock)
        self.amend(audit=dataclasses.replace(trail, hooks=(*trail.hooks, hook)))

    def amend(self, **settings: Any) -> None:
        """For the command line, before it asks for an endpoint."""
        self.config = dataclasses.replace(self.config, **settings)
        self._first = self._first and dataclasses.replace(self._first, **settings)
        if self._page:
            self._page.config = self.config

    def serving_http(self) -> None:
        if self._own_key:
            self._own_key = False
            log.warning(
                "mrtr-state made its own key, so its tokens and idempotency keys hold for this process only. "
                "For several workers, or to survive a restart, set MRTR_STATE_KEYS and MRTR_STATE_STORE."
            )

    def _first_config(self, audience: str) -> Config:
        """The audience that is asked for first stays."""
        self._first = self._first or self._with_audience(audience)
        return self._first

    def _with_audience(self, audience: str) -> Config:
        audience = audience.strip()
        if self.config.shared and not audience:
            raise ValueError(
                "A shared store needs an audience that is this service's own, and the same on every worker. "
                'Give the server a name, or pass Guard(audience="...").'
            )
        names = set(self.config.policies)
        return dataclasses.replace(self.config, audience=audience, bound_to=text_digest(audience), names=names)


def endpoints_of(guard: Guard) -> Endpoints:
    """For this package's adapters and command line. As a method, it would be part of the released surface."""
    return guard._endpoints  # noqa: SLF001
