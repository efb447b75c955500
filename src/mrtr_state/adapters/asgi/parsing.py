"""Reading a request so that the upstream, whatever its parser, acts on what the guard judged."""

import json
import math
from collections.abc import Mapping
from typing import Any

import pybase64

from ...protocol import ASKING_METHODS, MODERN, Json, jsontext
from ..params import CAPABILITIES, VERSION, name_field
from .http import media_type, rejection

PARSE_ERROR = -32700
HEADER_MISMATCH = -32020

_DEPTH = 200  # Past the guard's own limit, so that a flow gets `too_large`, and within the interpreter's.


def _folded(name: str) -> str:
    """Go and .NET can match keys in any letter case, and some parsers ignore `_` and `-`."""
    return name.strip().upper().casefold().replace("_", "").replace("-", "")


def _spellings(*names: str) -> dict[str, str]:
    return {_folded(name): name for name in names}


_ENVELOPE = _spellings("jsonrpc", "id", "method", "params", "result", "error")
_PARAMS = _spellings("name", "uri", "arguments", "requestState", "inputResponses", "_meta")
_META = _spellings(VERSION, CAPABILITIES)
_METHODS = _spellings(*ASKING_METHODS)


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


def check_encoding(headers: dict[str, str]) -> None:
    if headers.get("content-encoding", "identity").strip().lower() != "identity":
        raise rejection(415, "The body must not be compressed.")
    if media_type(headers) != "application/json":
        raise rejection(415, "The Content-Type must be application/json.")


def parse(body: bytes) -> Json:
    """One JSON-RPC message that has only one reading. Raises a `TurnedAway` otherwise."""
    try:
        message = _decode(body.decode())
        _check_values(message, _DEPTH)
    except (ValueError, RecursionError):
        text = f"The body must be JSON in UTF-8, at most {_DEPTH} deep, without repeated keys, NaN or lone surrogates."
        raise rejection(400, text, PARSE_ERROR) from None
    if not isinstance(message, dict):
        raise rejection(400, "The body must be one JSON-RPC message, not a batch.")
    _check_spelling(message, _ENVELOPE)
    method = message.get("method", "")
    if (
        message.get("jsonrpc") != "2.0"
        or not isinstance(method, str)
        or not (method.isascii() and method.isprintable())
    ):
        raise rejection(400, "The body must be a JSON-RPC 2.0 message.")
    _check_spelling([method], _METHODS)
    if method in ASKING_METHODS:
        if type(message.get("id")) not in (str, int):
            raise rejection(400, f"{method} needs an id: a string or an integer.")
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
            raise rejection(400, f"Write {right} in exactly that spelling.")


def protocol_version(message: Json, headers: Mapping[str, str]) -> str:
    """The body decides. Headers that say otherwise are refused, since a gateway may have routed by them."""
    method, params = message.get("method"), message.get("params")
    params = params if isinstance(params, dict) else {}
    meta = params.get("_meta")
    stated = meta.get(VERSION) if isinstance(meta, dict) else None
    version = headers.get("mcp-protocol-version", "2025-03-26")
    required = method in ASKING_METHODS and (stated is not None or version >= MODERN)
    expected = {"mcp-method": method}
    if method in ASKING_METHODS:
        expected["mcp-name"] = params.get(name_field(method))
    if required:
        expected["mcp-protocol-version"] = stated
    for name, value in expected.items():
        if (required or name in headers) and (name not in headers or _header_text(name, headers[name]) != value):
            raise rejection(400, f"The {name} header must match the body.", HEADER_MISMATCH, message.get("id"))
    return version


def _header_text(name: str, value: str) -> object:
    if not (name == "mcp-name" and value.startswith("=?base64?") and value.endswith("?=")):
        return value
    try:
        return pybase64.b64decode(value[9:-2], validate=True, canonical=True).decode()
    except ValueError:
        return ValueError  # equal to nothing in a body
