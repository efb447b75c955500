"""Each target takes any bytes, and asserts a property. Any exception that escapes is a finding."""

import asyncio
import contextlib
import json
import logging
from decimal import Decimal
from typing import Any

import jsonschema_rs

from examples.rig.wire import Json, Reply, accept, request
from mrtr_state import Call, Guard, InvalidState, Refused, Sealer, validate_responses
from mrtr_state.adapters import jsonrpc
from mrtr_state.adapters.asgi import GuardMiddleware
from mrtr_state.adapters.asgi.events import EventReader
from mrtr_state.adapters.stdio.lines import LineReader, Unread
from mrtr_state.core.protocol import jsontext
from mrtr_state.core.tokens.canonical import canonical
from mrtr_state.core.validation.schemas import BadQuestion
from mrtr_state.stores import MemoryStore

from .forms import forms
from .journals import journals

logging.disable()
wait = asyncio.new_event_loop().run_until_complete

KEY, CALL = bytes(32), Call("tools/call", "book", {"idempotency_key": "k"})
QUESTION = {"result": {"resultType": "input_required", "requestState": "SECRET"}}


async def asks(call: Call) -> Json:
    assert call.state is None, "A handler ran for a token that was not issued."
    return QUESTION


def spliced(original: bytes, data: bytes) -> bytes:
    """The first two bytes say where the rest goes in, and how much it replaces."""
    at, length = (data + bytes(2))[:2]
    at = at * len(original) // 255
    return original[:at] + data[2:] + original[at + length :]


SEALER = Sealer(KEY, ttl=1e6)
GUARDS = [Guard(keys=KEY, store="memory://", ttl=1e6, backend=backend) for backend in ("sealed", "opaque")]
ISSUED = [*(Reply(wait(guard.handle(CALL, asks))).token for guard in GUARDS), SEALER.seal("state", CALL)]


def tokens(data: bytes) -> None:
    """Only the issued spelling opens."""
    which = sum(data[:1]) % 3
    token = spliced(ISSUED[which].encode(), data[1:]).decode("latin-1")
    try:
        SEALER.open(token, CALL)
        assert token == ISSUED[2]
    except InvalidState:
        assert token != ISSUED[2]
    if token != ISSUED[which]:
        call = Call(CALL.method, CALL.name, CALL.arguments, token=token)
        assert Reply(wait(GUARDS[which % 2].handle(call, asks))).reason == "invalid_request_state"


def records(data: bytes) -> None:
    """A changed record neither replays nor lets its key run again."""

    async def play() -> None:
        store, runs = MemoryStore(), []

        async def action() -> None:
            runs.append(1)

        guard = Guard(keys=KEY, store=store)
        await guard.once("k", action)
        ((id, row),) = store._rows.items()
        await store.swap(id, row.version, row.version, changed := spliced(row.data, data), 60)
        try:
            await guard.once("k", action)
            assert changed == row.data
        except Refused as refused:
            assert (refused.reason, changed != row.data) == ("outcome_unknown", True)
        assert runs == [1]

    wait(play())


