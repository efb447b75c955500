"""Server-sent events, read from chunks that an ASGI app pushes. Event ids are dropped, so nothing can resume."""

from collections.abc import Iterator

from ..jsonrpc import RESPONSE_BYTES

PING = b": ping\n\n"


class Broken(Exception):
    """The upstream's response cannot be used. The message holds nothing of it."""


def event(data: bytes) -> bytes:
    return b"event: message\n" + b"".join(b"data: %s\n" % line for line in data.split(b"\n")) + b"\n"


class EventReader:
    def __init__(self, limit: int = RESPONSE_BYTES) -> None:
        self._limit = limit
        self._line = bytearray()
        self._data = bytearray()
        self._after_return = False
        self._first_line = True

    def feed(self, chunk: bytes) -> Iterator[bytes | None]:
        """The data of each event that `chunk` completes, and `None` for each comment."""
        for piece in chunk.splitlines(keepends=True):
            ends_split_crlf, self._after_return = self._after_return and piece == b"\n", piece.endswith(b"\r")
            if ends_split_crlf:
                continue
            self._line += piece.rstrip(b"\r\n")
            if len(self._line) + len(self._data) > self._limit:
                raise Broken("an event is too large")
            if piece.endswith((b"\r", b"\n")):
                yield from self._end_line()

    def _end_line(self) -> Iterator[bytes | None]:
        line = self._line.removeprefix(b"\xef\xbb\xbf") if self._first_line else self._line
        self._line, self._first_line = bytearray(), False
        name, _, value = line.partition(b":")
        if name == b"data":
            self._data += value.removeprefix(b" ") + b"\n"
        elif not line and self._data:
            data, self._data = bytes(self._data[:-1]), bytearray()
            yield data
        elif line and not name:
            yield None
