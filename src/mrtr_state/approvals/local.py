"""The page for one person, on their own machine: when it is served, and when a browser is opened on it."""

import asyncio
import contextlib
import contextvars
import signal
import sys
import time
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from ..core.protocol import Refused
from ..core.telemetry import log
from .approvals import Approvals, Page
from .browser import open_in_browser
from .presence import Presence

if TYPE_CHECKING:
    from starlette.requests import Request

    from .page.loopback import Loopback

_BEAT = 1  # seconds
_LINK_LASTS = 120  # A browser's link is on a command line, where others may read it.
_LEFT_ALONE = 120  # after a tab was opened for a request. Whoever closes it does not want it back at once.
_BROWSER_STARTS = 15

_IN_A_TAB = "The user can decide it on the approvals page, which is open in their browser."
_IN_THE_INBOX = "The user can decide it on the page of their running inbox."
_RUN_THE_INBOX = "No approvals page is open. To decide it, the user must run `mrtr-state inbox` in a terminal."
_ON_THIS_STORE = "It needs the MRTR_STATE_KEYS and MRTR_STATE_STORE of this server's environment."
_NO_WAY = (
    "No approvals page is open. If none opens in their browser, the user must set BROWSER or DISPLAY "
    "in this server's environment."
)


class LocalPage(Page):
    def __init__(
        self, user: str, server: str, wait: float, expires: float, home_is_usable: Callable[[], bool] | None
    ) -> None:
        super().__init__(f"local:{user}", self._user_of, lambda *_: True, None, wait, expires, self_approval=True)
        self._user, self._server, self._home_is_usable = user, server, home_is_usable
        self._opened_for: dict[bytes, float] = {}
        self._announcing: asyncio.Task[None] | None = None

    def server_name(self, config: object) -> str:
        return self._server

    async def call_waits(self, id: bytes) -> None:
        has_a_tab = self._announcing is not None and self._loopback.is_watched
        if has_a_tab or self._was_opened_for(id) or not await self._presence.claim_the_opening():
            return
        self._opened_for[id] = time.monotonic()
        if self._open_a_tab() and self._announcing is None:
            self._announcing = asyncio.create_task(self._announce_tabs(), context=contextvars.Context())

    async def directions(self, id: bytes) -> str:
        match await self._presence.watcher():
            case "tab":
                return _IN_A_TAB
            case "inbox":
                return _IN_THE_INBOX
        if self._home_is_usable:
            return _RUN_THE_INBOX if self._home_is_usable() else _NO_WAY
        return f"{_RUN_THE_INBOX} {_ON_THIS_STORE}" if self.config and self.config.shared else _NO_WAY

    async def serve_inbox(self, stop: asyncio.Event) -> None:
        try:
            await self._presence.renew("inbox")
            self._open_a_tab()
            opened, link = time.monotonic(), ""
            while not stop.is_set():
                if sys.stdout.isatty() and not self._loopback.is_unused(link):
                    link = self._loopback.new_link()
                    print(f"This link works once: {link}", flush=True)
                if await self._has_unseen_requests(opened):
                    self._open_a_tab()
                    opened = time.monotonic()
                await self._presence.renew("inbox")
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), _BEAT)
        finally:
            await self._loopback.aclose()

    @cached_property
    def _loopback(self) -> "Loopback":
        from .page.loopback import Loopback

        return Loopback(self)

    @cached_property
    def _presence(self) -> Presence:
        return Presence(self.decisions.requests.entries, self.url)

    def _user_of(self, request: "Request") -> str | None:
        return self._user if self._loopback.has_let_in(request) else None

    def _was_opened_for(self, id: bytes) -> bool:
        now = time.monotonic()
        self._opened_for = {each: at for each, at in self._opened_for.items() if now < at + _LEFT_ALONE}
        return id in self._opened_for

    def _open_a_tab(self) -> bool:
        try:
            open_in_browser(self._loopback.new_link(_LINK_LASTS))
        except OSError as error:
            log.error("Opening the approvals page failed: %s.", error.strerror)
            return False
        return True

    async def _announce_tabs(self) -> None:
        while True:
            if self._loopback.is_watched:
                await self._presence.renew("tab")
            await asyncio.sleep(_BEAT)

    async def _has_unseen_requests(self, opened: float) -> bool:
        """`wrap` opens nothing while an inbox runs. So where its tab was closed, the inbox opens one, once for each."""
        with contextlib.suppress(Refused):
            requests = self.decisions.requests
            waiting = {row.id for row in await requests.index.rows() if row.is_open(requests.now())}
            is_new = not waiting <= self._opened_for.keys()
            if self._loopback.is_watched or time.monotonic() >= opened + _BROWSER_STARTS:
                self._opened_for = dict.fromkeys(waiting, opened)
                return is_new and not self._loopback.is_watched
        return False


class LocalApprovals(Approvals):
    """All that have one user and one store count as one page.

    `home_is_usable` is for a guard on `~/.mrtr-state`, which is where an inbox looks unless it is told otherwise.
    """

    def __init__(
        self, *, user: str, server: str = "", wait: float = 0, home_is_usable: Callable[[], bool] | None = None
    ) -> None:
        super().__init__(url="http://localhost", approver=lambda _: None, may_approve=lambda *_: True, wait=wait)
        self._page: LocalPage = LocalPage(user, server, wait, self._page.expires, home_is_usable)

    async def serve_inbox(self) -> None:
        """Until SIGINT or SIGTERM."""
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop.set)
        hint = "" if sys.stdout.isatty() else " If it does not, run this in a terminal, which gets a link."
        print(f"The inbox opens in your browser.{hint} Ctrl+C ends it.", file=sys.stderr, flush=True)
        await self._page.serve_inbox(stop)
