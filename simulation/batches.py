"""The work of one process of the runner: many histories, and a report on them."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from . import plans
from .history import History, Verdict, play, play_here, without_threads_or_logs
from .loop import Loop
from .settings import Settings
from .tally import counting_cells

_AT_ONCE = 12  # histories on the real clock, which mostly wait


@dataclass
class Report:
    histories: int = 0
    cells: Counter[tuple[str, str]] = field(default_factory=Counter)
    outcomes: Counter[str] = field(default_factory=Counter)
    failures: dict[str, str] = field(default_factory=dict)
    """The shortest account of each kind of failure."""
    unrepeated: list[str] = field(default_factory=list)
    """Accounts of failures that did not come again."""

    def add(self, other: "Report") -> None:
        self.histories += other.histories
        self.cells += other.cells
        self.outcomes += other.outcomes
        self.unrepeated += other.unrepeated
        for kind, account in other.failures.items():
            self.failures[kind] = min(self.failures.get(kind, account), account, key=len)


class Player:
    """With the URL of a Redis server, it plays histories that have FastMCP's queue, on the real clock."""

    def __init__(self, queue_url: str = "", *, needs_a_repeat: bool = False) -> None:
        self._queue_url, self._needs_a_repeat = queue_url, needs_a_repeat

    def each_single_fault(self, settings: Settings, share: slice) -> Report:
        (calm,) = self._play([plans.undisturbed(settings)])
        histories = [calm.history, *list(plans.with_each_single_fault(calm))[share]]
        return self._report(_numbered("single fault", histories))

    def each_failure(self, settings: Settings) -> Report:
        (calm,) = self._play([plans.undisturbed(settings)])
        return self._report(_numbered("failure", plans.with_each_failure(calm)))

    def unnoticed_crashes(self) -> Report:
        return self._report(_numbered("unnoticed crash", plans.with_an_unnoticed_crash()))

    def around_the_table(self) -> Report:
        return self._report(_numbered("corner", plans.around_the_table()))

    def at_random(self, seeds: range, draw: Callable[[int], History], deadline: float) -> Report:
        return self._report({f"seed {seed}": draw(seed) for seed in seeds if time.time() < deadline})

    def _report(self, histories: dict[str, History]) -> Report:
        report = Report(len(histories))
        with counting_cells() as report.cells:
            verdicts = self._play(histories.values())
        known = set()
        for name, verdict in zip(histories, verdicts, strict=True):
            report.outcomes.update(each.reply.outcome for each in verdict.facts.requests if each.reply)
            if verdict.broken and self._needs_a_repeat and not self._fails_again(verdict.history):
                report.unrepeated.append(f"{name}\n{verdict}")
            elif verdict.broken and _kind(verdict) not in known:
                known.add(_kind(verdict))
                shortest = verdict if self._queue_url else _shortest(verdict)
                report.failures[f"{_kind(shortest)} {shortest.history.settings}"] = f"{name}\n{shortest}"
        return report

    def _fails_again(self, history: History) -> bool:
        return any(verdict.broken for verdict in self._play([history] * 2))

    def _play(self, histories: Iterable[History]) -> list[Verdict]:
        if not self._queue_url:
            return list(map(play, histories))
        with without_threads_or_logs(), asyncio.Runner(loop_factory=lambda: Loop(virtual=False)) as runner:
            return runner.run(self._play_together(histories))

    async def _play_together(self, histories: Iterable[History]) -> list[Verdict]:
        room = asyncio.Semaphore(_AT_ONCE)

        async def one(history: History) -> Verdict:
            async with room:
                return await play_here(history, self._queue_url)

        return await asyncio.gather(*map(one, histories))


def _numbered(name: str, histories: Iterable[History]) -> dict[str, History]:
    return {f"{name} {number}": history for number, history in enumerate(histories)}


def _kind(verdict: Verdict) -> str:
    return re.sub(r"#\d+", "a request", str(verdict.broken))


def _shortest(verdict: Verdict) -> Verdict:
    for history in plans.simpler_than(verdict.history):
        simpler = play(history)
        if simpler.broken and simpler.broken.rule == verdict.broken.rule:
            return _shortest(simpler)
    return verdict
