"""A stranger's text and values as HTML. Nothing in them is hidden, and the style sheet sets them apart from ours."""

import itertools
import re
from html import escape

from markupsafe import Markup

from ...core.protocol import jsontext

_LEVELS = 5  # Below these, a value is shown as JSON: a phone has no room to indent it.
# Unicode counts these as printable, though they show nothing: fillers, blanks and variation selectors.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U00016fe4\U0001d159\U000e0100-\U000e01ef]"
)
_TAB = '<span class="tab">\t</span>'
_LINE_BREAK = '<span class="break"></span>\n'


def name(text: str) -> Markup:
    """Within a line of ours, which it cannot end."""
    return Markup(f'<code class="name">{_line(text)}</code>' if text else '<span class="none">no name</span>')


def block(text: str) -> Markup:
    lines = _LINE_BREAK.join(map(_line, text.split("\n")))
    return Markup(f'<div class="text">{lines}</div>' if text else '<span class="none">empty text</span>')


def value(shown: object, level: int = 0) -> Markup:
    if isinstance(shown, str):
        return block(shown)
    if isinstance(shown, dict) and shown and level < _LEVELS:
        rows = (f"<dt>{name(key)}</dt><dd>{value(each, level + 1)}</dd>" for key, each in shown.items())
        return Markup(f"<dl>{''.join(rows)}</dl>")
    if isinstance(shown, list) and shown and level < _LEVELS:
        items = (f"<li>{value(each, level + 1)}</li>" for each in shown)
        return Markup(f"<ol>{''.join(items)}</ol>")
    return Markup(f'<code class="json">{_line(jsontext.dumps(shown).decode())}</code>')


def _line(text: str) -> str:
    words = text.rstrip(" ")
    shown = _TAB.join(map(_visible, words.split("\t")))
    return shown if words == text else f'{shown}<span class="spaces">{text[len(words) :]}</span>'


def _visible(text: str) -> str:
    if _shows(text):
        return escape(text)
    runs = itertools.groupby(text, _shows)
    return "".join(escape("".join(run)) if shows else _code_points("".join(run)) for shows, run in runs)


def _shows(text: str) -> bool:
    return text.isprintable() and not _BLANK.search(text)


def _code_points(text: str) -> str:
    return f"<mark>{' '.join(f'U+{ord(each):04X}' for each in text)}</mark>"
