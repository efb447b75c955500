"""One side of `wrap`: the host or the server, as two file descriptors.

asyncio's own pipes take no regular file, and people do try a server with `< requests` or `> replies`.
"""

import asyncio
import itertools
import os
import secrets
import select
from collections.abc import Callable, Collection

from ...core.protocol import Json, jsontext
from ...core.telemetry import log
from ..jsonrpc import id_text, reply_in
from .lines import LineReader, Unread

Response = asyncio.Future[Json | None]
"""The whole message. It is empty if it cannot be read, and `None` if the peer is gone."""

_CHUNK = 1 << 16
_BACKLOG = 256 << 10  # bytes for a peer that does not read. Past it, lines that may add to them wait.
_READ_AHEAD = 16 << 20  # bytes of lines that wait. Some hosts read nothing until their own write is through.
# Small enough for a peer that reads an id as a float or in 32 bits, and unlike the numbers in its log lines.
_FIRST_IDS = range(100_000, 500_000)


class Peer(asyncio.ReadTransport):
    def __init__(self, reading: int, writing: int, limit: int) -> None:
        super().__init__()
        self._loop, self._reading, self._writing = asyncio.get_running_loop(), reading, writing
        self._lines, self._unsent = LineReader(limit), bytearray()
        self._unread = asyncio.StreamReader(_READ_AHEAD // 2)  # It pauses its transport at twice its limit.
        self._unread.set_transport(self)
        self._ids = itertools.count(secrets.choice(_FIRST_IDS))
        self._id_type: type[int | str] = int  # as the other side writes them, which this one is known to take
        self._waiting: dict[str, Response] = {}
        self._deaf = self._silent = self._closed = False
        self.ended, self.flushed = asyncio.Event(), asyncio.Event()
        self.flushed.set()
        if not os.isatty(writing):  # A terminal is shared with the shell.
            os.set_blocking(writing, False)

    def listen(self, on_line: Callable[[bytes | Unread], None], outlets: Collection["Peer"]) -> None:
        """`outlets` are those to whom a line may cause a write."""
        self.resume_reading()
        self._listening = asyncio.create_task(self._hand_over(on_line, outlets))

    def tell(self, message: Json) -> None:
        """Each message is written anew: some peers take a carriage return for a line end, or stop at a bad byte."""
        if not self._deaf:
            self._unsent += jsontext.dumps({"jsonrpc": "2.0", **message}) + b"\n"
            if self.flushed.is_set():
                self._flush()

    def respond(self, id: object, reply: Json) -> None:
        self.tell({"id": id, **reply})

    def request(self, message: Json) -> tuple[int | str, Response]:
        """Send it under a new id."""
        if self.ended.is_set() or self._deaf:
            raise BrokenPipeError
        if "id" in message:
            self._id_type = str if isinstance(message["id"], str) else int
        id = self._id_type(next(self._ids))

        def over(response: Response) -> None:
            del self._waiting[id_text(id)]
            if response.cancelled():
                self.tell({"method": "notifications/cancelled", "params": {"requestId": id}})

        self.tell({**message, "id": id})
        response = self._waiting[id_text(id)] = self._loop.create_future()
        response.add_done_callback(over)
        return id, response

    async def reply_to(self, message: Json) -> Json | None:
        """Empty if it is unusable, and `None` if the peer is gone."""
        _, response = self.request(message)
        received = await response
        return None if received is None else reply_in(received)

    def resolve(self, id: object, response: Json | None) -> None:
        waiting = self._waiting.get(id_text(id))
        if waiting and not waiting.done():
            waiting.set_result(response)

    async def until_it_has_room(self) -> None:
        if len(self._unsent) > _BACKLOG:
            await self.flushed.wait()

    def pause_reading(self) -> None:
        self._loop.remove_reader(self._reading)

    def resume_reading(self) -> None:
        if not self._silent:
            self._loop.add_reader(self._reading, self._read)

    def read_the_rest(self) -> None:
        """It is done once its last words are read, though another process may keep its pipe open."""
        self.resume_reading()
        self._loop.call_later(1, self._stop_reading)

    def end(self) -> None:
        """Nothing more is taken from it."""
        self._stop_reading()
        self._listening.cancel()
        self.ended.set()
        for id in self._waiting:
            self.resolve(id, None)

    async def hung_up(self) -> None:
        """Returns once nobody is left who could read what it is told."""
        errors = select.poll()
        errors.register(self._writing, 0)
        while not any(events & (select.POLLERR | select.POLLHUP) for _, events in errors.poll(0)):
            await asyncio.sleep(0.5)

    def close_output(self) -> None:
        if not self._closed:
            self._closed = True
            self._stop_writing()
            os.close(self._writing)

    async def _hand_over(self, on_line: Callable[[bytes | Unread], None], outlets: Collection["Peer"]) -> None:
        while chunk := await self._unread.read(_CHUNK):
            for line in self._lines.feed(chunk):
                for outlet in outlets:
                    await outlet.until_it_has_room()
                try:
                    on_line(line)
                except Exception as error:
                    log.error("A line was dropped, as it failed with %s.", type(error).__name__)
                await asyncio.sleep(0)  # What this line writes counts, and goes out, before the next one's.
        self.end()

    def _read(self) -> None:
        try:
            chunk = os.read(self._reading, _CHUNK)
        except BlockingIOError:
            return
        except OSError:
            chunk = b""
        if chunk:
            self._unread.feed_data(chunk)
        else:
            self._stop_reading()

    def _stop_reading(self) -> None:
        if not self._silent:
            self._silent = True
            self.pause_reading()
            self._unread.feed_data(b"\n")  # Its last line may have no end.
            self._unread.feed_eof()

    def _flush(self) -> None:
        try:
            del self._unsent[: os.write(self._writing, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._stop_writing()
            self.read_the_rest()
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
