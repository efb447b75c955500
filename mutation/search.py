"""Finds the mutants that tests kill. Most of a run would go to the survivors, so many mutants are tried at once.

A mutant counts as killed only if a test passes without it, and fails with it alone. Two that hide each other both
survive, so the score is a lower bound.
"""

import functools
import time
from collections.abc import Iterator, Mapping, Sequence

import pytest

from .mutants import Mutant
from .trial import Trials

_USUAL = 2  # seconds for one test among others. One that takes longer is tried again by itself.
_LONGEST = 60


class Search:
    def __init__(self, trials: Trials, reached: Mapping[pytest.Item, set[Mutant]]) -> None:
        """`reached` has, for each test, the mutants whose line it runs."""
        self._trials, self._reached = trials, reached
        self._patience = functools.cache(self._measure_patience)

    def kills(self) -> Iterator[Mutant]:
        for group in _apart(sorted(set().union(*self._reached.values()))):
            yield from self._of_a_group(list(self._reached), group)

    def _of_a_group(self, tests: Sequence[pytest.Item], group: list[Mutant]) -> Iterator[Mutant]:
        while tests := [test for test in tests if not self._reached[test].isdisjoint(group)]:
            passed = self._trials.run(tests, group, _USUAL).passed
            if passed == len(tests):
                return
            failed, *tests = tests[passed:]
            suspects = [mutant for mutant in group if mutant in self._reached[failed]]
            if not self._kills(failed, suspects):
                continue
            culprits = list(self._culprits(failed, suspects))
            yield from culprits
            group = [mutant for mutant in group if mutant not in culprits]
            if not culprits:  # Some fail only together, and would fail the next test too. They tend to be neighbours.
                yield from self._of_a_group([failed, *tests], group[1::2])
                tests, group = [failed, *tests], group[::2]

    def _culprits(self, test: pytest.Item, suspects: list[Mutant]) -> Iterator[Mutant]:
        """The test is taken to fail with all of them. With a single one, it has been seen to."""
        if len(suspects) == 1:
            yield suspects[0]
            return
        middle = len(suspects) // 2
        first, second = suspects[:middle], suspects[middle:]
        if first_fails := self._kills(test, first):
            yield from self._culprits(test, first)
        goes_without_a_trial = not first_fails and len(second) > 1
        if goes_without_a_trial or self._kills(test, second):
            yield from self._culprits(test, second)

    def _kills(self, test: pytest.Item, mutants: list[Mutant]) -> bool:
        if (seconds := self._patience(test)) is None:
            return False
        trial = self._trials.run([test], mutants, seconds)
        if trial.ran_out_of_time and len(mutants) == 1:  # The machine may only have been busy.
            trial = self._trials.run([test], mutants, 4 * seconds)
        return not trial.passed

    def _measure_patience(self, test: pytest.Item) -> float | None:
        """How long to wait for it."""
        began = time.monotonic()
        if not self._trials.run([test], [], _LONGEST).passed:
            print(f"{test.nodeid} is left out, since it fails without a mutant.", flush=True)
            return None
        return 0.2 + 3 * (time.monotonic() - began)


def _apart(mutants: Sequence[Mutant]) -> list[list[Mutant]]:
    """In few groups, none of which has two mutants on one line. They come, and stay, in the order of their files."""
    groups: list[list[Mutant]] = []
    for mutant in mutants:
        for group in groups:
            if (group[-1].file, group[-1].last_line) < (mutant.file, mutant.first_line):
                group.append(mutant)
                break
        else:
            groups.append([mutant])
    return groups
