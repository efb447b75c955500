"""`Approvals`: the settings of one page, and the ways to decide its requests."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ..core.config import Config
from ..core.policy import check_seconds
from ..core.protocol import Call
from . import wording
from .decisions import Decisions, MayApprove
from .requests import ApprovalRequests, Found

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.types import ASGIApp

Approver = Callable[["Request"], Awaitable[str | None] | str | None]


@dataclass(frozen=True, repr=False)
class ApprovalRequest:
    """Neither its id nor its link is a credential."""

    id: str
    call: Call
    """It has no headers and no `meta`."""
    text: str
    """What `approve` returned, after a warning if the same call may have run."""
    link: str
    expires: datetime


class Approvals:
    """A page on which people approve calls. Pass it to one `Guard`, and mount its `app` at `url`.

    Args:
        url: Where approvers reach the page. All workers that have the same one and share a store share its requests.
        approver: Says who is looking at the page, or `None` for nobody.
        may_approve: Says whether that person may see a call, and decide it.
        notify: Hears of each new request, to tell the approvers.
        wait: Seconds for which a call waits for a decision, before it gets `awaiting_approval`.
        expires: Seconds for which a request waits for a decision, and then a yes for its call.
        self_approval: Whether a person may approve their own call.
    """

    def __init__(
        self,
        *,
        url: str,
        approver: Approver,
        may_approve: MayApprove,
        notify: Callable[[ApprovalRequest], Any] | None = None,
        wait: float = 25,
        expires: float = 3600,
        self_approval: bool = False,
    ) -> None:
        if not all(map(find_spec, ("starlette", "jinja2", "uvicorn"))):
            raise ImportError("Approvals need the approvals extra: install mrtr-state[approvals].")
        if not (callable(approver) and callable(may_approve) and (notify is None or callable(notify))):
            raise TypeError("approver, may_approve and notify must be functions.")
        if not isinstance(self_approval, bool):
            raise TypeError("self_approval must be True or False.")
        check_seconds("wait", wait, zero=True)
        check_seconds("expires", expires)
        self._page = Page(_clean(url), approver, may_approve, notify, wait, expires, self_approval)

    @cached_property
    def app(self) -> "ASGIApp":
        """The page, for any process that builds the same `Guard`."""
        from .page.app import make_app

        return make_app(self._page)

    async def pending(self, approver: str | None = None) -> list[ApprovalRequest]:
        """The requests that wait for a decision, the oldest first. With an `approver`, those that this person sees."""
        return [await self._page.described(found) async for found in self._page.decisions.pending(approver)]

    async def decide(self, id: str, *, approve: bool, by: str, reason: str = "") -> None:
        """Decide as the page would for the approver `by`, whom you must have authenticated.

        Raises a `ValueError` that says why it cannot be decided, or `Refused` if the store fails. The decision may
        then have been recorded all the same.
        """
        if not (isinstance(approve, bool) and all(isinstance(text, str) for text in (id, by, reason))):
            raise TypeError("approve must be True or False, and id, by and reason must be strings.")
        await self._page.decisions.decide(id, by.strip(), approve=approve, reason=reason)


@dataclass(repr=False)
class Page:
    """What an `Approvals` is within this package."""

    url: str
    approver: Approver
    may_approve: MayApprove
    notify: Callable[[ApprovalRequest], Any] | None
    wait: float
    expires: float
    self_approval: bool
    config: Config | None = None
    """Of its guard."""

    def attach(self, config: Config) -> None:
        if config.ledger is None:
            raise ValueError('Approvals need a store. Choose a store other than "none".')
        if self.config:
            raise ValueError("Give each Guard an Approvals of its own. With one url and one store, they share a page.")
        self.config = config

    @cached_property
    def decisions(self) -> Decisions:
        if not (self.config and self.config.ledger):
            raise RuntimeError("These approvals belong to no guard yet. Pass Guard(approvals=...).")
        requests = ApprovalRequests(self.config.ledger, self.url)
        return Decisions(
            requests, self.may_approve, self.self_approval, self.expires, self.config.ttl, self.config.audit
        )

    def link(self, id: bytes) -> str:
        return f"{self.url}/{id.hex()}"

    async def described(self, found: Found) -> ApprovalRequest:
        approval = found.approval
        expires = datetime.fromtimestamp(approval.until / 1000, UTC)
        text = await wording.for_a_chat(self.decisions.requests, approval)
        return ApprovalRequest(found.id.hex(), approval.call(), text, self.link(found.id), expires)

    def server_name(self, config: Config) -> str:
        return config.audience

    async def call_waits(self, id: bytes) -> None:
        """About once a second, for as long as a call waits for this request."""

    async def directions(self, id: bytes) -> str:
        """For the model: how a person gets to this request."""
        return f"It can be decided at {self.link(id)}"


def page_of(approvals: Approvals) -> Page:
    """For this package. As an attribute, it would be part of the released surface."""
    if not isinstance(approvals, Approvals):
        raise TypeError("approvals must be an Approvals, from mrtr_state.approvals.")
    return approvals._page  # noqa: SLF001


def _clean(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        default_port = {"http": 80, "https": 443}[parts.scheme]
        if not parts.hostname or parts.query or parts.fragment or "@" in parts.netloc:
            raise ValueError
        host = parts.netloc.lower().removesuffix(f":{default_port}") if parts.port else parts.netloc.lower()
    except (ValueError, KeyError, AttributeError):
        raise ValueError("url must read https://host[:port]/path, as an approver's browser reaches the page.") from None
    return f"{parts.scheme}://{host}{parts.path.rstrip('/')}"
