"""The relay of `wrap`, on pipes. It has no public form but the command, so this builds it from its parts."""

import asyncio
import json
import os
from collections.abc import Callable
from typing import Any

from mrtr_state.adapters.stdio.peer import Peer
from mrtr_state.adapters.stdio.relay import Relay
from mrtr_state.guard import endpoints_of
from mrtr_state.stores import StoreError

from ..facts import Json
from .streams import Connection, StreamWay


class Wrap(StreamWay):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._descriptors: list[int] = []

    async def connect(self, connection: Connection, user: str) -> None:
        def from_relay(message: Json) -> None:
            if "method" in message and "id" in message:
                self.process.start(serve(message))

        async def serve(message: Json) -> None:
            try:
                _, reply = await self.world.upstream.request(message)
            except StoreError:
                reply = {}  # A reply that is cut off is no use either.
            to_relay({"jsonrpc": "2.0", "id": message["id"], **reply})

        host, connection.write = self._peer(connection.received)
        server, to_relay = self._peer(from_relay)
        self.process.context().run(Relay, endpoints_of(self.guard).for_the_wire(), host, server, user)

    def _peer(self, on_message: Callable[[Json], None]) -> tuple[Peer, Callable[[Json], None]]:
        """One side of the relay, and the function that writes to it."""
        relay_reads, we_write = os.pipe()
        we_read, relay_writes = os.pipe()
        self._descriptors += [relay_reads, we_write, we_read, relay_writes]

        def read() -> None:
            for line in os.read(we_read, 1 << 16).splitlines():
                on_message(json.loads(line))

        def write(message: Json) -> None:
            os.write(we_write, json.dumps(message).encode() + b"\n")

        asyncio.get_running_loop().add_reader(we_read, read)
        return Peer(relay_reads, relay_writes, 1 << 20), write

    def close(self) -> None:
        for descriptor in self._descriptors:
            asyncio.get_running_loop().remove_reader(descriptor)
            os.close(descriptor)
