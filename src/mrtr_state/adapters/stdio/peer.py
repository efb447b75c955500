"""One side of `wrap`: the host or the server, as two file descriptors.

asyncio's own pipes take no regular file, and people do try a server with `< requests` or `> replies`.
"""

import asyncio
import itertools
import os
import re
import secrets
from collections.abc import Callable

from ...core.protocol import Json, jsontext
from ..jsonrpc import envelope
from .lines import LineReader, Unread

Sent = asyncio.Future[Json | None]
_BACKLOG = 64 << 20  # bytes for a peer that does not read. Past it, the other is not read either.


class Peer:
    other: "Peer"

    def __init__(self, reading: int, writing: int, limit: int) -> None:
        self._loop, self._reading, self._writing = asyncio.get_running_loop(), reading, writing
        self._lines, self._unsent = LineReader(limit), bytearray()
        self._prefix, self._numbers = f"mrtr-state-{secrets.token_hex(8)}-", itertools.count()
        self._waiting: dict[str, Sent] = {}
        self._deaf = self._paused = False
        self.ended, self.flushed = asyncio.Event(), asyncio.Event()
        self.flushed.set()
        if not os.isatty(writing):  # A terminal is shared with the shell.
            os.set_blocking(writing, False)

    def listen(self, on_line: Callable[[bytes | Unread], None]) -> None:
        self._on_line = on_line
        self._loop.add_reader(self._reading, self._read)

    def write(self, line: bytes) -> None:
        if not self._deaf:
            self._unsent += line + b"\n"
            if self.flushed.is_set():
                self._flush()
            if len(self._unsent) > _BACKLOG:
                self.other.pause(True)

    def tell(self, message: Json) -> None:
        self.write(jsontext.dumps({"jsonrpc": "2.0", **message}))

    def respond(self, id: object, reply: Json) -> None:
        self.write(envelope(id, reply))

    def request(self, message: Json) -> Sent:
        """Send it under an id of our own. The reply is empty if it is unusable, and `None` if the peer is gone."""
        id = f"{self._prefix}{next(self._numbers)}"

        def over(reply: Sent) -> None:
            del self._waiting[id]
            if reply.cancelled():
                self.tell({"method": "notifications/cancelled", "params": {"requestId": id}})

        if self.ended.is_set() or self._deaf:
            raise BrokenPipeError
        self.tell({**message, "id": id})
        reply = self._waiting[id] = self._loop.create_future()
        reply.add_done_callback(over)
        return reply

    def owns(self, id: object) -> bool:
        return isinstance(id, str) and id.startswith(self._prefix)

    def resolve(self, id: str, reply: Json | None) -> None:
        waiting = self._waiting.get(id)
        if waiting and not waiting.done():
            waiting.set_result(reply)

    def spoiled(self, line: bytes) -> None:
        """A line that is no JSON may hold a reply, as after a `print` without a line end."""
        for id in re.findall(rb'"(%s\d+)"' % self._prefix.encode(), line):
            self.resolve(id.decode(), {})

    def pause(self, paused: bool) -> None:
        if paused != self._paused and not self.ended.is_set():
            self._paused = paused
            self._loop.remove_reader(self._reading) if paused else self._loop.add_reader(self._reading, self._read)

    def end(self) -> None:
        """Nothing more will come from it."""
        self._loop.remove_reader(self._reading)
        self.ended.set()
        for id in self._waiting:
            self.resolve(id, None)

    def close_output(self) -> None:
        self._stop_writing()
        os.close(self._writing)

    def _read(self) -> None:
        try:
            chunk = os.read(self._reading, 1 << 16)
        except BlockingIOError:
            return
        except OSError:
            chunk = b""
        try:
            for line in self._lines.feed(chunk or b"\n"):
                self._on_line(line)
        finally:
            if not chunk:
                self.end()

    def _flush(self) -> None:
        try:
            del self._unsent[: os.write(self._writing, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._stop_writing()
            self._loop.call_later(1, self.end)  # It reads no more, so it is done once its last words are read.
            return
        if self._unsent:
            self.flushed.clear()
            self._loop.add_writer(self._writing, self._flush)
        elif not self.flushed.is_set():
            self._caught_up()

    def _stop_writing(self) -> None:
        self._deaf = True
        self._unsent.clear()
        self._caught_up()

    def _caught_up(self) -> None:
        self._loop.remove_writer(self._writing)
        self.flushed.set()
        self.other.pause(False)
