"""The teller's `@interactive` tool. Its steps have the effects 1 to 4, and the first try hangs in the step `hang`."""

import asyncio
import os
import time

from mrtr_state import Flow, NoEffect, interactive


def note(tag: str, number: int) -> bool:
    """Whether this is the first time."""
    with open(os.environ["TELLER_EFFECTS"], "a+") as effects:
        effects.write(f"{tag} {number}\n")
        effects.seek(0)
        return effects.readlines().count(f"{tag} {number}\n") == 1


async def act(tag: str, number: int, hang: int) -> None:
    if note(tag, number) and number == hang:
        await asyncio.sleep(600)


def write_entry(connection, tag: str, hang: int) -> None:
    connection.exec_driver_sql("INSERT INTO entries VALUES (1)")
    if note(tag, 2) and hang == 2:
        time.sleep(600)


@interactive(resume=True)
async def refund(flow: Flow, tag: str, hang: int, idempotency_key: str) -> str:
    import sqlalchemy

    books = sqlalchemy.create_engine(f"sqlite:///{os.environ['TELLER_EFFECTS']}.{tag}.db")
    await flow.step("hold", act, tag, 1, hang)
    if tag.endswith("long"):
        await flow.remember("statement", a_long_statement)
    await flow.transact("books", books, write_entry, tag, hang)
    await flow.ensure("pay", act, tag, 3, hang)
    await flow.step("mail", act, tag, 4, hang)
    return "Refunded."


def a_long_statement() -> str:
    return "x" * 20_000


async def bank(tag: str, fails: str) -> None:
    if fails == "declines":
        raise NoEffect("Declined.")
    if note(tag, 3):
        raise TimeoutError


@interactive(resume=True)
async def payout(flow: Flow, tag: str, fails: str, hang: int, idempotency_key: str) -> str:
    """The undo of an effect is its negative."""
    for number in (1, 2):
        await flow.step(f"do {number}", act, tag, number, hang)
        flow.on_failure(flow.ensure, f"undo {number}", act, tag, -number, hang)
    await (flow.step if fails == "times out for good" else flow.ensure)("pay", bank, tag, fails)
    return "Paid."
