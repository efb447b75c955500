"""Lines from a stream of bytes, within a limit."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ...core.protocol import jsontext

_EDGE = 256
_ID = rb'"id"\s*:\s*(-?(?:0|[1-9]\d{0,18})|"[ !#-\[\]-~]{0,128}")\s*'
_FIRST = re.compile(rb'\s*\{\s*(?:"(?:jsonrpc|method)"\s*:\s*"[^"\\]*"\s*,\s*)*' + _ID + rb"[,}]")
_LAST = re.compile(rb",\s*" + _ID + rb'(?:,\s*"jsonrpc"\s*:\s*"2.0"\s*)?\}\s*\Z')
_KIND = re.compile(rb'"(method|params|result|error)"\s*:')


class Unread(NamedTuple):
    """The two ends of a line that cannot be used. They often say who waits for it."""

    head: bytes
    tail: bytes

    @classmethod
    def of(cls, line: bytes | bytearray) -> "Unread":
        return cls(bytes(line[:_EDGE]), bytes(line[-_EDGE:]))

    @property
    def id(self) -> str | int | None:
        found = _FIRST.match(self.head) or _LAST.search(self.tail)
        return jsontext.loads(found[1]) if found else None

    @property
    def is_response(self) -> bool:
        return bool((kind := _KIND.search(self.head)) and kind[1] in (b"result", b"error"))


class LineReader:
    def __init__(self, limit: int) -> None:
        self._limit, self._line = limit, bytearray()
        self._too_long: Unread | None = None

    def feed(self, chunk: bytes) -> Iterator[bytes | Unread]:
        """Each line that `chunk` completes, but for blank ones. A line past the limit is not held."""
        *whole, rest = chunk.split(b"\n")
        for piece in whole:
            self._add(piece)
            line, self._line, self._too_long = self._too_long or bytes(self._line), bytearray(), None
            if isinstance(line, Unread) or (line and not line.isspace()):
                yield line
        self._add(rest)

    def _add(self, piece: bytes) -> None:
        if self._too_long:
            self._too_long = Unread(self._too_long.head, (self._too_long.tail + piece)[-_EDGE:])
            return
        self._line += piece
        if len(self._line) > self._limit:
            self._too_long, self._line = Unread.of(self._line), bytearray()
