"""Many flows on two workers, with resends, restarted flows, dropped connections and kills. It counts effects."""

import argparse
import asyncio
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

from examples.rig.processes import Process
from examples.rig.wire import Reply, Wire
from tests.tellers import THREE, Tellers

from .flows import stores
from .growth import store_bytes
from .timing import table

TTL = 10  # seconds, and `retain` too: short, so that the store fills and levels off within the run
CLIENTS = 32
_AGAIN = ("in_progress", "store_unavailable")


class Soak:
    def __init__(self, tellers: Tellers, wire: Wire, seed: int) -> None:
        self.workers, self.wire, self.dice = [tellers.a, tellers.b], wire, random.Random(seed)
        self.faults: Counter[str] = Counter()
        self.endings: dict[str, set[str]] = {}

    async def leg(self, arguments: dict[str, object], token: object) -> Reply:
        """Send until a reply comes."""
        while True:
            patience = self.dice.uniform(0, 0.1) if self.dice.random() < 0.1 else None
            try:
                async with asyncio.timeout(patience):
                    reply = await self.wire.call(self.dice.choice(self.workers).url, "act", arguments, token, THREE)
                if reply.reason not in _AGAIN:
                    return reply
            except TimeoutError:
                self.faults["dropped connections"] += 1
            except (aiohttp.ClientError, IndexError):  # A killed worker can also cut a stream short.
                await asyncio.sleep(0.05)

    async def attempt(self, arguments: dict[str, object]) -> list[Reply]:
        first = await self.leg(arguments, None)
        copies = self.dice.choice([1, 1, 1, 2, 3])
        if not first.token:
            return [first]
        self.faults["resends"] += copies - 1
        return await asyncio.gather(*(self.leg(arguments, first.token) for _ in range(copies)))

    async def flow(self, tag: str) -> None:
        keyed = self.dice.random() < 0.7
        arguments: dict[str, object] = {
            "tag": tag,
            "seconds": self.dice.uniform(0, 0.05),
            "idempotency_key": tag * keyed,
        }
        at_once, later = (self.dice.choice([0, 0, 0, 1]) * keyed for _ in range(2))
        self.faults["restarted flows"] += at_once + later
        attempts = await asyncio.gather(*(self.attempt(arguments) for _ in range(1 + at_once)))
        attempts += [await self.attempt(arguments) for _ in range(later)]
        self.endings[tag] = {reply.reason or reply.text for replies in attempts for reply in replies}

    async def kill(self, worker: Process) -> None:
        self.faults["kills"] += 1
        worker.kill()
        await asyncio.to_thread(worker.start().ready)

    async def run(self, flows: int, store: str) -> list[list[object]]:
        """Only the second worker is killed, so that the first one's memory can show a leak."""
        left, samples = iter(range(1, flows + 1)), []

        async def client() -> None:
            for number in left:
                if number % (flows // 10) == 0:
                    memory = psutil.Process(self.workers[0].popen.pid).memory_info().rss
                    samples.append([number, f"{store_bytes(store) / 1e6:.1f} MB", f"{memory / 1e6:.1f} MB"])
                if number % 500 == 250:
                    await self.kill(self.workers[1])
                await self.flow(f"flow{number}")

        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        return samples


async def main(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as folder, stores() as (urls, _):
        store = urls[{"redis": "Redis", "sqlite": "SQLite"}[options.store]]
        with Tellers(Path(folder), store, backend=options.backend, ttl=TTL, lease=2, retain=TTL) as tellers:
            async with Wire() as wire:
                soak = Soak(tellers, wire, options.seed)
                samples = await soak.run(options.flows, store)
            effects = tellers.effects_by_tag()
    receipts = {tag: {text for text in texts if text.startswith("state")} for tag, texts in soak.endings.items()}
    succeeded = [tag for tag, texts in receipts.items() if texts]
    wrong = {
        "with two effects": sum(count > 1 for count in effects.values()),
        "with two different replies": sum(len(texts) > 1 for texts in receipts.values()),
        "that succeeded without an effect": sum(effects[tag] == 0 for tag in succeeded),
    }
    reasons = Counter(text for tag, texts in soak.endings.items() for text in texts - receipts[tag])
    table("Size during the run", ["flows", "store", "worker that is never killed"], samples)
    counts = {"flows": len(receipts), "that succeeded": len(succeeded), **reasons, **wrong, **soak.faults}
    table("Counts", ["what", "count"], counts.items())
    return not any(wrong.values()) and len(succeeded) > len(receipts) / 2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--flows", type=lambda text: max(10, int(text)), default=10_000)
    parser.add_argument("--store", type=str.lower, choices=["redis", "sqlite"], default="redis")
    parser.add_argument("--backend", type=str.lower, choices=["sealed", "opaque"], default="sealed")
    parser.add_argument("--seed", type=int, default=0)
    sys.exit(0 if asyncio.run(main(parser.parse_args())) else 1)
