"""A client that leaves over HTTP. An ASGI server does not cancel its request, and only tells whoever listens."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any


@contextlib.contextmanager
def listening(receive: Callable[[], Awaitable[Mapping[str, Any]]], on_hang_up: Callable[[], None]) -> Iterator[None]:
    """The request's body must have been read."""

    async def listen() -> None:
        while (await receive())["type"] != "http.disconnect":
            await asyncio.sleep(0.1)
        on_hang_up()

    task = asyncio.create_task(listen())
    try:
        yield
    finally:
        task.cancel()
