"""A server with no SDK and no manners, that has tasks. With a port it serves HTTP, and without one stdio.

Its tool `pay` asks `questions` times, and then writes a line to `effects` in the folder `SCENE`. It ignores a
cancellation, and numbers its tasks from 1. A file `orders` in that folder tells it what else to do.
"""

import json
import os
import sys
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

SCENE = Path(os.environ["SCENE"])
FORM = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
QUESTION = {"method": "elicitation/create", "params": {"message": "Sure?", "requestedSchema": FORM}}
tasks, standing = {}, {"restarts": 0}


def error(code, message, data=None):
    return {"error": {"code": code, "message": message, "data": data}}


def says(text):
    return {"resultType": "complete", "content": [{"type": "text", "text": text}]}


def act(effect):
    with open(SCENE / "effects", "a") as effects:
        effects.write(f"{effect}\n")


def run(arguments, answered, answer):
    """The result, or `None` to ask."""
    if answer and answer.get("content", {}).get("sure") is False:
        return says("Not paid.")
    if answered == 1 and arguments.get("holds"):
        act("hold")
    if answered < arguments.get("questions", 0):
        return None
    act("pay")
    return says(f"Paid {arguments.get('order', '')}")


def account(task):
    shown = {"taskId": task["id"], "createdAt": task["created"], "ttlMs": task["ttlMs"]}
    task["ttlMs"] = task["arguments"].get("later_ttlMs", task["ttlMs"])
    if task["result"]:
        return shown | {"status": "completed", "result": task["result"]}
    return shown | {"status": "input_required", "inputRequests": {f"q{task['answered']}": QUESTION}}


def call(params):
    arguments, answer = params["arguments"], params.get("inputResponses", {}).get("sure")
    if "ttlMs" in arguments:
        created = datetime(2027, 1, 1, tzinfo=UTC) + timedelta(minutes=standing["restarts"])
        task = {"id": str(len(tasks) + 1), "created": created.isoformat(), "arguments": arguments, "answered": 0}
        tasks[task["id"]] = task = task | {"ttlMs": arguments["ttlMs"], "result": run(arguments, 0, None)}
        return {"result": account(task) | {"resultType": "task", "status": "working", "inputRequests": None}}
    answered = int(params.get("requestState", 0)) + 1 if answer else 0
    if result := run(arguments, answered, answer):
        return {"result": result}
    if answered and arguments.get("needs_sampling"):
        return error(-32021, "Missing capability", {"requiredCapabilities": {"sampling": {}}})
    return {
        "result": {"resultType": "input_required", "inputRequests": {"sure": QUESTION}, "requestState": str(answered)}
    }


def about_a_task(method, task, params):
    if method == "tasks/update" and (answer := params["inputResponses"].get(f"q{task['answered']}")):
        task["answered"] += 1
        task["result"] = run(task["arguments"], task["answered"], answer)
    return {"result": {"tasks/get": account(task), "tasks/result": task["result"]}.get(method, {})}


def serve(method, params):
    """The HTTP status and the reply."""
    if (orders := SCENE / "orders").exists():
        standing.update(json.loads(orders.read_text()))
        orders.unlink()
    if standing.pop("restart", None):
        standing["restarts"] += 1
        tasks.clear()
    if method == "tools/call" and (rejection := standing.pop("reject", None)):
        return rejection[0], error(rejection[1], "Correct the request.")
    if method == "tasks/update" and standing.pop("lose an answer", None):
        return 200, error(-32603, "It broke.")
    if method == "tools/call":
        return 200, call(params)
    if method == "tools/list":
        annotations = {"destructiveHint": standing.get("destructive", False)}
        return 200, {"result": {"tools": [{"name": "pay", "inputSchema": {}, "annotations": annotations}]}}
    if method == "tasks/list":
        return 200, {"result": {"tasks": [*map(account, tasks.values()), {"taskId": "of 2025"}]}}
    if task := tasks.get(params.get("taskId")):
        return 200, about_a_task(method, task, params)
    return 200, error(-32602, "Task not found")


def answer(line):
    message = json.loads(line)
    status, reply = serve(message["method"], message.get("params", {}))
    return status, json.dumps({"jsonrpc": "2.0", "id": message.get("id"), **reply}).encode()


class Http(BaseHTTPRequestHandler):
    def do_POST(self):
        status, body = answer(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    if "--port" in sys.argv:
        HTTPServer(("127.0.0.1", int(sys.argv[-1])), Http).serve_forever()
    for line in sys.stdin:
        os.write(1, answer(line)[1] + b"\n")
