"""`Guard.once` beside the idempotency utility of AWS Lambda Powertools, on one Redis."""

import asyncio
import itertools
import os
import warnings
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import redis
from aws_lambda_powertools.utilities.idempotency import IdempotencyConfig, idempotent_function
from aws_lambda_powertools.utilities.idempotency.persistence.cache import CachePersistenceLayer

from mrtr_state import Guard

from .flows import stores
from .timing import Race, race, table

RESULT = {"receipt": "x" * 150}
CALLERS = 64


def calls_by_command(admin: redis.Redis) -> Counter[str]:
    counts = admin.info("commandstats")
    return Counter({name.removeprefix("cmdstat_"): each["calls"] for name, each in counts.items()})


async def on_tasks(work: Callable[[], Awaitable[None]], each: int) -> None:
    async def caller() -> None:
        for _ in range(each):
            await work()

    await asyncio.gather(*(caller() for _ in range(CALLERS)))


def on_threads(threads: ThreadPoolExecutor, work: Callable[[], None], each: int) -> None:
    def caller() -> None:
        for _ in range(each):
            work()

    for future in [threads.submit(caller) for _ in range(CALLERS)]:
        future.result()


def figures(result: Race, calls: int = 1) -> list[str]:
    times = [f"{result.microseconds(name) / calls:.0f} µs" for name in ("once", "Powertools")]
    return [*times, f"{result.ratio('Powertools', 'once'):.2f}"]


async def run(quick: bool) -> None:
    warnings.filterwarnings("ignore", module="aws_lambda_powertools")
    warnings.filterwarnings("ignore", "Couldn't determine the remaining time")
    with stores() as (urls, admin):
        guard, keys = Guard(keys=os.urandom(32), store=urls["Redis"], audience="bench"), itertools.count(1)
        layer = CachePersistenceLayer(client=redis.from_url(urls["Redis"], decode_responses=True))
        config = IdempotencyConfig(event_key_jmespath="key", payload_validation_jmespath="cents")

        @idempotent_function(data_keyword_argument="order", persistence_store=layer, config=config)
        def theirs(order: Any) -> Any:
            return RESULT

        async def action() -> Any:
            return RESULT

        async def once(key: Callable[[], str]) -> None:
            assert await guard.once(key(), action, arguments={"cents": 100}) == RESULT

        def powertools(key: Callable[[], str]) -> None:
            assert theirs(order={"key": key(), "cents": 100}) == RESULT

        def new_key() -> str:
            return str(next(keys))

        async def count_trips(ours: Callable[[], Awaitable[None]], peer: Callable[[], None], calls: int) -> list[str]:
            """For each call: our scripts, our `INFO`s, and Powertools' commands."""
            before = calls_by_command(admin)
            await ours()
            between = calls_by_command(admin)
            peer()
            by_us, by_peer = between - before, calls_by_command(admin) - between
            scripts = by_us["eval"] + by_us["evalsha"]
            infos = by_us["info"] - 1  # One is the count's own.
            commands = by_peer["get"] + by_peer["set"] + by_peer["del"]
            assert 0 < scripts <= commands
            assert infos <= max(2, calls / 4)  # Callers that wait together share theirs.
            return [f"{count / calls:.2g}" for count in (scripts, infos, commands)]

        rows = []
        for case, key in {"new key": new_key, "replay": lambda: "0"}.items():
            ours, peer = partial(once, key), partial(powertools, key)
            result = await race({"once": ours, "Powertools": peer}, rounds=2 if quick else 200, repeats=20)
            rows.append([case, *await count_trips(ours, peer, 1), *figures(result)])

        with ThreadPoolExecutor(CALLERS) as threads:
            each = 2 if quick else 10
            ours = partial(on_tasks, partial(once, new_key), each)
            peer = partial(on_threads, threads, partial(powertools, new_key), each)
            result = await race({"once": ours, "Powertools": peer}, rounds=2 if quick else 30, repeats=1)
            case, calls = f"new keys, {CALLERS} callers beside {CALLERS} threads", CALLERS * each
            rows.append([case, *await count_trips(ours, peer, calls), *figures(result, calls)])
        await guard.aclose()
    header = ["case", "scripts", "INFOs", "Powertools' trips", "time", "Powertools' time", "multiple of its speed"]
    table("Guard.once on Redis, for each call", header, rows)
