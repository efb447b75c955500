"""A guard's configuration. What looks right and is not fails here, with the fix in the message."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from .audit import Trail
from .ledger.ledger import Ledger
from .policy import Policy, forgotten, is_gated, relies_on_keys
from .protocol import Call
from .telemetry import OTHER, log
from .tokens import Clock, Issuer

_KNOWN_NAMES = 1000

Principal = Callable[[Call], Awaitable[str | None] | str | None]
Authorize = Callable[[Call], Awaitable[bool] | bool]


@dataclass(frozen=True, repr=False)
class Config:
    """A guard's settings. Each protected server has a copy with its own audience."""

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
    audit: Trail | None
    tasks: bool
    has_approvals: bool = False
    audience: str = ""
    """Goes into the ids of keyed flows."""
    key_scope: str = ""
    """Goes there too, where idempotency keys hold for one process though its store outlives it."""
    bound_to: bytes = b""
    """Goes into bindings."""
    names: set[str] = field(default_factory=set)
    """Those that the server is known to have defined. A client can make up any other."""

    def __post_init__(self) -> None:
        for policy in self.fixed_policies:
            self._checked(policy)

    def check_own_policies(self) -> None:
        """A tool's own policy replaces the default one, and inherits nothing from it."""
        for name, own in self.policies.items():
            for setting, off in ({} if callable(self.policy) else forgotten(own, self.policy)).items():
                text = "The policy for %r leaves out %s, which the default policy has. Set it there too, or say %s=%s."
                if setting == "approve":
                    raise ValueError(text % (name, setting, setting, off))
                log.warning(text, name, setting, setting, off)

    @property
    def fixed_policies(self) -> list[Policy]:
        return [*self.policies.values(), *([] if callable(self.policy) else [self.policy])]

    def policy_for(self, call: Call) -> Policy:
        if call.method in ("tools/call", "prompts/get") and call.name in self.policies:
            return self.policies[call.name]
        return self._checked(self.policy(call)) if callable(self.policy) else self.policy

    def learn(self, name: str) -> None:
        if len(self.names) < _KNOWN_NAMES:
            self.names.add(name)

    def label(self, call: Call) -> str:
        """The call's name, if it is safe to log."""
        return call.name if call.name in self.names else OTHER

    def _checked(self, policy: object) -> Policy:
        if not isinstance(policy, Policy):
            raise TypeError(f"Expected a Policy, found {type(policy).__name__}.")
        if self.ledger is None and relies_on_keys(policy):
            raise ValueError('Idempotency keys need a store. Choose a store other than "none".')
        if self.ledger is None and is_gated(policy):
            raise ValueError('confirm and repeat_window need a store. Choose a store other than "none".')
        if policy.approve and not self.has_approvals:
            raise ValueError("A policy has approve, and nobody could give one. Pass Guard(approvals=Approvals(...)).")
        return policy
