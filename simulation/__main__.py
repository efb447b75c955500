"""`python -m simulation`: plays histories on all cores, and prints what it reached and what broke."""

import argparse
import contextlib
import itertools
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from functools import partial
from pathlib import Path

from examples.rig import processes

from . import plans, tally
from .batches import Player, Report
from .settings import FAILING_FLOWS, KEYED_TASKS, REAL_QUEUE, VIRTUAL, every_pair

Batch = Callable[[], Report]


def main() -> None:
    options = _parser().parse_args()
    began = time.time()
    with contextlib.ExitStack() as stack:
        player = Player(_redis_url(stack) if options.queue else "", needs_a_repeat=options.repeat)
        batches = _single_faults(player, options) if options.pairs else _random_histories(player, options)
        report = _run(batches, options.jobs, stop_at_failure=options.first)

    for account in sorted(report.failures.values(), key=len)[: options.show]:
        print(f"\nFAILED: {account}")
    for account in report.unrepeated[: options.show]:
        print(f"\nFAILED ONCE, and not again: {account}")
    print(f"\n{tally.table(report.cells)}\n")
    print(", ".join(f"{outcome} {count}" for outcome, count in report.outcomes.most_common()))
    print(f"{report.histories} histories in {time.time() - began:.0f} s, {len(report.failures)} kinds of failure")
    holes = tally.holes(report.cells) if options.no_holes else []
    if holes:
        print(f"No history reached {holes}.")
    sys.exit(1 if report.failures or holes else 0)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m simulation")
    add = parser.add_argument
    add("--seconds", type=float, default=600, help="how long to play random histories (default: %(default)s)")
    add("--seed", type=int, default=random.randrange(10**12), help="of the first history; the others count up")
    add("--count", type=int, help="how many random histories to play at most")
    add("--pairs", action="store_true", help="in place of those, every pair of settings with every single fault")
    add("--every", type=int, default=1, metavar="N", help="with --pairs, only every Nth fault")
    add("--queue", action="store_true", help="tasks in FastMCP's real queue, on Redis and the real clock")
    add("--repeat", action="store_true", help="print a failure that does not come again, but do not exit with 1")
    add("--no-holes", action="store_true", help="fail if a cell of the table of moves is not reached")
    add("--first", action="store_true", help="stop at the first failure")
    add("--show", type=int, default=3, metavar="N", help="how many failures to print (default: %(default)s)")
    add("--jobs", type=int, default=os.cpu_count(), metavar="N", help="processes (default: one for each core)")
    return parser


def _redis_url(stack: contextlib.ExitStack) -> str:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    return f"redis://127.0.0.1:{stack.enter_context(processes.redis(folder)).ready().port}"


def _single_faults(player: Player, options: argparse.Namespace) -> Iterator[Batch]:
    if options.queue:
        yield from (partial(player.each_single_fault, settings, slice(None)) for settings in KEYED_TASKS)
        yield player.unnoticed_crashes
    else:
        yield from (partial(player.each_failure, settings) for settings in FAILING_FLOWS)
        yield player.around_the_table
    for number, settings in enumerate(every_pair(REAL_QUEUE if options.queue else VIRTUAL)):
        yield partial(player.each_single_fault, settings, slice(number % options.every, None, options.every))


def _random_histories(player: Player, options: argparse.Namespace) -> Iterator[Batch]:
    print(f"From seed {options.seed}", flush=True)
    deadline = time.time() + options.seconds
    draw = partial(plans.at_random, options=REAL_QUEUE if options.queue else VIRTUAL)
    end = options.seed + (options.count or 10**12)
    size = 48 if options.queue else 100
    for first in range(options.seed, end, size):
        if time.time() >= deadline:
            return
        yield partial(player.at_random, range(first, min(first + size, end)), draw, deadline)


def _run(batches: Iterator[Batch], jobs: int, *, stop_at_failure: bool) -> Report:
    report = Report()
    with ProcessPoolExecutor(jobs) as pool:
        running = {pool.submit(batch) for batch in itertools.islice(batches, jobs)}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for job in done:
                report.add(job.result())
            if not (stop_at_failure and report.failures):
                running |= {pool.submit(batch) for batch in itertools.islice(batches, len(done))}
    return report


if __name__ == "__main__":
    main()
