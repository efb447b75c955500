"""What `Guard(audit=...)` hears."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from .callbacks import awaited
from .ledger.moves import LegResult
from .protocol import Call, Effect, Json, Refused, jsontext, outcomes
from .telemetry import log
from .tokens import Clock

Kind = Literal[
    "question", "answer", "step", "ending", "replay", "settle", "free", "resolve", "request", "decision", "approval"
]


@dataclass(frozen=True, repr=False)
class Event:
    kind: Kind
    record: str
    """The flow's id, the same on all its legs."""
    call: Call
    key: str | None = None
    """Of the question or step."""
    text: str | None = None
    """The message that the user was shown."""
    answer: Any = None
    outcome: str | None = None
    """A step's `ran`, `failed` or `no_effect`. An ending's reason, or `completed` or `error`."""
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    by: str | None = None
    """The operator's login, or the approver."""
    note: str | None = None


Hook = Callable[[Event], Awaitable[None] | None]


@dataclass(frozen=True)
class Trail:
    """Where a guard's events go."""

    hooks: tuple[Hook, ...]
    clock: Clock
    is_required: bool = False


class Audit:
    """The events of one flow."""

    def __init__(self, trail: Trail, flow: bytes, call: Call) -> None:
        self._trail, self._flow, self._call, self.heard = trail, flow, call, False

    async def asked(self, requests: Json) -> None:
        for key, request in requests.items():
            await self.tell(kind="question", key=key, text=_text(request))

    async def answered(self, requests: Json, answers: Json) -> None:
        for key, answer in answers.items():  # A copy, so that the hook cannot change what the handler gets.
            await self.require(
                kind="answer", key=key, text=_text(requests[key]), answer=jsontext.loads(jsontext.dumps(answer))
            )

    async def stepped(self, key: str, outcome: str) -> None:
        await self.tell(kind="step", key=key, outcome=outcome)

    async def ended(self, result: LegResult) -> None:
        if result.replayed:
            await self.tell(kind="replay")
        elif result.reply and outcomes.is_question(result.reply):
            await self.asked(result.reply["result"].get("inputRequests") or {})
        elif isinstance(result.error, Refused):
            await self.tell(kind="ending", outcome=result.error.reason)
        elif result.effect is not Effect.NOT_REACHED:
            await self.tell(kind="ending", outcome=outcomes.label(result.reply or outcomes.crash()))

    async def require(self, **fields: Any) -> None:
        """For what a handler is about to act on. Under `audit_required`, raises `Refused` unless it was taken."""
        if not await self.tell(**fields) and self._trail.is_required:
            raise Refused("store_unavailable")

    async def tell(self, **fields: Any) -> bool:
        """Whether every hook took it."""
        self.heard = is_taken = True
        now = datetime.fromtimestamp(self._trail.clock(), UTC)
        event = Event(record=self._flow.hex(), call=self._call, time=now, **fields)
        for hook in self._trail.hooks:
            try:
                await awaited(hook(event))
            except Exception as error:
                log.error("The audit hook raised %s.", type(error).__name__)
                is_taken = False
        return is_taken


def _text(request: Json) -> str | None:
    return (request.get("params") or {}).get("message")
