"""What durable steps cost: beside DBOS and bare writes, a receipt, SQLite's shared commits, and a long handler."""

import asyncio
import itertools
import os
import sqlite3
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import Any

import psycopg
import sqlalchemy as sa
from dbos import DBOS, SetWorkflowID

from examples.rig.wire import Json
from mrtr_state import Call, Flow, Guard, interactive
from mrtr_state.stores import MemoryStore, SQLiteStore
from tests.postgres import Postgres

from .timing import race, table

_keys = map(str, itertools.count())


async def work(number: int) -> int:
    return number


@interactive(resume=True)
async def ours(flow: Flow, steps: int) -> int:
    return sum([await flow.ensure(str(number), work, number) for number in range(steps)])


their_step = DBOS.step()(work)


@DBOS.workflow()
async def theirs(steps: int) -> int:
    return sum([await their_step(number) for number in range(steps)])


async def keyed(guard: Guard, fn: Callable[[], Awaitable[object]]) -> object:
    async def handler(call: Call) -> Json:
        return {"result": {"value": await fn()}}

    return (await guard.handle(Call("tools/call", "work", {"idempotency_key": next(_keys)}), handler))["result"][
        "value"
    ]


async def beside_dbos(name: str, url: str, db: Any, rounds: int) -> list[list[object]]:
    """`db` is a plain connection that commits each statement."""
    guard, rows = Guard(keys=os.urandom(32), store=url, audience="bench"), []
    DBOS(config={"name": "bench", "system_database_url": url.replace("state.db", "dbos.db"), "log_level": "ERROR"})
    DBOS.launch()
    db.execute("CREATE TABLE bare (id text PRIMARY KEY, step integer)")
    for steps in (3, 10):

        async def guarded(steps: int = steps) -> None:
            assert await keyed(guard, partial(ours, steps)) == sum(range(steps))

        async def workflow(steps: int = steps) -> None:
            with SetWorkflowID(next(_keys)):
                assert await theirs(steps) == sum(range(steps))

        def writes(steps: int = steps) -> None:
            db.execute(f"INSERT INTO bare VALUES ('{(key := next(_keys))}', 0)")
            for step in range(steps + 1):
                db.execute(f"UPDATE bare SET step = {step + 1} WHERE id = '{key}'")

        times = await race({"ours": guarded, "DBOS": workflow, "bare": writes}, rounds=rounds, repeats=5)
        cells = [
            f"{times.microseconds(each) / 1000:.1f} ms ({times.ratio(each, 'ours'):.2f})"
            for each in ("ours", "DBOS", "bare")
        ]
        rows.append([name, steps, *cells])
    await guard.aclose()
    DBOS.destroy()
    return rows


async def receipt(name: str, url: str, rounds: int) -> list[object]:
    """Both run as an unclaimed step of a flow, in a thread, so that the receipt is the one difference."""
    engine, guard = sa.create_engine(url), Guard()
    with engine.begin() as db:
        db.execute(sa.text("CREATE TABLE books (n integer)"))
    insert = sa.text("INSERT INTO books VALUES (1)")

    def write(db: sa.Connection) -> int:
        return db.execute(insert).rowcount

    def own_transaction() -> int:
        with engine.begin() as db:
            return write(db)

    @interactive
    async def book(flow: Flow, with_receipt: bool) -> Json:
        return {
            "result": {
                "n": await (flow.transact("b", engine, write) if with_receipt else flow.step("b", own_transaction))
            }
        }

    async def call(with_receipt: bool) -> None:
        assert (await guard.handle(Call("tools/call", "book", {}), lambda _: book(with_receipt)))["result"]["n"] == 1

    times = await race({"with": partial(call, True), "without": partial(call, False)}, rounds=rounds, repeats=10)
    engine.dispose()
    return [
        name,
        f"{times.microseconds('without'):.0f} µs",
        f"{times.microseconds('with'):.0f} µs ({times.ratio('with', 'without'):.2f})",
    ]


async def swaps(path: str, rounds: int) -> list[list[object]]:
    store, total = SQLiteStore(path), 128

    async def callers(count: int) -> None:
        async def caller() -> None:
            for _ in range(total // count):
                assert await store.swap(os.urandom(32).hex(), None, bytes(16), bytes(400), 600) is True

        await asyncio.gather(*(caller() for _ in range(count)))

    times = await race({str(count): partial(callers, count) for count in (1, 64)}, rounds=rounds, repeats=1)
    await store.aclose()
    return [
        [count, f"{total / times.microseconds(count) * 1e6:,.0f}/s ({times.ratio('1', count):.1f})"]
        for count in ("1", "64")
    ]


class Counting(MemoryStore):
    written = writes = 0

    async def swap(self, id: str, expected: Any, version: bytes, data: bytes, *args: Any, **kwargs: Any) -> Any:
        self.written, self.writes = self.written + len(data), self.writes + 1
        return await super().swap(id, expected, version, data, *args, **kwargs)


async def a_result() -> str:
    return "x" * 200


@interactive(resume=True)
async def with_results(flow: Flow, steps: int) -> None:
    for number in range(steps):
        await flow.step(f"step {number}", a_result)


async def long_handler(steps: int) -> list[object]:
    guard = Guard(store=(store := Counting()))
    await keyed(guard, partial(with_results, steps))
    await guard.aclose()  # It waits for the removal of the segments.
    assert steps + 2 <= store.writes <= 1.05 * steps + 2
    counts = [store.writes, f"{store.written / 1000:,.0f} KB"]
    times = await race({"": partial(keyed, guard, partial(with_results, steps))}, rounds=3, repeats=1)
    return [steps, *counts, f"{times.microseconds('') / 1000:,.1f} ms"]


async def run(quick: bool) -> None:
    rounds = 2 if quick else 40
    table(
        "A long handler, on the memory store",
        ["steps", "writes", "bytes written", "time"],
        [await long_handler(n) for n in (20, 200, 2000, *([] if quick else [20_000]))],
    )
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres:
        table("SQLite swaps", ["callers", "swaps a second"], await swaps(f"{folder}/swaps.db", rounds))
        urls = {
            "PostgreSQL": postgres.ready().dsn.replace("postgresql", "postgresql+psycopg"),
            "SQLite": f"sqlite:///{folder}/books.db",
        }
        table(
            "A transaction",
            ["database", "in a step", "by transact"],
            [await receipt(*each, rounds) for each in urls.items()],
        )
        with psycopg.connect(postgres.dsn, autocommit=True) as db:
            rows = await beside_dbos("PostgreSQL", postgres.dsn, db, rounds)
        with closing(sqlite3.connect(f"{folder}/bare.db", isolation_level=None)) as file:
            file.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            rows += await beside_dbos("SQLite", f"sqlite:///{folder}/state.db", file, rounds)
    table("A keyed call of checkpointed steps", ["database", "steps", "mrtr-state", "DBOS", "n + 2 bare writes"], rows)
