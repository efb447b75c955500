"""A stdio server with no SDK and no manners. Each effect is a line in the file that is its first argument."""

import json
import os
import signal
import sys
import threading
import time

FORM = {"message": "How many?", "requestedSchema": {"type": "object", "properties": {"n": {"type": "integer"}}}}
answers = {}


def write(message):
    os.write(1, json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def call(id, name, arguments):
    if name == "ask":
        write({"id": "q", "method": "elicitation/create", "params": FORM})
        while "q" not in answers:
            time.sleep(0.01)
        if "error" in (answer := answers.pop("q")):
            return write({"id": id, "error": answer["error"]})
        arguments = answer["result"]
    with open(sys.argv[1], "a") as effects:
        effects.write(f"{name}\n")
    if name == "die":
        os._exit(7)
    os.write(1, b"Shredding..." + b"\n" * (name != "glued"))
    time.sleep(arguments.get("seconds", 0))
    text = "x" * (33 << 20) if name == "huge" else json.dumps([arguments, [*filter(lambda n: "MRTR" in n, os.environ)]])
    text += "x" * arguments.get("padding", 0)
    sys.stdout.write(
        json.dumps({"result": {"content": [{"type": "text", "text": text}]}, "jsonrpc": "2.0", "id": id}) + "\n"
    )
    sys.stdout.flush()


stubborn = "stubborn" in sys.argv
if stubborn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
for message in map(json.loads, sys.stdin):
    id, method, params = message.get("id"), message.get("method"), message.get("params", {})
    if method == "tools/call":
        threading.Thread(target=call, args=(id, params["name"], params.get("arguments", {})), daemon=True).start()
    elif method == "notifications/cancelled":
        write({"method": "heard of it"})
    elif method is None:
        answers[id] = message
    elif id is not None:
        results = {"initialize": {"protocolVersion": "2025-11-25"}, "tools/list": {"tools": [{"name": "shred"}]}}
        write({"id": id, "result": results.get(method, {})})
time.sleep(600 * stubborn)
