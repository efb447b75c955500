"""A guard's configuration. What looks right and is not fails here, with the fix in the message."""

import os
from collections.abc import Awaitable, Callable, Collection, Mapping

from .call import Call
from .continuations import Continuations
from .keys import KeyRing, Keys
from .ledger import Ledger
from .policy import Policy, check_function, check_seconds, relies_on_keys
from .records import Records
from .stores import MemoryStore, Store
from .stores.urls import open_store
from .telemetry import OTHER, log
from .tokens import text_digest

Principal = Callable[[Call], Awaitable[str | None] | str | None]
Authorize = Callable[[Call], Awaitable[bool] | bool]

_LABELS = 1000


class Settings:
    def __init__(
        self,
        *,
        keys: Keys | None,
        store: Store | str | None,
        backend: str,
        ttl: float,
        lease: float,
        wait: float,
        audience: str | None,
        principal: Principal | None,
        authorize: Authorize | None,
        policy: Policy | Callable[[Call], Policy],
        policies: Mapping[str, Policy],
    ) -> None:
        check_seconds("ttl", ttl)
        check_seconds("lease", lease)
        check_seconds("wait", wait, zero=True)
        check_function("principal", principal)
        check_function("authorize", authorize)
        backend = str(backend).strip().lower()
        if backend not in ("sealed", "opaque"):
            raise ValueError('backend must be "sealed" or "opaque".')
        ring = KeyRing(os.urandom(32) if keys is None else keys)
        store = _choose_store(store, has_keys=keys is not None)
        if store is None and backend == "opaque":
            raise ValueError('Opaque tokens live in the store. Choose a store other than "none", or backend="sealed".')

        records = None if store is None else Records(store, ring, ttl)
        self.tokens = Continuations(ring, records, opaque=backend == "opaque")
        self.ledger = Ledger(records, self.tokens, ttl=ttl, lease=lease, wait=wait) if records else None
        self.ttl = ttl
        self.principal = principal
        self.authorize = authorize
        self._policy = policy if callable(policy) else self._checked(policy)
        self._policies = {name: self._checked(each) for name, each in policies.items()}
        self._names = set(self._policies)
        self.shared = store is not None and not isinstance(store, MemoryStore)
        self._own_key = keys is None
        self._audience: tuple[str, bytes] | None = None
        if audience is not None:
            if not audience.strip():
                raise ValueError("audience is empty. Pass the name of this service.")
            self.name_audience(audience)

    def name_audience(self, name: str | None) -> None:
        """Take a server's name as the audience, unless there is one. `None` is a name that cannot be relied on."""
        if self._audience:
            return
        name = (name or "").strip()
        if self.shared and not name:
            raise ValueError(
                "A shared store needs an audience that is this service's own, and the same on every worker. "
                'Give the server a name, or pass Guard(audience="...").'
            )
        self._audience = (name, text_digest(name))

    @property
    def audience(self) -> tuple[str, bytes]:
        """The name and its digest."""
        self.name_audience(None)
        assert self._audience
        return self._audience

    def policy_for(self, call: Call) -> Policy:
        if call.method in ("tools/call", "prompts/get") and call.name in self._policies:
            return self._policies[call.name]
        return self._checked(self._policy(call)) if callable(self._policy) else self._policy

    @property
    def has_policies(self) -> bool:
        return bool(self._policies)

    def compare_names(self, names: Collection[str]) -> None:
        """Take note of the server's tools and prompts, and report each policy that matches none."""
        for name in names:
            self.learn_name(name)
        for name in self._policies:
            if name not in names:
                log.error("The policy for %r applies to nothing: no tool or prompt has that name. Correct it.", name)

    def learn_name(self, name: str) -> None:
        if len(self._names) < _LABELS:
            self._names.add(name)

    def label(self, call: Call) -> str:
        """The call's name if the server defined it. A client can make up any other."""
        return call.name if call.name in self._names else OTHER

    def serving_http(self) -> None:
        if self._own_key:
            self._own_key = False
            log.warning(
                "mrtr-state made its own key, so its tokens and idempotency keys hold for this process only. "
                "For several workers, or to survive a restart, set MRTR_STATE_KEYS and MRTR_STATE_STORE."
            )

    def _checked(self, policy: object) -> Policy:
        if not isinstance(policy, Policy):
            raise TypeError(f"Expected a Policy, found {type(policy).__name__}.")
        if self.ledger is None and relies_on_keys(policy):
            raise ValueError('Idempotency keys need a store. Choose a store other than "none".')
        return policy


def _choose_store(store: Store | str | None, *, has_keys: bool) -> Store | None:
    if store is None:
        if has_keys:
            raise ValueError(
                "With keys and no store, workers would share tokens but not records. Pass store=, or set "
                "MRTR_STATE_STORE for Guard.from_env: "
                '"redis://host", "sqlite:///path", "memory://" for one process, or "none" to do without single use.'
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
