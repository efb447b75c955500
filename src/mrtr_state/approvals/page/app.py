"""The page's routes.

    GET  {url}          the list
    GET  {url}/changes  its versions, once they differ from `?seen=`
    GET  {url}/{id}     one request
    POST {url}/{id}     a decision

With `?part=card` or `?part=status`, the last two answer with that piece alone, for the script.
"""

import re
from urllib.parse import unquote, urlsplit

from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ...core.protocol import Refused
from ...core.telemetry import log
from ..approvals import Page
from ..decisions import NotDecided
from ..entries import ID_BYTES
from . import checks, responses
from .cards import card_of
from .checks import Rejected
from .listing import listing_for, next_listing

_ID = re.compile(f"[0-9a-f]{{{2 * ID_BYTES}}}")
_PARTS = {"card": "card.html", "status": "status.html"}
_UNAVAILABLE = "The store or the audit trail cannot be reached, so nothing can be shown or decided. Try again shortly."


def make_app(page: Page, *, local_url: str | None = None) -> ASGIApp:
    """A local page's own `url` is only its name in the store."""
    return _App(page, local_url)


class _App:
    def __init__(self, page: Page, local_url: str | None) -> None:
        self._page, self._url = page, local_url or page.url
        self._base = urlsplit(self._url).path
        self._for_all = {"base": self._base, "is_local": local_url is not None}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        response = await self._respond(Request(scope, receive))
        response.headers.update(responses.HEADERS)
        await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        try:
            checks.check_host(request, self._url)
        except Rejected as rejected:
            return PlainTextResponse(str(rejected), rejected.status)
        try:
            return await self._route(request)
        except Rejected as rejected:
            return await self._notice(request, rejected.status, str(rejected))
        except Refused:
            return await self._notice(request, 503, _UNAVAILABLE)
        except Exception as error:  # The server would log its text, which may hold arguments.
            log.error("The approvals page failed with %s.", type(error).__name__)
            return await self._notice(request, 500, "The page has failed. The server's log names the error.")

    async def _route(self, request: Request) -> Response:
        name = self._name_in(request)
        is_decision = request.method == "POST" and _ID.fullmatch(name)
        if request.method not in ("GET", "HEAD") and not is_decision:
            allowed = "GET, HEAD, POST" if _ID.fullmatch(name) else "GET, HEAD"
            return PlainTextResponse("This method is not allowed here.", 405, {"allow": allowed})
        if name in responses.STATIC:
            return responses.static(name)
        approver = await checks.approver_of(request, self._page)
        if is_decision:
            return await self._decide(request, approver, name)
        if name == "changes":
            return await self._changes(request, approver)
        return await (self._show(request, approver, name) if name else self._list(approver))

    def _name_in(self, request: Request) -> str:
        """The last segment, or "" for the list. A router or a proxy may or may not have taken the page's path off."""
        path = request.scope["path"].rstrip("/")
        roots = ("", request.scope.get("root_path", "").rstrip("/"), unquote(self._base))
        return "" if path in roots else str(path.rpartition("/")[2])

    async def _list(self, approver: str) -> Response:
        listing = await listing_for(self._page.decisions, approver)
        pending = [await card_of(self._page, found, approver) for found in listing.pending]
        recent = [await card_of(self._page, found, approver) for found in listing.recent]
        return await self._render("list.html", approver=approver, listing=listing, pending=pending, recent=recent)

    async def _changes(self, request: Request, approver: str) -> Response:
        seen = request.query_params.get("seen", "")
        listing = await next_listing(self._page.decisions, approver, seen, request.is_disconnected)
        pending = [found.id.hex() for found in listing.pending]
        return JSONResponse(
            {"version": listing.version, "count": listing.count, "pending": pending, "versions": listing.versions}
        )

    async def _show(self, request: Request, approver: str, id: str, problem: str = "", typed: str = "") -> Response:
        found = await self._page.decisions.find(id, approver)
        if found is None:
            raise Rejected(404, str(NotDecided("unknown")))
        card = await card_of(self._page, found, approver)
        template = _PARTS.get(request.query_params.get("part", ""), "request.html")
        status = 409 if problem else 200
        return await self._render(template, status, approver=approver, card=card, problem=problem, typed=typed)

    async def _decide(self, request: Request, approver: str, id: str) -> Response:
        checks.check_origin(request, self._url)
        form = await checks.read_form(request)
        saw_a_denial = checks.check_form_token(self._page, approver, id, form.token)
        try:
            await self._page.decisions.decide(
                id, approver, approve=form.approve, reason=form.reason, saw_a_denial=saw_a_denial
            )
        except NotDecided as refusal:
            return await self._show(request, approver, id, str(refusal), form.reason)
        if "part" in request.query_params:
            return await self._show(request, approver, id)
        return RedirectResponse(f"{self._base}/{id}#status-{id}", 303)

    async def _notice(self, request: Request, status: int, text: str) -> Response:
        if "part" in request.query_params or "seen" in request.query_params:
            return PlainTextResponse(text, status)
        return await self._render("notice.html", status, text=text)

    async def _render(self, template: str, status: int = 200, **values: object) -> Response:
        defaults = {"approver": None, "problem": "", "typed": ""}
        return await responses.rendered(template, status, **defaults | self._for_all | values)
