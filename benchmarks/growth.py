"""How time and memory grow with ten times the work. The guard is called directly, with no HTTP."""

import asyncio
import os
import sqlite3
import tracemalloc
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial

import psutil
import redis

from examples.rig.wire import Json, accept
from mrtr_state import Call, Flow, Guard, interactive, validate_responses
from mrtr_state.testing import run as play

from .flows import stores
from .timing import race, row, table

FORM = {"message": "Note?", "requestedSchema": {"type": "object", "properties": {"note": {"type": "string"}}}}


async def flow(guard: Guard, *, state: int = 150, answer: int = 10, answers: int = 1, legs: int = 2) -> None:
    requests = {str(key): {"method": "elicitation/create", "params": FORM} for key in range(answers)}
    responses, left, token = dict.fromkeys(requests, accept(note="x" * answer)), legs, None

    async def handler(call: Call) -> Json:
        if left:
            return {"result": {"resultType": "input_required", "inputRequests": requests, "requestState": "x" * state}}
        return {"result": {"content": [{"type": "text", "text": "Done."}]}}

    while left:
        left -= 1
        reply = await guard.handle(Call("tools/call", "book", {}, token=token, answers=responses), handler)
        token = reply["result"].get("requestState")
    assert reply["result"]["content"][0]["text"] == "Done."


async def straight(guard: Guard, *, questions: int) -> None:
    @interactive
    async def handler(flow: Flow) -> None:
        for number in range(questions):
            await flow.confirm(str(number), "Sure?")

    await play(handler, dict.fromkeys(map(str, range(questions)), True))


async def judged(guard: Guard, *, blanks: int = 0, ticks: int = 0) -> None:
    names = [f"field{number}" for number in range(blanks)]
    options = [{"const": f"option{number}", "title": "An option"} for number in range(ticks or 1)]
    fields = {name: {"type": "string", "minLength": 1} for name in names} | {"some": {"items": {"anyOf": options}}}
    params = {"message": "Fill in", "requestedSchema": {"properties": fields, "required": names}}
    answer = accept(**dict.fromkeys(names, ""), some=[option["const"] for option in options])
    reasons = validate_responses({"form": {"method": "elicitation/create", "params": params}}, {"form": answer}).reasons
    assert bool(reasons) == bool(blanks)


async def peak_kilobytes(work: Callable[[], Awaitable[None]]) -> float:
    tracemalloc.start()
    await work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1000


async def of_one_flow(quick: bool) -> None:
    rows = []
    for title, work, option, sizes in [
        ("bytes of state", flow, "state", (10_000, 100_000, 1_000_000)),
        ("bytes of answer", flow, "answer", (40_000, 400_000, 4_000_000)),
        ("answers", flow, "answers", (10, 100, 1000)),
        ("blank required fields", judged, "blanks", (20, 200, 2000)),
        ("ticked options", judged, "ticks", (100, 1000, 10_000)),
        ("legs", flow, "legs", (10, 100, 1000)),
        ("@interactive questions", straight, "questions", (1, 10, 100)),
    ]:
        guard = Guard(store="memory://")
        field = {f"{size:,}": partial(work, guard, **{option: size}) for size in sizes}
        result = await race(field, rounds=1 if quick else 30, repeats=1)
        cells = [
            f"{n}: {result.microseconds(n) / 1000:.2f} ms, {await peak_kilobytes(w):,.0f} KB" for n, w in field.items()
        ]
        rows.append([title, *cells])
    table("Time and peak Python memory of one flow", ["what grows", "small", "ten times", "a hundred times"], rows)


async def fill(guard: Guard, flows: int) -> None:
    left = iter(range(flows))

    async def client() -> None:
        for _ in left:
            await flow(guard)

    await asyncio.gather(*(client() for _ in range(32)))


def store_bytes(url: str) -> int:
    if url.startswith("redis"):
        return int(redis.from_url(url).info("memory")["used_memory"])
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
        return int(db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0])


async def of_the_store(name: str, quick: bool) -> None:
    """A flow on a store that fills up, in turn with one on a store of the same kind that stays almost empty."""
    header = ["store", "live flows", "a flow's time, beside an empty store", "store bytes per flow", "worker"]
    table("Growth with the flows that the store holds", header, [])
    with stores() as (urls, _), stores() as (empty_urls, _):
        full = Guard(keys=os.urandom(32), store=urls[name], audience="bench", ttl=86_400)
        empty = Guard(keys=os.urandom(32), store=empty_urls[name], audience="bench", ttl=1)
        await flow(full)
        live, before = 0, store_bytes(urls[name])
        for count in [100, 1000] if quick else [10_000, 100_000]:
            await fill(full, count - live)
            each, memory = (store_bytes(urls[name]) - before) / count, psutil.Process().memory_info().rss / 1e6
            result = await race({"full": partial(flow, full), "empty": partial(flow, empty)}, rounds=50, repeats=2)
            row([name, f"{count:,}", f"{result.ratio('full', 'empty'):.2f}", f"{each:.0f}", f"{memory:.0f} MB"])
            live = count + 100
        await full.aclose()
        await empty.aclose()
