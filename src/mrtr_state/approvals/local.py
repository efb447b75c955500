"""The page for one person, on their own machine."""

from .approvals import Approvals, Page

_INBOX = "To decide it, the user must run `mrtr-state inbox` in a terminal."


class LocalPage(Page):
    server = ""

    def server_name(self, config: object) -> str:
        return self.server

    async def directions(self, id: bytes) -> str:
        return _INBOX


class LocalApprovals(Approvals):
    """All that have one user and one store count as one page."""

    def __init__(self, *, user: str, server: str = "", wait: float = 0) -> None:
        super().__init__(url="http://localhost", approver=lambda _: None, may_approve=lambda *_: True, wait=wait)
        page = self._page
        self._page = LocalPage(f"local:{user}", page.approver, page.may_approve, None, wait, page.expires, True)
        self._page.server = server

    async def serve_inbox(self) -> None:
        raise NotImplementedError
