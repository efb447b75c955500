"""Kills a worker at each point of a refund, or has its bank fail, retries on another, and prints what happened."""

import asyncio
import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile

import aiohttp

from examples.rig.processes import python
from examples.rig.wire import Wire, accept

from . import world

POINTS = [
    "inside the transaction",
    "after the commit",
    "before the payment",
    "after the payment",
    "before the mail",
    "after the mail",
]
CASES = {
    **{f"Killed {point}": {"DIE_AT": point} for point in POINTS},
    "The bank pays, then times out": {"BANK": "pays, then times out"},
    "The bank declines": {"BANK": "declines"},
    "Killed inside the undo of that": {"BANK": "declines", "DIE_AT": "inside the undo"},
}


def on_call(order: str, env: dict[str, str]) -> str:
    """Someone looks into the mail server's log, and tells the guard."""

    def command(*words: str) -> str:
        return subprocess.check_output([sys.executable, "-m", "mrtr_state", *words], env=os.environ | env, text=True)

    ruling = ["--ran", "null"] if world.effects(order)[2] else ["--not-run"]
    command("settle", json.loads(command("list", "--stuck", "--json"))["record"], "mail", *ruling)
    return f"settle mail {ruling[0]}"


async def main(env: dict[str, str]) -> bool:
    print(f"{'What goes wrong':32}{'payments':10}{'entries':9}{'mails':7}The retry gets")
    all_right = True
    async with Wire(None) as wire:
        with python("examples.refund.server", env=env) as survivor:
            for number, (case, trouble) in enumerate(CASES.items()):
                arguments = {"order": (order := f"A{number}"), "idempotency_key": order}
                with python("examples.refund.server", env=env | trouble) as doomed:
                    token = (await wire.call(doomed.ready().url, "refund", arguments)).token
                    with contextlib.suppress(aiohttp.ClientError, IndexError):
                        await wire.call(doomed.url, "refund", arguments, token, {"sure": accept(sure=True)})
                reply = await wire.call(survivor.ready().url, "refund", arguments)
                story = reply.reason or reply.text
                if reply.reason == "outcome_unknown":
                    story += f", then after `{on_call(order, env)}`: "
                    story += (await wire.call(survivor.url, "refund", arguments)).text
                payments, entries, mails = world.effects(order)
                print(f"{case:32}{payments:<10}{entries:<9}{mails:<7}{story}")
                count, last_words = (0, "undone.") if trouble.get("BANK") == "declines" else (1, "Refunded.")
                all_right &= payments == entries == mails == count and story.endswith(last_words)
    return all_right


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EXAMPLE_DB"] = f"{folder}/shop.db"
        settings = {"MRTR_STATE_KEYS": secrets.token_hex(32), "MRTR_STATE_STORE": f"sqlite:///{folder}/state.db"}
        sys.exit(0 if asyncio.run(main(settings)) else 1)
