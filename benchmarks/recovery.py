"""Refunds on two workers, one of which is killed, and paused past its lease. It counts effects, and unknowns."""

import argparse
import asyncio
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import aiohttp

from examples.rig import processes
from examples.rig.wire import Reply, Wire, accept
from tests.postgres import Postgres

from .timing import table

CLIENTS = 32
PAUSE = 3  # seconds, against a lease of 2


class Soak:
    def __init__(self, workers: list[processes.Process], wire: Wire, options: argparse.Namespace) -> None:
        self.workers, self.wire, self.options, self.dice = workers, wire, options, random.Random(options.seed)
        self.faults: Counter[str] = Counter()
        self.endings: dict[str, Reply] = {}
        self._one_fault = asyncio.Lock()

    async def flow(self, tag: str) -> None:
        """A keyed client. When a reply is lost or late, it sends the leg again or starts again, on either worker."""
        arguments, token = {"tag": tag, "mail": self.options.mail, "idempotency_key": tag}, None
        while True:
            try:
                async with asyncio.timeout(1.5):
                    url = self.dice.choice(self.workers).url
                    reply = await self.wire.call(url, "refund", arguments, token, token and {"sure": accept(sure=True)})
            except (TimeoutError, aiohttp.ClientError, IndexError):
                token = self.dice.choice([token, None])
                await asyncio.sleep(0.05)
                continue
            if not (reply.token or reply.reason in ("in_progress", "store_unavailable")):
                self.endings[tag] = reply
                return
            token = reply.token or token

    async def fault(self, number: int) -> None:
        worker = self.workers[1]
        async with self._one_fault:
            await asyncio.sleep(0.3)  # for it to have work
            if number % 4 == 0:
                self.faults["pauses"] += 1
                worker.freeze()
                await asyncio.sleep(PAUSE)
                worker.thaw()
                await asyncio.sleep(0.3)
            self.faults["kills"] += 1
            worker.kill()
            await asyncio.to_thread(worker.start().ready)

    async def run(self) -> None:
        every = self.options.flows // self.options.kills
        left, faults = iter(range(self.options.flows)), []

        async def client() -> None:
            for number in left:
                if number % every == 0:
                    faults.append(asyncio.create_task(self.fault(number // every)))
                if number // every > 0:
                    await faults[number // every - 1]  # so that each fault meets traffic
                await self.flow(f"flow{number}")

        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        await asyncio.gather(*faults)

    async def settle(self, env: dict[str, str], mailed: Counter[str]) -> dict[str, int]:
        """As whoever is on call would, with the command line."""

        def command(*words: str) -> str:
            return subprocess.check_output(
                [sys.executable, "-m", "mrtr_state", *words], env=os.environ | env, text=True
            )

        unknown = {tag: reply for tag, reply in self.endings.items() if reply.reason == "outcome_unknown"}
        stuck = {json.loads(line)["record"] for line in command("list", "--stuck", "--json").splitlines()}
        settled = 0
        for tag, reply in unknown.items():
            if (record := re.findall("[0-9a-f]{64}", reply.text)[0]) in stuck:  # Else its paused worker has finished.
                command("settle", record, "mail", *(["--ran", "null"] if mailed[tag] else ["--not-run"]))
                settled += 1
            await self.flow(tag)
        return {"unknown at first": len(unknown), "of those, listed as stuck and settled": settled}


async def main(options: argparse.Namespace) -> bool:
    with ExitStack() as stack:
        folder, postgres = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            stack.enter_context(Postgres()).ready(),
        )
        postgres.sql("CREATE TABLE books (id serial, tag text)")
        store = postgres.dsn
        if options.store == "redis":
            store = f"redis://127.0.0.1:{stack.enter_context(processes.redis(folder)).ready().port}"
        env = {"MRTR_STATE_KEYS": os.urandom(32).hex(), "MRTR_STATE_STORE": store, "SOAK_FOLDER": str(folder)}
        env["SOAK_BOOKS"] = postgres.dsn.replace("postgresql", "postgresql+psycopg")
        workers = [stack.enter_context(processes.python("benchmarks.refunds", env=env)).ready() for _ in "ab"]

        def lines(name: str) -> list[str]:
            return (folder / name).read_text().splitlines() if (folder / name).exists() else []

        async with Wire() as wire:
            await (soak := Soak(workers, wire, options)).run()
            settled = await soak.settle(env, Counter(lines("mail"))) if options.mail else {}
        entries = postgres.sql("SELECT tag, id FROM books")
        effects = [Counter(line.split()[0] for line in set(lines("bank"))), Counter(tag for tag, _ in entries)]
        effects += [Counter(lines("mail"))] * options.mail
        repeats = len(lines("bank")) - len(set(lines("bank")))
    texts = {tag: f"entry {id}" for tag, id in entries}
    wrong = {
        "with a double effect": sum(any(each[tag] > 1 for each in effects) for tag in soak.endings),
        "with a lost effect": sum(any(each[tag] == 0 for each in effects) for tag in soak.endings),
        "that ended in outcome_unknown": sum(reply.reason == "outcome_unknown" for reply in soak.endings.values()),
        "whose reply is not their entry": sum(reply.text != texts.get(tag) for tag, reply in soak.endings.items()),
    }
    counts = {
        "flows": len(soak.endings),
        **wrong,
        **soak.faults,
        "payments tried again under their key": repeats,
        **settled,
    }
    table(f"Refunds on {options.store}", ["what", "count"], counts.items())
    return not any(wrong.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recovery", description=__doc__)
    parser.add_argument("--flows", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=100, help="every fourth comes after a pause")
    parser.add_argument("--store", type=str.lower, choices=["redis", "postgres"], default="redis")
    parser.add_argument("--mail", action="store_true", help="add a plain step, and settle what it leaves unknown")
    parser.add_argument("--seed", type=int, default=0)
    sys.exit(0 if asyncio.run(main(parser.parse_args())) else 1)
