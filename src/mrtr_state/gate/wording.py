"""The gate's questions. Arguments are a stranger's text, which must neither forge nor hide a part of one."""

import json
import unicodedata

from ..core.protocol import Call
from .window import PreviousCall

CUT_OFF = "An earlier try of this call was cut off, and may have run."
DISMISSED = "Nobody answered its question: the client dismissed it, failed, or could not show it."
USE_APPROVALS = "With `mrtr-state wrap --approve` or Policy(approve=...), a person can decide on any client."

_CHARACTERS = 500  # of one value
_ARGUMENTS = 40
_COLUMNS = 72
_CONTINUED = "    "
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


def in_short_lines(question: str) -> str:
    """A host may cut a line at its terminal's width. What continues one is indented, so it cannot pass for another."""
    return "\n".join(piece for line in question.split("\n") for piece in _pieces(line))


def _pieces(line: str) -> list[str]:
    """It breaks after a space where it can, and drops nothing."""
    pieces, start, columns, after_space = [], 0, 0, 0
    for at, character in enumerate(line):
        columns += _width(character)
        if columns > _COLUMNS:
            end = after_space if after_space > (start + at) // 2 else at
            pieces.append(line[start:end])
            start, columns = end, len(_CONTINUED) + sum(map(_width, line[end : at + 1]))
        if character == " ":
            after_space = at + 1
    first, *rest = [*pieces, line[start:]]
    return [first, *(_CONTINUED + piece for piece in rest)]


def _width(character: str) -> int:
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    shown = "".join(
        each if each.isprintable() and each not in _INVISIBLE else json.dumps(each)[1:-1].replace("\x7f", "\\u007f")
        for each in text[:_CHARACTERS]
    )
    return shown if len(text) <= _CHARACTERS else f"{shown} [cut: {len(text) - _CHARACTERS} more characters]"
