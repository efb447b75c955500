"""Refunds at a bank that fails, on two workers, one of which is killed and paused. It counts how each order ends."""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import aiohttp

from examples.rig import processes
from examples.rig.wire import Json, Reply, Wire, accept
from tests.postgres import Postgres

from .orders import ENDS, faults_in, orders_of
from .timing import table

CLIENTS = 32
PAUSE = 3  # seconds, against a lease of 2
RETRIES = 2  # after `retry_later`. Then the client gives up, and leaves the order to the operator.


class Soak:
    def __init__(self, workers: list[processes.Process], wire: Wire, options: argparse.Namespace) -> None:
        self.workers, self.wire, self.options, self.dice = workers, wire, options, random.Random(options.seed)
        self.faults: Counter[str] = Counter()
        self.endings: dict[str, Reply] = {}
        self._one_fault = asyncio.Lock()

    async def flow(self, tag: str) -> None:
        """A keyed client. When a reply is lost or late, it sends the leg again or starts again, on either worker."""
        arguments, token = {"tag": tag, "mail": self.options.mail, "idempotency_key": tag}, None
        retries = 0
        while True:
            try:
                async with asyncio.timeout(1.5):
                    url = self.dice.choice(self.workers).url
                    reply = await self.wire.call(url, "refund", arguments, token, token and {"sure": accept(sure=True)})
            except (TimeoutError, aiohttp.ClientError, IndexError):
                token = self.dice.choice([token, None])
                await asyncio.sleep(0.05)
                continue
            if reply.reason == "retry_later" and (retries := retries + 1) <= RETRIES:
                token = self.dice.choice([token, None])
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

    async def settle_mails(self, env: dict[str, str], mailed: list[str]) -> int:
        """As whoever is on call would, with the command line. Returns how many were in doubt."""
        records = [record for record in await stuck(env) if record["steps"].get("mail") == "in doubt"]
        for record in records:
            ruling = ["--ran", "null"] if record["label"] in mailed else ["--not-run"]
            command(env, "settle", record["record"], "mail", *ruling)
        for tag, reply in list(self.endings.items()):
            if reply.reason == "outcome_unknown" and "'mail'" in reply.text:  # Or its paused worker has finished.
                await self.flow(tag)
        return len(records)


def command(env: dict[str, str], *words: str) -> str:
    return subprocess.check_output([sys.executable, "-m", "mrtr_state", *words], env=os.environ | env, text=True)


async def stuck(env: dict[str, str]) -> list[Json]:
    await asyncio.sleep(PAUSE)  # A dead leg is listed once its lease has run out.
    return [json.loads(line) for line in command(env, "list", "--stuck", "--json").splitlines()]


async def main(options: argparse.Namespace) -> bool:
    with ExitStack() as stack:
        folder, postgres = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            stack.enter_context(Postgres()).ready(),
        )
        postgres.sql("CREATE TABLE books (id serial, tag text, amount int)")
        store = postgres.dsn
        if options.store == "redis":
            store = f"redis://127.0.0.1:{stack.enter_context(processes.redis(folder)).ready().port}"
        env = {"MRTR_STATE_KEYS": os.urandom(32).hex(), "MRTR_STATE_STORE": store, "SOAK_FOLDER": str(folder)}
        env["SOAK_BOOKS"] = postgres.dsn.replace("postgresql", "postgresql+psycopg")
        env["SOAK_SEED"] = str(options.seed)
        workers = [stack.enter_context(processes.python("benchmarks.refunds", env=env)).ready() for _ in "ab"]

        def lines(name: str) -> list[str]:
            return (folder / name).read_text().splitlines() if (folder / name).exists() else []

        async with Wire() as wire:
            await (soak := Soak(workers, wire, options)).run()
            settled = (
                {"mails in doubt, and settled": await soak.settle_mails(env, lines("mail"))} if options.mail else {}
            )
        listed = {record["label"] for record in await stuck(env)}
        orders = orders_of(soak.endings, lines, postgres.sql("SELECT tag, id, amount FROM books"), listed)
        troubles = Counter(f"tries at which the bank {line.partition(' ')[2]}" for line in lines("troubles"))
        repeats = len(lines("bank")) - len(set(lines("bank")))
    ends = {end: sum(order.end == end for order in orders) for end in ENDS}
    wrong = faults_in(orders, with_mail=options.mail)
    counts = {
        "flows": len(orders),
        **ends,
        **wrong,
        **soak.faults,
        **dict(sorted(troubles.items())),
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
