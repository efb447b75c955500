"""One request on its way through the core, the leg that it may start, and the seam at which extensions see both."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from .audit import Audit
from .config import Config
from .ledger.claims import Claim, LegStart
from .ledger.ledger import Ledger
from .ledger.moves import Attempt, LegResult
from .legacy import LegacyAsker
from .policy import Policy
from .protocol import Call, Effect, Json, NoEffect, Refused, Value, is_modern, missing_capabilities
from .questions import Asking
from .tokens import Binding, Continuation
from .transport import Transport


@dataclass(eq=False, repr=False, slots=True)
class Request:
    config: Config
    transport: Transport
    call: Call
    """With its principal. Its token and answers are below, where no callback sees them."""
    policy: Policy
    token: object = None
    answers: Any = None
    """As the client sent them."""
    answers_digest: bytes = b""
    """What tells a resend from another answer."""
    asker: LegacyAsker | None = None
    """On an older session that can be asked."""
    token_is_code: bool = False
    """Whether a model has copied its token into an argument. Only one that was issued for that is good there."""
    needs_tool: bool = True
    """Whether it fails if the tool's definition cannot be looked up."""
    retried_by: Literal["its client", "a queue", "nobody"] = "its client"
    """The last two are for the run of a task."""

    # Admission finds these.
    binding: Binding | None = None
    """`None` if the arguments are past a limit, which counts only once the handler asks."""
    attempt: Attempt | None = None
    """What to claim. A first leg without a key has nothing to claim, nor has a reusable token."""
    reusable: Continuation | None = None
    """Of a token that is not single-use."""
    audit: Audit | None = None

    @property
    def single_use_ledger(self) -> Ledger | None:
        """`None` if the flow is not single-use."""
        return self.config.ledger if self.attempt or self.policy.single_use else None

    def can_ask(self, questions: Json) -> bool:
        """Whether these can reach the client, and it has declared what they need."""
        reachable = is_modern(self.call) or self.asker is not None
        return reachable and not missing_capabilities(questions, self.call.capabilities)


class FlowReport(Value, frozen=True):
    """What an `@interactive` handler knows of its own end, and a framework would not pass on."""

    effect: Effect
    reply: Json | None = None
    """Replaces whatever the framework makes of the handler's end."""
    asking: Asking | None = None
    """The question in `reply`."""
    rejected: bool = False
    """Whether an earlier answer no longer holds."""
    is_certain: bool = False
    """Whether `effect` holds, whatever the framework makes of the handler's exception."""
    resumable: bool = False
    """Whether it has failed, and its record stays for a retry or the operator to go on from."""
    is_stuck: bool = False
    """Whether it has failed in a way that needs a person."""
    invites_retry: bool = False
    """Whether its failure becomes `retry_later`."""
    remark: str = ""
    """Follows the text of its failure."""
    undos: int = 0
    """How many would be left, if it failed now."""
    has_doubt: bool = False
    has_steps: bool = False
    halt: Refused | None = None
    """Why it was stopped, to be left as a crash would leave it."""


@dataclass(eq=False, repr=False, slots=True)
class Leg:
    request: Request
    start: LegStart
    call: Call
    """For the handler: with its state, and with valid answers alone."""
    failure: LegResult | None = None
    """How it ends in place of its handler, if its answers have ended the flow."""
    stage: Literal["before the handler", "in the handler", "after the handler"] = "before the handler"
    may_repeat: bytes | None = None
    """The seed of an earlier flow with the same call, if a person has said that this one may repeat it."""
    report: FlowReport | None = None
    raised: NoEffect | None = None
    """By the handler, where its framework has made a reply of that."""

    @property
    def claim(self) -> Claim | None:
        return self.start.claim

    @property
    def seed(self) -> bytes:
        return self.start.continuation.seed

    @property
    def deadline(self) -> float | None:
        """The loop's time after which it should begin nothing."""
        return self.claim.last_start if self.claim else None


Proceed = Callable[[], Awaitable[LegResult]]


class Extension:
    """A capability on the one state machine. The core calls extensions in a fixed order, and knows none by name.

    An extension may change the request or the leg before it proceeds, and may end either without proceeding.
    """

    def around_request(self, request: Request, proceed: Proceed) -> Awaitable[LegResult]:
        """Outside the claim. The caller is identified, but nothing is verified or authorized before `proceed`."""
        return proceed()

    def around_leg(self, leg: Leg, proceed: Proceed) -> Awaitable[LegResult]:
        """Inside the claim, if there is one. An exception before `proceed` gives the claim back.

        If `leg.failure` is set, `proceed` returns that, and runs no handler.
        """
        return proceed()

    def list_tools(self, call: Call, policy: Policy) -> Mapping[str, Any] | None:
        """The call's tool, as `tools/list` is to show it."""
        return call.tool
