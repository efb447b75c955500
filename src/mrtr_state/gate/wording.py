"""The gate's questions. Arguments are a stranger's text, which must neither forge nor hide a part of one."""

import json

from ..core.protocol import Call
from .window import PreviousCall

CUT_OFF = "An earlier try of this call was cut off, and may have run."

_CHARACTERS = 500  # of one value
_ARGUMENTS = 40
_INVISIBLE = frozenset("\u034f\u115f\u1160\u2800\u3164\uffa0")  # Unicode counts these as printable.


def default_question(call: Call) -> str:
    declared = ((call.tool or {}).get("inputSchema") or {}).get("properties") or {}
    names = sorted(call.arguments, key=lambda name: name not in declared)  # Made-up ones cannot push these out.
    lines = [f"{_shown(name)}: {_shown(call.arguments[name])}" for name in names[:_ARGUMENTS]]
    lines += [f"[{len(names) - _ARGUMENTS} more arguments are not shown]"] if len(names) > _ARGUMENTS else []
    return "\n".join([f"Run the tool {_shown(call.name)}{' with these arguments' * bool(lines)}?", *lines])


def repeat_notice(previous: PreviousCall) -> str:
    seconds = round(previous.seconds_ago)
    ago = f"{seconds} second{'s' * (seconds != 1)} ago"
    if previous.became_task:
        return f"The same call started a task {ago}."
    if previous.is_unfinished:
        return f"The same call stopped at a question {ago}, and a part of it may have run."
    if previous.succeeded:
        return f"The same call already ran {ago}."
    return f"The same call failed or was cut off {ago}, and may have run."


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    shown = "".join(
        each if each.isprintable() and each not in _INVISIBLE else json.dumps(each)[1:-1].replace("\x7f", "\\u007f")
        for each in text[:_CHARACTERS]
    )
    return shown if len(text) <= _CHARACTERS else f"{shown} [cut: {len(text) - _CHARACTERS} more characters]"
