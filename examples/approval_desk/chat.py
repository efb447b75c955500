"""Stands in for a team's chat: a webhook on loopback, which prints each notice."""

import contextlib
from collections.abc import AsyncIterator

from aiohttp import web


async def _print_notice(request: web.Request) -> web.Response:
    print(f"chat   {(await request.json())['text']}", flush=True)
    return web.Response(status=204)


@contextlib.asynccontextmanager
async def webhook() -> AsyncIterator[str]:
    """Yields its URL."""
    app = web.Application()
    app.router.add_post("/notices", _print_notice)
    runner = web.AppRunner(app)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/notices"
    finally:
        await runner.cleanup()
