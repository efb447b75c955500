"""Which tests can notice which mutants, by one run under coverage."""

import os
import subprocess
import sys
from array import array
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import coverage

from .mutants import Mutant


def reached_by_each(tests: list[str], mutants: list[Mutant], folder: Path) -> dict[str, Sequence[int]]:
    """For each test's id, the numbers of the mutants whose line it runs."""
    config, data = folder / "coverage.ini", coverage.CoverageData(folder.resolve() / "lines")
    config.write_text(f"[run]\ndata_file = {data.base_filename()}\n")
    measure = ["--cov=mrtr_state", f"--cov-config={config}", "--cov-context=test", "--cov-report="]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *measure, *tests], check=True)
    data.read()
    contexts = {file: data.contexts_by_lineno(os.path.abspath(file)) for file in {each.file for each in mutants}}
    reached = defaultdict(lambda: array("I"))
    for number, mutant in enumerate(mutants):
        lines = range(mutant.first_line, mutant.last_line + 1)
        for test in {each.rpartition("|")[0] for line in lines for each in contexts[mutant.file].get(line, ())}:
            reached[test].append(number)
    return dict(reached)
