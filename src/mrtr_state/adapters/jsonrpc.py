"""Reading a request so that the server, whatever its parser, acts on what the guard judged."""

import json
import math
from typing import Any

from ..core.protocol import ASKING_METHODS, CAPABILITIES, VERSION, Json, jsontext
from ..core.protocol.limits import MIB
from ..endpoint import LISTEN
from ..tasks.wire import OLDER_TASK_METHODS, TASK_METHODS

JUDGED = (*ASKING_METHODS, *TASK_METHODS, *OLDER_TASK_METHODS)
PARSE_ERROR = -32700
INVALID_REQUEST = -32600
REQUEST_BYTES = 16 * MIB
RESPONSE_BYTES = 32 * MIB  # of a JSON body, of one event, or of one line

_DEPTH = 200  # Past the guard's own limit, so that a flow gets `too_large`, and within the interpreter's.


class Malformed(Exception):
    """Its text holds nothing of the message."""

    def __init__(self, text: str, code: int = INVALID_REQUEST) -> None:
        super().__init__(text)
        self.code = code


def envelope(id: object, reply: Json) -> bytes:
    return jsontext.dumps({"jsonrpc": "2.0", "id": id, **reply})


def reply_in(message: Json) -> Json:
    """Empty unless `message` is a well-formed response."""
    match message:
        case {"method": _} | {"result": _, "error": dict()}:
            return {}
        case {"result": dict(result)}:
            return {"result": result}
        case {"error": {"code": int(), "message": str()} as error}:
            return {"error": error}
    return {}


def is_response(message: Json) -> bool:
    """Well-formed or not. A log line in JSON may have an id too, and is none."""
    if "method" in message or "id" not in message:
        return False
    return any(name in message for name in ("jsonrpc", "result", "error"))


def id_text(id: object) -> str:
    """To compare ids by. Some peers give 7 back as 7.0, or as "7"."""
    return str(int(id) if isinstance(id, float) and id.is_integer() else id)


def read_loosely(data: bytes) -> object:
    """`None` unless it is JSON. A byte order mark is skipped, and a byte that is not UTF-8 becomes U+FFFD."""
    try:
        return jsontext.loads(data.decode("utf-8-sig", "replace").encode())
    except (ValueError, RecursionError):
        return None


def from_server(data: bytes) -> Json:
    """Empty unless it is a JSON object."""
    message = read_loosely(data)
    return message if isinstance(message, dict) else {}


def _folded(name: str) -> str:
    """Go and .NET can match keys in any letter case, and some parsers ignore `_` and `-`."""
    return name.strip().upper().casefold().replace("_", "").replace("-", "")


def _spellings(*names: str) -> dict[str, str]:
    return {_folded(name): name for name in names}


_ENVELOPE = _spellings("jsonrpc", "id", "method", "params", "result", "error")
_PARAMS = _spellings("name", "uri", "taskId", "arguments", "requestState", "inputResponses", "_meta")
_META = _spellings(VERSION, CAPABILITIES)
_METHODS = _spellings(*JUDGED, LISTEN)


def _object(pairs: list[tuple[str, Any]]) -> Json:
    members = dict(pairs)
    if len(members) != len(pairs):
        raise ValueError
    return members


def _finite(text: str) -> float:
    if not math.isfinite(value := jsontext.number(text)):
        raise ValueError
    return value


_decode = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite).decode


def parse(body: bytes) -> Json:
    """One JSON-RPC message that has only one reading. Raises `Malformed` otherwise."""
    try:
        message = _decode(body.decode("utf-8-sig"))
        _check_values(message, _DEPTH)
    except (ValueError, RecursionError):
        text = (
            f"The message must be JSON in UTF-8, at most {_DEPTH} deep, without repeated keys, NaN or lone surrogates."
        )
        raise Malformed(text, PARSE_ERROR) from None
    if not isinstance(message, dict):
        raise Malformed("The message must be one JSON-RPC message, not a batch.")
    _check_spelling(message, _ENVELOPE)
    method = message.get("method", "")
    if (
        message.get("jsonrpc") != "2.0"
        or not isinstance(method, str)
        or not (method.isascii() and method.isprintable())
    ):
        raise Malformed("The message must be a JSON-RPC 2.0 message.")
    _check_spelling([method], _METHODS)
    if method in JUDGED:
        if type(message.get("id")) not in (str, int):
            raise Malformed(f"{method} needs an id: a string or an integer.")
        if isinstance(params := message.get("params"), dict):
            _check_spelling(params, _PARAMS)
            if isinstance(meta := params.get("_meta"), dict):
                _check_spelling(meta, _META)
    return message


def _check_values(value: object, room: int) -> None:
    if isinstance(value, str):
        if not value.isascii():
            value.encode()  # Parsers differ on what a lone surrogate becomes.
    elif isinstance(value, (dict, list)):
        if not room:
            raise ValueError
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_values(item, room - 1)


def _check_spelling(names: Any, spellings: dict[str, str]) -> None:
    for name in names:
        if (right := spellings.get(_folded(name), name)) != name:
            raise Malformed(f"Write {right} in exactly that spelling.")
