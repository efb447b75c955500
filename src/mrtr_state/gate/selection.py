"""The command line's rule for `Policy.confirm` and `Policy.approve`."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from ..core.protocol import Call


@dataclass(frozen=True)
class Selection:
    """Tools by globs on their names, in any letter case, and by their annotations. Arguments play no part."""

    patterns: tuple[str, ...]
    destructive: bool

    def __call__(self, call: Call) -> bool:
        return (self.destructive and call.destructive) or any(matches(call.name, each) for each in self.patterns)


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name.strip().lower(), pattern.strip().lower())
