"""One request, as one approver is shown it."""

import contextlib
import json
from dataclasses import dataclass

from ...core.protocol import jsontext
from ..approvals import Page
from ..entries import Approval
from ..requests import Found
from ..wording import about_the_earlier_run
from .checks import form_token
from .listing import state_of, version_of

_IN_A_LIST = 32_768  # bytes. A larger request is read, and decided, on a page of its own.
_MAY_HAVE_BEGUN = "This call began earlier, and a part of it may have run. An approval lets it go on."


@dataclass(frozen=True, repr=False)
class Card:
    id: str
    approval: Approval
    state: str
    version: str
    stands: bool
    warnings: list[str]
    token: str | None
    """`None` if this approver cannot decide it."""

    @property
    def arguments(self) -> object:
        return jsontext.loads(self.approval.arguments)

    @property
    def question(self) -> str:
        """The policy's own text, if it has one."""
        is_default = self.approval.text == f"Run the tool {json.dumps(self.approval.name)}?"
        return "" if is_default else self.approval.text

    @property
    def caller(self) -> list[str | None]:
        """Who asks, through which client, and on whose word. The default principal is a JSON list of the three."""
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(self.approval.principal or ""):
                case [str(client), str() | None as issuer, str(subject)]:
                    return [subject, client, issuer]
        return [self.approval.principal, None, None]

    @property
    def size(self) -> int:
        return len(self.approval.arguments) + len(self.approval.text) + len(self.approval.name)

    @property
    def fits_a_list(self) -> bool:
        return self.size <= _IN_A_LIST


async def card_of(page: Page, found: Found, approver: str) -> Card:
    decisions, approval, id = page.decisions, found.approval, found.id.hex()
    now = decisions.requests.now()
    stands, warnings, token = approval.stands(now), [], None
    if stands:
        earlier = await about_the_earlier_run(decisions.requests, approval)
        warnings = list(filter(None, (earlier, _MAY_HAVE_BEGUN if approval.may_have_begun else "")))
    if stands and not decisions.is_own(approver, approval):
        token = form_token(page, approver, id, shows_a_denial=approval.state == "denied")
    return Card(id, approval, state_of(approval, now), version_of(approval, now), stands, warnings, token)
