"""Stands in for a team's own sign-in. It asks for no password: you pick a role, and get a session."""

import re
import secrets
from urllib.parse import parse_qs, urlencode

from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

_ROLES = ("manager", "agent")
_FORM = """<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>Sign in</title>
<style>
  body { font-family: system-ui; text-align: center; margin-top: 20vh }
  button { font: inherit; padding: .6em }
</style>
<h1>Refund desk</h1>
<p>This example asks for no password. Only a manager sees the refunds that wait.</p>
<form method="post">
  <button name="role" value="manager">Sign in as manager</button>
  <button name="role" value="agent">Sign in as agent</button>
</form>
"""

_sessions: dict[str, str] = {}


def signed_in_user(request: Request) -> str | None:
    return _sessions.get(request.cookies.get("session", ""))


async def page(request: Request) -> Response:
    [role, *_] = parse_qs((await request.body()).decode(errors="replace")).get("role", [""])
    if request.method != "POST" or role not in _ROLES:
        return HTMLResponse(_FORM)
    session = secrets.token_urlsafe()
    _sessions[session] = role
    wanted = request.query_params.get("next", "")
    response = RedirectResponse(wanted if re.fullmatch("/approvals/[0-9a-f]*", wanted) else "/approvals/", 303)
    response.set_cookie("session", session, httponly=True, samesite="lax")
    return response


def required(app: ASGIApp) -> ASGIApp:
    """A convenience for whoever follows a link. Without it, the page itself refuses them."""

    async def behind_the_sign_in(scope: Scope, receive: Receive, send: Send) -> None:
        is_stranger = scope["type"] == "http" and signed_in_user(Request(scope)) is None
        to_the_sign_in = RedirectResponse(f"/sign-in?{urlencode({'next': scope['path']})}", 303)
        await (to_the_sign_in if is_stranger else app)(scope, receive, send)

    return behind_the_sign_in
