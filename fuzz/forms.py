"""The form of the approvals page."""

import asyncio
from typing import Any
from urllib.parse import parse_qs

from mrtr_state import Call, Guard, Policy
from mrtr_state.approvals import Approvals
from mrtr_state.approvals.approvals import page_of
from mrtr_state.approvals.page.checks import form_token

wait = asyncio.new_event_loop().run_until_complete

_HEADERS = [(b"host", b"ops.example"), (b"origin", b"https://ops.example")]


def forms(data: bytes) -> None:
    """No body is an error of the page, and the call runs only if the body approves it, with its token for `TOKEN`."""
    wait(_play(data))


async def _play(data: bytes) -> None:
    approvals = Approvals(url="https://ops.example", approver=lambda _: "meg", may_approve=lambda *_: True, wait=0)
    guard, call, runs = Guard(policy=Policy(approve=True), approvals=approvals), Call("tools/call", "pay", {}), []

    async def pay(call: Call) -> dict[str, Any]:
        runs.append(call)
        return {"result": {}}

    await guard.handle(call, pay)
    (request,) = await approvals.pending()
    token = form_token(page_of(approvals), "meg", request.id, shows_a_denial=False)
    body = data.replace(b"TOKEN", token.encode())
    status = await _post(approvals.app, request.id, body)
    await guard.handle(call, pay)
    assert status in (303, 400, 403, 409, 413)
    if runs:
        fields = parse_qs(body.decode())
        assert (status, fields["decision"], len(fields["token"])) == (303, ["approve"], 1)
        assert bytes.fromhex(fields["token"][0]).hex() == token


async def _post(app: Any, id: str, body: bytes) -> int:
    sent = []

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": body}

    async def send(message: dict[str, Any]) -> None:
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": f"/{id}", "query_string": b"", "headers": _HEADERS}
    await app(scope, receive, send)
    return sent[0]["status"]
