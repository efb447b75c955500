"""The command line's rule for `Policy.confirm` and `Policy.approve`."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ..core.protocol import Call

_ALIAS = re.compile(r"\A__[0-9a-f]{12}_")  # FastMCP runs an app's tool under its name with this before it, too.


@dataclass(frozen=True)
class Selection:
    """Tools by globs on their names, in any letter case, and by their annotations. Arguments play no part."""

    patterns: tuple[str, ...]
    destructive: bool

    def __call__(self, call: Call) -> bool:
        names = {call.name, _ALIAS.sub("", call.name)}
        is_named = any(matches(name, each) for name in names for each in self.patterns)
        return is_named or (self.destructive and call.destructive)


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name.strip().lower(), pattern.strip().lower())
