"""One connection, and what it has learned of its server."""

from typing import Any

import hiredis
from redis import exceptions

from .commands import Words


class Line:
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self.stamps: tuple[bytes, ...] = ()
        """The replication ids that its server is trusted under, the current one first."""
        self.passed_eviction_check = False
        """At the latest check. It decides when the next is made, and never stands in for it."""

    async def open(self) -> None:
        if not self._connection.is_connected:
            await self._connection.connect()

    async def send(self, *commands: Words) -> list[Any]:
        """One pipeline. A command's error takes the place of its reply."""
        connection = self._connection
        packed = b"".join(map(hiredis.pack_command, commands))  # type: ignore[arg-type]  # Its stub allows one word.
        await connection.send_packed_command(packed, check_health=False)
        replies = []
        for _ in commands:
            try:
                replies.append(await connection.read_response(disable_decoding=True))
            except exceptions.ResponseError as error:
                replies.append(error)
        return replies

    async def ask(self, *commands: Words) -> list[Any]:
        """The same, but the first error is raised."""
        await self.open()
        replies = await self.send(*commands)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    async def close(self) -> None:
        await self._connection.disconnect(nowait=True)
