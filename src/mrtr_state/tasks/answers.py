"""What a client sees of a task's questions, and what becomes of its answers. There is no I/O here but `check`."""

import dataclasses
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from ..core.policy import Policy
from ..core.protocol import Call, Effect, Json
from ..core.questions import Asking, receive, refuse
from ..core.validation.answers import check_questions, with_reason
from .state import TaskState

_CLOSED = 256
_NOT_STOPPED = "The task was asked to stop, and has not. It still waits for this answer."


def open_questions(task: Json) -> Json:
    requests = task.get("inputRequests") if task.get("status") == "input_required" else None
    return requests if isinstance(requests, dict) else {}


def shown(state: TaskState, task: Json) -> Json:
    """The server's account of a task, as the client gets it. A key that stayed open would be answered again."""
    bare = {name: value for name, value in task.items() if name != "inputRequests"}
    if state.gave_up:
        return {name: value for name, value in bare.items() if name != "error"} | {
            "status": "completed",
            "result": state.gave_up,
        }
    if not (requests := open_questions(task)):
        return task
    left = {}
    for key, request in requests.items():
        if key in state.again:
            left[state.again[key][0]] = with_reason(request, state.again[key][1])
        elif key not in state.held and key not in state.closed:
            left[state.key_prefix + key] = request
    return {**bare, "inputRequests": left} if left else {**bare, "status": "working"}


def is_whole(state: TaskState, task: Json) -> bool:
    """Whether the held answers are all that the server still wants, as when it has withdrawn a question."""
    wanted = open_questions(task).keys() - set(state.closed)
    return bool(wanted) and wanted <= state.held.keys()


def cancelled(state: TaskState) -> Json:
    """The changes to the state when its owner asks it to stop. From then on, no earlier answer goes to the server."""
    again = state.again | _under_new_keys(state.held)
    return {"withheld": (*state.withheld, *state.won), "won": {}, "held": {}, "again": again}


def reopened(state: TaskState, keys: Collection[str]) -> Json:
    """The changes to the state when the server goes on, and still waits for these answers that were withheld."""
    return {
        "again": state.again | _under_new_keys(keys),
        "closed": tuple(key for key in state.closed if key not in keys),
        "withheld": tuple(key for key in state.withheld if key not in keys),
        "yeses": (),
    }


def _under_new_keys(keys: Collection[str]) -> dict[str, tuple[str, str]]:
    return {key: (_new_key(), _NOT_STOPPED) for key in keys}


def is_a_late_no(state: TaskState, responses: Mapping[str, Any]) -> bool:
    """Whether they say no to a question that has its yes. To acknowledge that would hide that the yes stands."""
    return any(_is_no(responses.get(key)) for key in state.yeses)


def _is_no(answer: object) -> bool:
    match answer:
        case {"action": "decline" | "cancel"}:
            return True
        case {"content": dict(content)}:
            return any(value is False for value in content.values())
    return False


def _new_key() -> str:
    return f"mrtr-state-{secrets.token_hex(12)}"


async def judged(state: TaskState, requests: Json, responses: Any, call: Call, policy: Policy, *, later: bool) -> Json:
    """The changes to the state. With `later`, the task's worker runs `check`, and says when the count starts anew."""
    unsent = {key: answer for key, answer in state.won.items() if key in requests}
    requests = {key: request for key, request in requests.items() if key not in state.closed}
    held = {key: answer for key, answer in state.held.items() if key in requests}
    again = {key: alias for key, alias in state.again.items() if key in requests}
    names = {key: again[key][0] if key in again else state.key_prefix + key for key in requests if key not in held}
    fresh = {key: responses[name] for key, name in names.items() if name in responses}
    if state.gave_up or not (fresh or (held and not names)):
        return {}
    answered = {key: request for key, request in requests.items() if key in held or key in fresh}
    check_questions(answered)
    # `check` judges a set together, and an answer that has gone to the server cannot be called back.
    whole, tries = len(answered) == len(requests), state.tries if later or held or again else 0
    rules = policy if whole and not later else dataclasses.replace(policy, check=None)
    asking = await receive(call, rules, Asking(answered, held, tries), fresh)
    if refused := asking.dead_end():
        ending = refuse(call, refused, Effect.UNKNOWN)
        assert ending.reply
        return {"gave_up": {"resultType": "complete", **ending.reply["result"]}, "held": {}, "again": {}}
    again = {key: alias for key, alias in again.items() if key not in fresh}
    again |= {key: (_new_key(), reason) for key, reason in asking.reasons.items()}
    if asking.reasons or not whole:
        return {"held": asking.kept, "again": again, "tries": asking.tries}
    closed = (*state.closed[-_CLOSED:], *asking.kept)
    yeses = tuple(names[key] for key, answer in fresh.items() if not _is_no(answer))
    won = unsent | asking.kept
    return {"held": {}, "again": {}, "tries": asking.tries, "won": won, "closed": closed, "yeses": yeses}
