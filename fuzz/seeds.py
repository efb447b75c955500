"""Valid inputs to start from, and words that a mutation would never hit upon."""

import json

from examples.rig.wire import accept, request

_FIELDS = {
    "n": {"type": "integer", "minimum": 1},
    "r": {"type": "string", "oneOf": [{"const": "a", "title": "A"}]},
    "m": {"type": "array", "items": {"enum": ["a", "b"]}},
    "e": {"type": "string", "format": "email"},
    "b": {"$ref": "#/properties/n"},
}
_FORM = {"message": "?", "requestedSchema": {"type": "object", "properties": _FIELDS, "required": ["n"]}}
_TOOL = {"properties": {"n": {"anyOf": [{"$ref": "#/$defs/n"}, {"type": "null"}]}}, "$defs": {"n": {"maximum": 8}}}
_SAMPLE = {"role": "user", "model": "m", "content": [{"type": "text", "text": "t"}]}
_LEG = {"name": "book", "arguments": {"a": 1.5}, "requestState": "x", "inputResponses": {"q": accept(n=1)}}


def _texts(*values: object) -> list[bytes]:
    return [json.dumps(value).encode() for value in values]


SEEDS = {
    "tokens": [b"\x00\x00\x00", b"\x01\x05\x01=", b"\x02\xff\x00\n"],
    "records": [b"\x00\x00\x00", b"\x00\x09\x01x"],
    "arguments": [b'[{"a":1,"b":[true,"1"]},{"b":[true,"1"],"a":1.0}]', b"[9007199254740993,9007199254740992.0]"],
    "answers": _texts(
        [{"method": "elicitation/create", "params": _FORM}, accept(n=2.0, r="a", m=["a"], e="", b=None), _TOOL],
        [{"method": "elicitation/create", "params": {"message": "?", "mode": "url"}}, {"action": "cancel"}, None],
        [{"method": "sampling/createMessage", "params": {}}, _SAMPLE, None],
        [{"method": "roots/list"}, {"roots": [{"uri": "file:///a"}]}, None],
    ),
    "bodies": _texts(request("tools/call", _LEG, None)[0], {"jsonrpc": "2.0", "method": "ping", "id": 1}),
    "lines": [
        b'\x07{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a"}}\r\n\n{"id":"b","result":{}}\n',
        b'\x40{"result":{"text":"' + b"x" * 300 + b'"},"jsonrpc":"2.0","id":2}\n',
    ],
    "journals": [bytes(range(0, 256, 5)), b"\xf8\x02\xf9\x07\x05\xfa\x07\x03\xf8\x07"],
    "forms": [b"decision=approve&token=TOKEN", b"decision=deny&reason=Too+much%0D%0A%C3%A9&token=TOKEN"],
    "streams": [
        b'\x05: hi\r\n\r\ndata: {"method":"notifications/progress"}\n\nid: 1\ndata: {"id":1,\ndata: "result":{}}\n\n',
        b'\x09data: {"id":1,"error":{"code":1,"message":"m","data":{"reason":"x"}}}\n\n',
        b'\xff{"id":1,"result":{"resultType":"input_required","requestState":"SECRET","inputRequests":{},"_meta":{}}}',
        b'\x40data: {"id":1,"result":{"resultType":"input_required","requestState":"SECRET","isError":false}}\n\n',
    ],
}
WORDS = [
    *("null", "true", "NaN", "1e999", "-0.0", "[]", "{}", '""', "\\ud800", "\\u0000", "\u017f", "\ufeff", "data:"),
    *(f'"{word}":' for word in ("$ref", "$id", "$schema", "anyOf", "allOf", "not", "enum", "const", "pattern", "type")),
    *(f'"{word}":' for word in ("properties", "required", "items", "additionalProperties", "result", "method", "id")),
    *('"#"', '"number"', '"boolean"', '"object"', '"idempotency_key":', '"Name":', '"_meta":'),
]
