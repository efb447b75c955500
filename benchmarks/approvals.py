"""How soon a waiting call goes on after the click, when another worker takes that click."""

import asyncio
import os
import random
import statistics
import time

from examples.rig.wire import Json
from mrtr_state import Call, Guard, Policy
from mrtr_state.approvals import Approvals

from .flows import stores
from .timing import table


def worker(key: bytes, store: str) -> tuple[Guard, Approvals]:
    """Two of them share nothing but the store."""
    approvals = Approvals(url="https://ops.example", approver=lambda _: None, may_approve=lambda *_: True)
    return Guard(keys=key, store=store, audience="bench", policy=Policy(approve=True), approvals=approvals), approvals


async def seconds_after_the_click(guard: Guard, page: Approvals, number: int) -> float:
    async def pay(call: Call) -> Json:
        return {"result": {"at": time.perf_counter()}}

    waiting = asyncio.create_task(guard.handle(Call("tools/call", "pay", {"order": number}), pay))
    while not (pending := await page.pending()):
        await asyncio.sleep(0.01)
    await asyncio.sleep(random.Random(number).random())
    clicked = time.perf_counter()
    await page.decide(pending[0].id, approve=True, by="manager")
    return (await waiting)["result"]["at"] - clicked


async def run(quick: bool) -> None:
    rows, key = [], os.urandom(32)
    with stores() as (urls, _):
        for name in ("Redis", "SQLite"):
            (guard, _), (other, page) = worker(key, urls[name]), worker(key, urls[name])
            times = [await seconds_after_the_click(guard, page, number) for number in range(1 if quick else 20)]
            rows.append([name, f"{statistics.median(times):.2f} s", f"{max(times):.2f} s"])
            await asyncio.gather(guard.aclose(), other.aclose())
    table("From the click to the handler", ["store", "median", "longest"], rows)
