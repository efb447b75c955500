"""The command line's rule for `Policy.confirm`."""

from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ..protocol import Call


@dataclass(frozen=True)
class Selection:
    """Tools by globs on their names, in any letter case, and by their annotations. Arguments play no part."""

    patterns: tuple[str, ...]
    destructive: bool

    def __call__(self, call: Call) -> bool:
        return (self.destructive and call.destructive) or any(_matches(call.name, each) for each in self.patterns)

    def unmatched(self, names: Collection[str]) -> list[str]:
        return [pattern for pattern in self.patterns if not any(_matches(name, pattern) for name in names)]


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name.strip().lower(), pattern.strip().lower())
