"""Whether a leg needs an approval, and which."""

import json

from ..core.admission import with_tool
from ..core.callbacks import awaited
from ..core.idempotency import as_bound, record_info, without_arguments
from ..core.policy import names_the_key
from ..core.protocol import Call, Effect, Refused, Value, jsontext, limits
from ..core.request import Leg, Request
from ..core.tokens import bind, milliseconds, pack
from .approvals import Page
from .entries import Approval, id_of


class Need(Value, frozen=True):
    slot: bytes
    call: Call
    """Without the arguments that are no part of its binding."""
    text: str
    may_have_begun: bool
    """Whether an earlier leg of the flow may have acted."""

    def new_approval(self, page: Page, server: str, now: int) -> Approval:
        call, shown_principal = self.call, record_info(self.call).principal
        arguments = jsontext.dumps(call.arguments)
        if max(len(arguments), len(self.text)) > limits.MIB:
            raise Refused("too_large", "The arguments of a call that needs an approval may take 1 MiB.")
        is_credential = (shown_principal or "").startswith("sha256:")
        tool = {name: value for name, value in (call.tool or {}).items() if name in ("name", "title", "annotations")}
        return Approval(
            page.url,
            server,
            _as_text(call.name),
            shown_principal if is_credential else call.principal and _as_text(call.principal),
            arguments,
            jsontext.dumps(tool or None),
            _as_text(call.variant),
            self.text,
            created=now,
            until=now + milliseconds(page.expires),
            may_have_begun=self.may_have_begun,
        )


def applies_to(request: Request) -> bool:
    return bool(request.policy.approve) and request.call.method == "tools/call"


def mark_of(leg: Leg) -> bytes:
    """The id of the approval that its flow has spent, if any."""
    return leg.start.continuation.approved_by or (leg.start.dead.approved_by if leg.start.dead else b"")


async def need_of(page: Page, leg: Leg) -> Need | None:
    request, approve = leg.request, leg.request.policy.approve
    if not request.attempt:  # A request would not pass the framework's authorization.
        await request.transport.authorize(request.call)
    call = await with_tool(request)
    wanted = await awaited(approve(call)) if callable(approve) else approve
    if not wanted:
        return None
    text = wanted if isinstance(wanted, str) else f"Run the tool {json.dumps(call.name)}?"
    # A model makes up a new key for each try.
    call = without_arguments(as_bound(call, request.policy), list(filter(names_the_key, call.arguments)))
    slot = id_of("slot", page.url, pack(bind(request.config.bound_to, call)).hex())
    return Need(slot, call, _as_text(text), leg.start.continuation.effect is not Effect.NONE)


def _as_text(text: str) -> str:
    """A lone surrogate has no UTF-8 form."""
    return text.encode(errors="backslashreplace").decode()
