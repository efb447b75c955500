"""`python -m mutation`: tries each mutant of the core, the gate and approvals on each test that runs its line."""

import argparse
import importlib
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from .hunt import Hunt
from .mutants import Mutant, mutants_of
from .reach import reached_by_each

PACKAGES = ("core", "gate", "approvals")
TESTS = [
    "tests/unit",
    "--ignore=tests/unit/stores",  # Some cramp every SQLite file, that of the coverage too.
    *(f"tests/integration/approvals/page/test_{name}.py" for name in ("http", "loopback", "opening", "quoting")),
]
"""Those that run the library in their own process, where the mutants are."""
RESULTS = Path("mutants")
KILLED, SURVIVORS = RESULTS / "killed.txt", RESULTS / "survivors.txt"


def main() -> None:
    options = _parser().parse_args()
    RESULTS.mkdir(exist_ok=True)
    if not (options.go_on and KILLED.exists()):
        KILLED.write_text("")
    files = [str(file) for package in PACKAGES for file in Path("src/mrtr_state", package).rglob("*.py")]
    with ProcessPoolExecutor(options.jobs) as pool:  # This process stays small, since it is forked so often.
        mutants = sorted({mutant for of_a_file in pool.map(mutants_of, files) for mutant in of_a_file})
        living = _not_killed(mutants)
        reached = pool.submit(reached_by_each, options.tests, living, RESULTS).result()
    for file in files:
        module = file.removeprefix("src/").removesuffix(".py").removesuffix("/__init__")
        importlib.import_module(module.replace("/", "."))
    hunt = Hunt(living, reached, KILLED, options.jobs)
    if pytest.main(["-qs", "--timeout=0", *options.tests], plugins=[hunt]):
        raise SystemExit("The run did not come to its end. Continue it with --go-on.")
    _report(mutants, _not_killed(mutants))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m mutation")
    add = parser.add_argument
    add("tests", nargs="*", default=TESTS, metavar="TEST", help="default: all that can see a mutant")
    add("--go-on", action="store_true", help="keep the kills of the last run, and try only the other mutants")
    add("--jobs", type=int, default=os.cpu_count(), metavar="N", help="processes (default: one for each core)")
    return parser


def _not_killed(mutants: list[Mutant]) -> list[Mutant]:
    killed = set(KILLED.read_text().splitlines())
    return [mutant for mutant in mutants if str(mutant) not in killed]


def _report(mutants: list[Mutant], survivors: list[Mutant]) -> None:
    SURVIVORS.write_text("".join(f"{mutant}\n" for mutant in survivors))
    tried, survived = Counter(map(_package, mutants)), Counter(map(_package, survivors))
    for package in PACKAGES:
        killed = tried[package] - survived[package]
        print(f"{package}: {killed} of {tried[package]} killed, {killed / tried[package]:.1%}")
    print(f"The survivors are in {SURVIVORS}.")


def _package(mutant: Mutant) -> str:
    return Path(mutant.file).parts[2]


if __name__ == "__main__":
    main()
