"""A request's body, and the headers that must agree with it."""

from collections.abc import Mapping

import pybase64

from ...core.protocol import ASKING_METHODS, MODERN, VERSION, Json
from ...core.protocol.outcomes import HEADER_MISMATCH
from ...tasks.wire import TASK_METHODS
from .. import jsonrpc
from ..params import name_field
from .http import media_type, rejection


def check_encoding(headers: dict[str, str]) -> None:
    if headers.get("content-encoding", "identity").strip().lower() != "identity":
        raise rejection(415, "The body must not be compressed.")
    if media_type(headers) != "application/json":
        raise rejection(415, "The Content-Type must be application/json.")


def parse(body: bytes) -> Json:
    try:
        return jsonrpc.parse(body)
    except jsonrpc.Malformed as malformed:
        raise rejection(400, str(malformed), malformed.code) from None


def protocol_version(message: Json, headers: Mapping[str, str], *, tasks: bool) -> str:
    """The body decides. Headers that say otherwise are refused, since a gateway may have routed by them."""
    method, params = message.get("method"), message.get("params")
    params = params if isinstance(params, dict) else {}
    meta = params.get("_meta")
    stated = meta.get(VERSION) if isinstance(meta, dict) else None
    version = headers.get("mcp-protocol-version", "2025-03-26")
    judged = method in ASKING_METHODS or (tasks and method in TASK_METHODS)
    required = judged and (stated is not None or version >= MODERN)
    expected = {"mcp-method": method}
    if judged:
        expected["mcp-name"] = params.get(name_field(str(method)))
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
