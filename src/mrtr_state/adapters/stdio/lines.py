"""Lines from a stream of bytes, within a limit, and what can be made out of one that is of no use."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ...core.protocol import Json, jsontext
from ..jsonrpc import read_loosely

_EDGE = 256
_ID = rb'"id"\s*:\s*(-?(?:0|[1-9]\d{0,18})|"[ !#-\[\]-~]{0,128}")(?:\.0)?\s*'
_OTHER = rb'"(?:jsonrpc|method)"\s*:\s*"[^"\\]*"\s*'
_FIRST = re.compile(rb"[^{]*\{\s*(?:" + _OTHER + rb",\s*)*" + _ID + rb"[,}]")
_LAST = re.compile(rb",\s*" + _ID + rb"(?:,\s*" + _OTHER + rb")*\}\s*\Z")
_KIND = re.compile(rb'"(method|params|result|error)"\s*:')
_ANY_NUMBERED = re.compile(rb'"id"\s*:\s*"?(\d+)')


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
        return _begins_as_a_response(self.head)

    @property
    def outline(self) -> Json:
        outline: Json = {} if self.id is None else {"id": self.id}
        if self.is_response:
            return outline | {"result": None}
        return outline | {"method": None} if _KIND.search(self.head) else outline


def outlines(line: bytes | Unread) -> list[Json]:
    """Each message of the line, far enough to tell its kind and its id. It is empty if neither can be told."""
    if isinstance(line, Unread):
        return [line.outline]
    match read_loosely(line):
        case dict(message):
            return [message]
        case [dict(), *_] as batch:
            return [each for each in batch if isinstance(each, dict)]
    return [Unread.of(line).outline]


def ids_of_replies(stray: bytes) -> list[str]:
    """A line that is no message may hold a reply, as after a `print` without a line end. A logged request is none."""
    has_a_message_without_method = stray.count(b'"jsonrpc"') > stray.count(b'"method"')
    if has_a_message_without_method or _begins_as_a_response(stray):
        return [id.decode() for id in _ANY_NUMBERED.findall(stray)]
    return []


def _begins_as_a_response(text: bytes) -> bool:
    kind = _KIND.search(text)
    return kind is not None and kind[1] in (b"result", b"error")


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
