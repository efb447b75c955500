"""The templates, the two static files, and the headers that every response has."""

import asyncio
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.responses import HTMLResponse, Response

from ...core.protocol import limits
from . import quoting

STATIC = {"page.css": "text/css", "page.js": "text/javascript"}
HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-frame-options": "DENY",
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",  # With no-referrer, a browser sends a form with `Origin: null`.
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}


def static(name: str) -> Response:
    return Response(files(__package__).joinpath("static", name).read_bytes(), media_type=STATIC[name])


async def rendered(template: str, status: int = 200, **values: object) -> Response:
    """In a thread, since a megabyte of arguments would hold up the calls on this event loop."""
    return HTMLResponse(await asyncio.to_thread(_templates().get_template(template).render, values), status)


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(name=quoting.name, block=quoting.block, value=quoting.value, time=_time)
    templates.globals["reason_length"] = limits.NOTE_CHARACTERS
    return templates


def _time(milliseconds: int) -> Markup:
    """The script puts it in the reader's own zone."""
    moment = datetime.fromtimestamp(milliseconds // 1000, UTC)
    return Markup(f'<time datetime="{moment.isoformat()}">{moment:%d %b, %H:%M} UTC</time>')
