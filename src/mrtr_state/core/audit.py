"""What `Guard(audit=...)` hears."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from .callbacks import awaited
from .ledger.moves import LegResult
from .protocol import Call, Effect, Json, Refused, jsontext, outcomes
from .telemetry import log


@dataclass(frozen=True, repr=False)
class Event:
    kind: Literal["question", "answer", "step", "ending", "replay"]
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


Hook = Callable[[Event], Awaitable[None] | None]


class Audit:
    def __init__(self, hook: Hook, flow: bytes, call: Call) -> None:
        self._hook, self._blank, self.heard = hook, Event("replay", flow.hex(), call), False

    async def asked(self, requests: Json) -> None:
        for key, request in requests.items():
            await self._tell(kind="question", key=key, text=_text(request))

    async def answered(self, requests: Json, answers: Json) -> None:
        for key, answer in answers.items():  # A copy, so that the hook cannot change what the handler gets.
            await self._tell(
                kind="answer", key=key, text=_text(requests[key]), answer=jsontext.loads(jsontext.dumps(answer))
            )

    async def stepped(self, key: str, outcome: str) -> None:
        await self._tell(kind="step", key=key, outcome=outcome)

    async def ended(self, result: LegResult) -> None:
        if result.replayed:
            await self._tell()
        elif result.reply and outcomes.is_question(result.reply):
            await self.asked(result.reply["result"].get("inputRequests") or {})
        elif isinstance(result.error, Refused):
            await self._tell(kind="ending", outcome=result.error.reason)
        elif result.effect is not Effect.NOT_REACHED:
            await self._tell(kind="ending", outcome=outcomes.label(result.reply or outcomes.crash()))

    async def _tell(self, **fields: Any) -> None:
        self.heard = True
        try:
            await awaited(self._hook(replace(self._blank, **fields)))
        except Exception as error:
            log.error("The audit hook raised %s.", type(error).__name__)


def _text(request: Json) -> str | None:
    return (request.get("params") or {}).get("message")
