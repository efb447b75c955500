"""The page on a free port of 127.0.0.1, for whoever has had one of its links."""

import asyncio
import contextlib
import contextvars
import hashlib
import math
import secrets
import socket
import time
from collections.abc import Iterator

import uvicorn
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from ..approvals import Page
from .app import make_app
from .checks import Rejected, check_host
from .responses import HEADERS

_COOKIE = "mrtr-state"
_BETWEEN_POLLS = 2  # seconds
_NO_ENTRY = "A link to this page works once, and this one is used or too old. For a new one, run: mrtr-state inbox"


class Loopback:
    """It serves on the running event loop, and ends with it."""

    def __init__(self, page: Page) -> None:
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._origin = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        # A cookie goes to every port of its host. Only this path keeps it from other programs, so no link shows it.
        self._path = f"/{secrets.token_urlsafe(16)}/"
        self._session = secrets.token_urlsafe(32)
        self._links: dict[bytes, float] = {}  # until when each is good
        self._polls, self._last_poll = 0, -math.inf
        self._app = make_app(page, local_url=self._origin + self._path.rstrip("/"))
        config = uvicorn.Config(
            self._handle,
            interface="asgi3",
            http="h11",
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            log_level="critical",
        )
        self._server = _Server(config)
        self._serving = asyncio.create_task(self._server.serve([self._socket]), context=contextvars.Context())

    def new_link(self, seconds: float = math.inf) -> str:
        now, link = time.monotonic(), f"{self._origin}/enter/{secrets.token_urlsafe(32)}"
        self._links = {each: until for each, until in self._links.items() if now < until}
        self._links[_hashed(link)] = now + seconds
        return link

    def is_unused(self, link: str) -> bool:
        return time.monotonic() < self._links.get(_hashed(link), -math.inf)

    def has_let_in(self, request: Request) -> bool:
        return secrets.compare_digest(_hashed(request.cookies.get(_COOKIE, "")), _hashed(self._session))

    @property
    def is_watched(self) -> bool:
        """Whether a tab would show a new request by itself."""
        return self._polls > 0 or time.monotonic() < self._last_poll + _BETWEEN_POLLS

    async def aclose(self) -> None:
        self._server.should_exit = True
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()  # A tab's poll would hold the shutdown up.
        await asyncio.wait([self._serving], timeout=2)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        if not (scope["path"].startswith(self._path) and self.has_let_in(request)):
            response = self._enter(request)
            response.headers.update(HEADERS)
            await response(scope, receive, send)
            return
        with self._polling() if scope["path"] == f"{self._path}changes" else contextlib.nullcontext():
            await self._app(scope, receive, send)

    def _enter(self, request: Request) -> Response:
        try:
            check_host(request, self._origin)
        except Rejected as rejected:
            return PlainTextResponse(str(rejected), rejected.status)
        link = self._origin + request.scope["path"]
        if request.method != "GET" or not self.is_unused(link):
            return PlainTextResponse(_NO_ENTRY, 403)
        del self._links[_hashed(link)]
        response = RedirectResponse(self._path, 303)
        # Under Strict, a link that is clicked in a web terminal would lose its cookie in the redirect.
        response.set_cookie(_COOKIE, self._session, path=self._path, httponly=True, samesite="lax")
        return response

    @contextlib.contextmanager
    def _polling(self) -> Iterator[None]:
        self._polls += 1
        try:
            yield
        finally:
            self._polls -= 1
            self._last_poll = time.monotonic()


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They belong to `wrap` and `inbox`."""
        yield


def _hashed(secret: str) -> bytes:
    """So that the time of a look-up tells nothing of a secret."""
    return hashlib.sha256(secret.encode(errors="backslashreplace")).digest()
