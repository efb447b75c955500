"""A stdio server that does one thing at a time, with the quirks that follow its first argument.

That argument is a file, in which each request is a line: its method, or the name of its tool.
"""

import json
import sys
import time

QUIRKS = sys.argv[2:]
LOOK = {"name": "look", "annotations": {"readOnlyHint": True}}
FORM = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
SUBSCRIPTION = "io.modelcontextprotocol/subscriptionId"


def note(effect):
    with open(sys.argv[1], "a") as effects:
        effects.write(f"{effect}\n")


def write(data):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def tell(**message):
    text = json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False)
    if "logs replies" in QUIRKS:
        write(f"Sending {text}\n".encode())
    write(text.encode("latin-1" if "latin-1" in QUIRKS else "utf-8-sig" if "bom" in QUIRKS else "utf-8") + b"\n")


def listing(cursor):
    if "ends with an empty cursor" in QUIRKS:
        return {"tools": [LOOK], "nextCursor": ""}
    if "repeats its cursor" in QUIRKS:
        return {"tools": [LOOK], "nextCursor": "0"}
    if "goes on after an empty cursor" in QUIRKS and cursor is None:
        return {"tools": None, "nextCursor": ""}
    return {"tools": [LOOK]}


def run(arguments, meta):
    for _ in range(arguments.get("logs", 0)):
        write(b"x" * 999 + b"\n")
        print("y" * 999, file=sys.stderr, flush=True)
    time.sleep(arguments.get("seconds", 0))
    for _ in range(arguments.get("reports", 0)):
        tell(method="notifications/progress", params={"progressToken": meta["progressToken"], "progress": 1})
    if method := arguments.get("asks"):
        tell(id=arguments["under"], method=method, params=FORM)
        return sys.stdin.readline()
    return "café" + "." * arguments.get("size", 0)


def serve(id, method, params):
    note(params.get("name", method))
    if method == "subscriptions/listen":
        tell(method="notifications/subscriptions/acknowledged", params={"_meta": {SUBSCRIPTION: id}})
        if params.get("briefly"):
            tell(method="notifications/cancelled", params={"requestId": id})
    elif "raw" in params:
        write(params["raw"].replace("ID", json.dumps(id)).encode() + b"\n")
    elif method == "tools/call":
        text = run(params.get("arguments", {}), params.get("_meta"))
        tell(id=id, result={"content": [{"type": "text", "text": text}]})
    else:
        results = {"initialize": {"protocolVersion": "2025-11-25"}, "tools/list": listing(params.get("cursor"))}
        tell(id=id, result=results.get(method, {"id": id, "text": run(params, None)}))


for text in sys.stdin:
    message = json.loads(text)
    id = message.get("id")
    if "logs requests" in QUIRKS:
        write(f"Received {text}".encode() + json.dumps({"level": "info", "id": id}).encode() + b"\n")
    if message.get("method") == "notifications/cancelled":
        tell(method="heard of it", params=message["params"])
    elif "int32" in QUIRKS and not (isinstance(id, int) and 0 <= id < 1 << 31):
        continue
    elif id is not None and "method" in message:
        id = float(id) if "floats" in QUIRKS else str(id) if "strings" in QUIRKS else id
        serve(id, message["method"], message.get("params", {}))
if "tidies up" in QUIRKS:
    time.sleep(2.5)
    note("tidied")
    print("Goodbye.", file=sys.stderr)
    sys.exit(3)
