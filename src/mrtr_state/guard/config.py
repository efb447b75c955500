"""A guard's configuration. What looks right and is not fails here, with the fix in the message."""

import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from ..ledger.ledger import Ledger
from ..policy import Policy, is_gated, relies_on_keys
from ..protocol import Call
from ..stores import MemoryStore, Store
from ..stores.urls import open_store
from ..tokens import Clock, Issuer
from .audit import Hook

Principal = Callable[[Call], Awaitable[str | None] | str | None]
Authorize = Callable[[Call], Awaitable[bool] | bool]


@dataclass(frozen=True, repr=False)
class Config:
    issuer: Issuer
    ledger: Ledger | None
    shared: bool
    """Whether other workers may use the store."""
    clock: Clock
    ttl: float
    principal: Principal | None
    authorize: Authorize | None
    policy: Policy | Callable[[Call], Policy]
    policies: Mapping[str, Policy]
    audit: Hook | None
    tasks: bool

    def __post_init__(self) -> None:
        for policy in self.fixed_policies:
            self._checked(policy)

    @property
    def fixed_policies(self) -> list[Policy]:
        return [*self.policies.values(), *([] if callable(self.policy) else [self.policy])]

    def policy_for(self, call: Call) -> Policy:
        if call.method in ("tools/call", "prompts/get") and call.name in self.policies:
            return self.policies[call.name]
        return self._checked(self.policy(call)) if callable(self.policy) else self.policy

    def _checked(self, policy: object) -> Policy:
        if not isinstance(policy, Policy):
            raise TypeError(f"Expected a Policy, found {type(policy).__name__}.")
        if self.ledger is None and relies_on_keys(policy):
            raise ValueError('Idempotency keys need a store. Choose a store other than "none".')
        if self.ledger is None and is_gated(policy):
            raise ValueError('confirm and repeat_window need a store. Choose a store other than "none".')
        return policy


@dataclass(frozen=True, repr=False)
class Site:
    """The guard as one server has it."""

    config: Config
    audience: str
    """Goes into the ids of keyed flows."""
    bound_to: bytes
    """Goes into bindings."""
    names: set[str] = field(default_factory=set)
    """Those that the server is known to have defined. A client can make up any other."""

    def learn(self, name: str) -> None:
        if len(self.names) < 1000:
            self.names.add(name)


def choose_store(store: Store | str | None, *, has_keys: bool) -> Store | None:
    if store is None:
        if has_keys:
            raise ValueError(
                "With keys and no store, workers would share tokens but not records. Pass store=, or set "
                "MRTR_STATE_STORE for Guard.from_env: "
                '"redis://host", "postgresql://host/database", '
                '"sqlite:///path", "memory://" for one process, or "none" to do without single use.'
            )
        if any(os.environ.get(name, "").strip() for name in ("MRTR_STATE_KEYS", "MRTR_STATE_STORE")):
            raise ValueError(
                "MRTR_STATE_KEYS or MRTR_STATE_STORE is set, and this guard would ignore it. Use Guard.from_env(...), "
                'or pass store="memory://" for one process.'
            )
        return MemoryStore()
    if not isinstance(store, (str, Store)):
        raise TypeError("store must be a URL, or an object with read, swap and aclose.")
    chosen = open_store(store) if isinstance(store, str) else store
    if not has_keys and chosen is not None and not isinstance(chosen, MemoryStore):
        raise ValueError(
            "A shared store needs keys that all workers share. Pass keys=, or set MRTR_STATE_KEYS for "
            "Guard.from_env; make a key with `mrtr-state keygen`."
        )
    return chosen
