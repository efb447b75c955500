"""`Guard.once` beside the idempotency utility of AWS Lambda Powertools, on one Redis."""

import itertools
import os
import warnings
from typing import Any

import redis
from aws_lambda_powertools.utilities.idempotency import IdempotencyConfig, idempotent_function
from aws_lambda_powertools.utilities.idempotency.persistence.cache import CachePersistenceLayer

from mrtr_state import Guard

from .flows import scripts_run, stores
from .timing import race, table

RESULT = {"receipt": "x" * 150}


def commands_run(admin: redis.Redis) -> int:
    counts = admin.info("commandstats")
    return sum(counts.get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("get", "set", "del"))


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

        rows = []
        for case, key in {"new key": lambda: str(next(keys)), "replay": lambda: "0"}.items():

            async def once(key: Any = key) -> None:
                assert await guard.once(key(), action, arguments={"cents": 100}) == RESULT

            async def powertools(key: Any = key) -> None:
                assert theirs(order={"key": key(), "cents": 100}) == RESULT

            result = await race({"once": once, "Powertools": powertools}, rounds=2 if quick else 200, repeats=20)
            trips = []
            for work, count in [(once, scripts_run), (powertools, commands_run)]:
                before = count(admin)
                await work()
                trips.append(count(admin) - before)
            assert 0 < trips[0] <= trips[1]
            times = [f"{result.microseconds(name):.0f} µs" for name in ("once", "Powertools")]
            rows.append([case, *trips, *times, f"{result.ratio('once', 'Powertools'):.2f}"])
        await guard.aclose()
    table("Guard.once on Redis", ["case", "trips", "Powertools' trips", "time", "Powertools' time", "ratio"], rows)
