"""Whole flows over HTTP, against real server processes."""

import asyncio
import os
import tempfile
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from functools import partial
from pathlib import Path

import redis
from mcp import Client
from mcp_types import ElicitResult

from examples.rig import processes
from examples.rig.wire import Wire, accept
from tests.postgres import Postgres

from .timing import Race, race, table

ARGUMENTS, ANSWERS = {"date": "2027-01-01", "attendees": 6}, {"room": accept(room="cinder")}


@contextmanager
def stores() -> Iterator[tuple[dict[str, str], redis.Redis]]:
    """The URL of each kind of store, and a client for the Redis."""
    with tempfile.TemporaryDirectory() as folder, processes.redis(Path(folder)) as server:
        url = f"redis://127.0.0.1:{server.ready().port}"
        yield {"memory": "memory://", "Redis": url, "SQLite": f"sqlite:///{folder}/state.db"}, redis.from_url(url)


def scripts_run(admin: redis.Redis) -> int:
    """The store's trips so far, as Redis counted them."""
    counts = [each for name, each in admin.info("commandstats").items() if name.startswith("cmdstat_eval")]
    return sum(each["calls"] - each["failed_calls"] for each in counts)


async def flow(wire: Wire, url: str) -> None:
    asked = await wire.call(url, "book", ARGUMENTS)
    assert (await wire.call(url, "book", ARGUMENTS, asked.token, ANSWERS)).text == "Booked."


async def plain(wire: Wire, url: str) -> None:
    assert (await wire.call(url, "look", ARGUMENTS)).text == "Free."


async def load(wire: Wire, url: str, clients: int, total: int) -> None:
    left = iter(range(total))

    async def client() -> None:
        for _ in left:
            await flow(wire, url)

    await asyncio.gather(*(client() for _ in range(clients)))


async def cinder(context: object, params: object) -> ElicitResult:
    return ElicitResult(action="accept", content={"room": "cinder"})


async def call(client: Client, tool: str) -> None:
    assert not (await client.call_tool(tool, ARGUMENTS)).is_error


async def compare(wire: Wire, urls: dict[str, str], rounds: int) -> list[Race]:
    """A flow and a plain call with the official client, then with one that spends almost no time of its own."""
    async with AsyncExitStack() as stack:
        clients = {
            n: await stack.enter_async_context(Client(url, elicitation_callback=cinder)) for n, url in urls.items()
        }
        fields = [{name: partial(call, client, tool) for name, client in clients.items()} for tool in ("book", "look")]
        fields += [{name: partial(work, wire, url) for name, url in urls.items()} for work in (flow, plain)]
        return [await race(field, rounds=rounds, repeats=10) for field in fields]


def start_servers(stack: ExitStack, store_urls: dict[str, str]) -> dict[str, str]:
    def start(module: str, *arguments: str, store: str = "") -> str:
        env = {"MRTR_STATE_KEYS": os.urandom(32).hex(), "MRTR_STATE_STORE": store_urls[store]} if store else {}
        return stack.enter_context(processes.python(module, *arguments, env=env)).ready().url

    urls = {name: start("benchmarks.server") for name in ("bare SDK", "bare SDK, again")}
    urls |= {store: start("benchmarks.server", "sealed", store=store) for store in store_urls}
    urls["Redis, opaque"] = start("benchmarks.server", "opaque", store="Redis")
    for store in ("memory", "Redis"):
        options = ("proxy", urls["bare SDK"], "--audience", "bench", "--anonymous")
        urls[f"proxy, {store}"] = start("mrtr_state", *options, store=store)
    return urls


async def run(quick: bool) -> dict[str, float]:
    """Returns each set-up's time for a flow, as a multiple of the bare server's."""
    with stores() as (store_urls, admin), ExitStack() as stack:
        store_urls["PostgreSQL"] = stack.enter_context(Postgres()).ready().dsn
        urls = start_servers(stack, store_urls)
        async with Wire(None) as wire:
            trips = []
            for work, name in [(plain, "Redis"), (flow, "Redis"), (flow, "Redis, opaque"), (flow, "proxy, Redis")]:
                before = scripts_run(admin)
                await work(wire, urls[name])
                trips.append(scripts_run(admin) - before)
            table("Store trips", ["plain call", "flow", "flow, opaque", "flow, proxy"], [trips])
            assert trips == [0, 3, 4, 3]

            races = await compare(wire, urls, rounds=2 if quick else 50)
            rows = [[n, *(f"{r.microseconds(n):.0f} µs ({r.ratio(n, 'bare SDK'):.2f})" for r in races)] for n in urls]
            header = ["server", "flow, official client", "plain call", "flow, minimal client", "plain call"]
            table("Time, and its multiple of the bare server's", header, rows)

            names, total = ("bare SDK", *store_urls, "proxy, Redis"), 16 if quick else 256
            races_at = [
                await race(
                    {name: partial(load, wire, urls[name], clients, total) for name in names},
                    rounds=1 if quick else 7,
                    repeats=1,
                )
                for clients in (16, 256)
            ]
            rows = [
                [n, *(f"{total / r.microseconds(n) * 1e6:.0f}/s ({r.ratio('bare SDK', n):.2f})" for r in races_at)]
                for n in names
            ]
            table("Flows a second, by concurrent flows", ["server", "16", "256"], rows)
    return {name: races[0].ratio(name, "bare SDK") for name in urls}
