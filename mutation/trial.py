"""Some tests under some mutants, in a process that is forked for them."""

import gc
import itertools
import multiprocessing
import os
import resource
import signal
import tempfile
from collections.abc import Sequence
from types import FunctionType
from typing import NamedTuple

import pytest

from .mutants import Mutant, code_with

_MEMORY = 4 << 30


class Trial(NamedTuple):
    passed: int
    """How many tests did, before the first that failed."""
    ran_out_of_time: bool


class Trials:
    """Made once the tests have imported the source."""

    def __init__(self, config: pytest.Config) -> None:
        config.pluginmanager.register(_StopAtAFailure())
        functions = (each for each in gc.get_objects() if type(each) is FunctionType)
        self._functions = {(each.__code__.co_filename, each.__code__.co_qualname): each for each in functions}
        self._passed = multiprocessing.RawValue("i")
        gc.freeze()

    def run(self, tests: Sequence[pytest.Item], mutants: Sequence[Mutant], seconds_each: float) -> Trial:
        by_function = itertools.groupby(mutants, lambda mutant: (mutant.file, mutant.function))
        codes = [code_with(tuple(of_one)) for _, of_one in by_function]
        self._passed.value = 0
        with tempfile.TemporaryDirectory() as folder:
            if pid := os.fork():
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                return Trial(self._passed.value, ran_out_of_time=status == -signal.SIGALRM)
            try:
                _confine(folder)
                for code in codes:
                    self._functions[code.co_filename, code.co_qualname].__code__ = code
                for test, following in zip(tests, [*tests[1:], None], strict=True):
                    signal.setitimer(signal.ITIMER_REAL, seconds_each)
                    test.config.hook.pytest_runtest_protocol(item=test, nextitem=following)
                    self._passed.value += 1
            finally:
                os._exit(0)


def _confine(folder: str) -> None:
    os.environ["PYTEST_DEBUG_TEMPROOT"] = folder
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))


class _StopAtAFailure:
    """Its report would take longer than the test."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if call.excinfo:
            os._exit(1)
