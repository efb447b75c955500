"""What a request to the page must pass: its host, its origin, its approver and its form."""

import contextlib
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

from starlette.requests import ClientDisconnect, Request

from ...core.callbacks import awaited
from ...core.protocol import InvalidState
from ...core.telemetry import log
from ...core.tokens import KeyRing, digest
from ..approvals import Page

_FORM_BYTES = 16_384  # The longest reason, with 12 bytes for each character, and a token.
_PURPOSE = b"mrtr-state approval form "
_SAW_A_DENIAL = b"denied"


class Rejected(Exception):
    """Its text is for whoever sent the request, and holds nothing of a call."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


@dataclass(frozen=True, repr=False)
class Form:
    approve: bool
    reason: str
    token: str


def check_host(request: Request, url: str) -> None:
    """Another name that leads here may be a stranger's, whose scripts could then read the page."""
    parts = urlsplit(url)
    default_port = ":443" if parts.scheme == "https" else ":80"
    if [host.lower().removesuffix(default_port) for host in request.headers.getlist("host")] != [parts.netloc]:
        raise Rejected(403, "This page has another host name. A proxy in front of it must pass the Host header on.")


def check_origin(request: Request, url: str) -> None:
    """A browser sends at least one of the two headers with a form."""
    parts = urlsplit(url)
    expected = {"origin": f"{parts.scheme}://{parts.netloc}", "sec-fetch-site": "same-origin"}
    matches = [value == expected[name] for name, value in request.headers.items() if name in expected]
    if not (matches and all(matches)):
        raise Rejected(403, "A decision counts only if it is made on this page. Nothing was changed.")


async def approver_of(request: Request, page: Page) -> str:
    try:
        name = await awaited(page.approver(request))
    except Exception as error:
        log.error("Asking who the approver is raised %s, so nobody is let in.", type(error).__name__)
        name = None
    if not (isinstance(name, str) and name.strip()):
        raise Rejected(403, "You are not signed in. Sign in, then load this page again.")
    return name.strip()


async def read_form(request: Request) -> Form:
    body = bytearray()
    with contextlib.suppress(ValueError, KeyError, ClientDisconnect):
        async for chunk in request.stream():
            body += chunk
            if len(body) > _FORM_BYTES:
                raise Rejected(413, "The reason is too long. Nothing was changed.")
        pairs = parse_qsl(body.decode(), keep_blank_values=True, errors="strict", max_num_fields=8)
        fields = dict(pairs)
        if len(fields) == len(pairs):
            approve = {"approve": True, "deny": False}[fields["decision"]]
            return Form(approve, fields.get("reason", "").replace("\r\n", "\n"), fields["token"])
    raise Rejected(400, "The form could not be read. Nothing was changed.")


def form_token(page: Page, approver: str, id: str, *, shows_a_denial: bool) -> str:
    return _ring(page).encrypt(_purpose(page, approver, id), _SAW_A_DENIAL if shows_a_denial else b"").hex()


def check_form_token(page: Page, approver: str, id: str, token: str) -> bool:
    """Returns whether its form showed a denial."""
    try:
        return _ring(page).decrypt(_purpose(page, approver, id), bytes.fromhex(token)) == _SAW_A_DENIAL
    except (InvalidState, ValueError):
        raise Rejected(403, "This form was not made for you and this request. Load the page again.") from None


def _purpose(page: Page, approver: str, id: str) -> bytes:
    return _PURPOSE + digest(page.url, approver, id)


def _ring(page: Page) -> KeyRing:
    assert page.config and page.config.ledger
    return page.config.ledger.records.ring
