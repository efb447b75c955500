"""Contenders take turns in short rounds, so that the machine's noise falls on all alike."""

import inspect
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any


class Race:
    def __init__(self, rounds: Mapping[str, list[float]]) -> None:
        self._rounds = rounds

    def microseconds(self, name: str) -> float:
        return statistics.median(self._rounds[name]) * 1e6

    def ratio(self, name: str, base: str) -> float:
        """The median, over all rounds, of one's time divided by the other's in that round."""
        return statistics.median(a / b for a, b in zip(self._rounds[name], self._rounds[base], strict=True))


async def race(contenders: Mapping[str, Callable[[], Any]], *, rounds: int, repeats: int) -> Race:
    """The first tenth of the rounds is a warm-up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order, shuffle = list(contenders), random.Random(0).shuffle
    for _ in range(rounds):
        shuffle(order)
        for name in order:
            work, start = contenders[name], time.perf_counter()
            if inspect.iscoroutinefunction(work):
                for _ in range(repeats):
                    await work()
            else:
                for _ in range(repeats):
                    work()
            times[name].append((time.perf_counter() - start) / repeats)
    return Race({name: each[rounds // 10 :] for name, each in times.items()})


def table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    print(f"\n{title}\n")
    for cells in (header, ["---"] * len(header), *rows):
        row(cells)


def row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
