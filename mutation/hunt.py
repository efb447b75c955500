"""A plugin that takes the place of pytest's own loop, and shares the tests out among processes."""

import multiprocessing
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest

from .mutants import Mutant
from .search import Search
from .trial import Trials

_AT_ONCE = 50  # tests in one trial


class Hunt:
    def __init__(self, mutants: list[Mutant], reached: Mapping[str, Sequence[int]], killed: Path, jobs: int) -> None:
        """Each kill is added to the file `killed`."""
        self._mutants, self._reached, self._killed, self._jobs = mutants, reached, killed, jobs
        self._numbers = {mutant: number for number, mutant in enumerate(mutants)}
        self._is_killed = multiprocessing.RawArray("b", len(mutants))

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        """The narrowest tests come first, as they tend to be quick."""
        tests = [test for test in session.items if test.nodeid in self._reached]
        tests.sort(key=lambda test: len(self._reached[test.nodeid]))
        batches = [tests[first : first + _AT_ONCE] for first in range(0, len(tests), _AT_ONCE)]
        fork = multiprocessing.get_context("fork").Process
        jobs = [fork(target=self._try, args=(batches[job :: self._jobs], session)) for job in range(self._jobs)]
        for job in jobs:
            job.start()
        for job in jobs:
            job.join()
            assert job.exitcode == 0
        return True

    def _try(self, batches: list[list[pytest.Item]], session: pytest.Session) -> None:
        trials = Trials(session.config)
        for count, tests in enumerate(batches, 1):
            for mutant in Search(trials, {test: self._living_under(test) for test in tests}).kills():
                self._is_killed[self._numbers[mutant]] = True
                with self._killed.open("a") as file:
                    file.write(f"{mutant}\n")
            alive = len(self._mutants) - sum(self._is_killed)
            print(f"{count} of {len(batches)} batches of tests, {alive} mutants alive", flush=True)

    def _living_under(self, test: pytest.Item) -> set[Mutant]:
        return {self._mutants[number] for number in self._reached[test.nodeid] if not self._is_killed[number]}