def _exact(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _exact(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_exact(each) for each in value]
    return ("boolean", value) if isinstance(value, bool) else value


def arguments(data: bytes) -> None:
    """Two values with one canonical form are equal, also to a reader with exact decimals."""
    try:
        one, other = jsontext.loads(data)
        forms = canonical(one), canonical(other)
        exact = _exact(json.loads(data.decode(), parse_float=Decimal, parse_constant=str))
    except (ValueError, TypeError, ArithmeticError, RecursionError, Refused):
        return
    if data.lstrip().startswith(b"["):
        assert forms[0] != forms[1] or exact[0] == exact[1]
        assert forms[0] == canonical(dict(reversed(one.items())) if isinstance(one, dict) else one)


def answers(data: bytes) -> None:
    """For any question and answer: a clean answer satisfies its schema, and stays as it is when judged again."""
    try:
        question, answer, tool = json.loads(data)
    except (ValueError, TypeError, RecursionError):
        return
    tool = tool if isinstance(tool, dict) else None
    try:
        clean, reasons = validate_responses({"q": question}, {"q": answer, "unasked": answer}, input_schema=tool)
    except BadQuestion:
        return
    assert [*clean, *reasons] == ["q"]
    if clean:
        assert validate_responses({"q": question}, clean, input_schema=tool).answers == clean
    if question["method"] == "elicitation/create" and "content" in clean.get("q", ()):
        if "default" in (schema := jsontext.dumps(question["params"]["requestedSchema"]).decode()):
            return  # A form takes back its own default, whatever its rules.
        assert jsonschema_rs.validator_for(schema, validate_formats=True, offline=True).is_valid(clean["q"]["content"])


def through_the_middleware(body: bytes, headers: Json, kind: bytes, chunks: list[bytes]) -> tuple[list[bytes], bytes]:
    """What the app got, and what the client got."""
    forwarded, sent, unread = [], [], [{"type": "http.request", "body": body}]

    async def app(scope: Any, receive: Any, send: Any) -> None:
        forwarded.append((await receive())["body"])
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]})
        for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    async def receive() -> Any:
        return unread.pop() if unread else await asyncio.Future()

    async def send(message: Any) -> None:
        sent.append(message)

    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": "POST", "path": "/mcp", "headers": raw}
    wait(GuardMiddleware(app, Guard(audience="fuzz"), anonymous=True)(scope, receive, send))
    assert [message["type"] for message in sent].count("http.response.start") == 1
    return forwarded, b"".join(message.get("body", b"") for message in sent)


def bodies(data: bytes) -> None:
    """No reader, however loose about letter case, finds a client's state or answers in what is forwarded."""

    def loosely(pairs: list[tuple[str, Any]]) -> Json:
        return {name.casefold(): value for name, value in pairs}

    for headers in (request("tools/call", {"name": "book"}, None)[1], {"content-type": "application/json"}):
        for body in through_the_middleware(data, headers, b"application/json", [])[0]:
            message = json.loads(body, object_pairs_hook=loosely)
            if str(message.get("method")).casefold() == "tools/call":
                assert not {"requeststate", "inputresponses"} & set(message["params"])


def streams(data: bytes) -> None:
    """Chunking changes no event, and the client gets one reply, in which a question's state is sealed."""
    size, data = sum(data[:1]) + 1, data[1:]
    chunks, reader = [data[at : at + size] for at in range(0, len(data), size)], EventReader()
    assert [each for chunk in chunks for each in reader.feed(chunk)] == list(EventReader().feed(data))
    body, headers = request("tools/call", {"name": "book", "inputResponses": {"q": accept()}}, None)
    kind = b"application/json" if size == 256 else b"text/event-stream"
    received = through_the_middleware(json.dumps(body | {"id": 1}).encode(), headers, kind, chunks)[1]
    *before, last = map(json.loads, [received] if received[:1] == b"{" else filter(None, EventReader().feed(received)))
    assert last["id"] == 1 and not any("result" in message for message in before)
    if Reply(last).result.get("resultType") == "input_required":
        assert Reply(last).token != "SECRET"


def lines(data: bytes) -> None:
    """Chunking changes no line, and what `wrap` would forward is one line with one reading."""
    size, data = sum(data[:1]) + 1, data[1:]
    reader = LineReader(300)
    read = [line for at in range(0, len(data), size) for line in reader.feed(data[at : at + size])]
    assert read == list(LineReader(300).feed(data))
    for line in read:
        unread = line if isinstance(line, Unread) else Unread.of(line)
        assert isinstance(unread.id, str | int | None) and unread.is_response in (True, False)
        if isinstance(line, bytes):
            jsonrpc.reply_in(jsonrpc.from_server(line))
            with contextlib.suppress(jsonrpc.Malformed):
                (forwarded,) = jsontext.dumps(message := jsonrpc.parse(line)).splitlines()
                assert json.loads(forwarded) == message and unread.id in (None, message.get("id"))


_ALL = (tokens, records, arguments, answers, bodies, streams, lines, journals, forms)
TARGETS = {target.__name__: target for target in _ALL}
