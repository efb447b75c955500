"""The recovery soak's server. The bank and the mail are files in `SOAK_FOLDER`, and the books are in `SOAK_BOOKS`."""

import asyncio
import os
import random

import sqlalchemy as sa
import uvicorn
from mcp.server import MCPServer

from examples.rig.serving import port
from mrtr_state import Flow, Guard, NoEffect, Policy, interactive, protect

server = MCPServer("refunds", log_level="CRITICAL")
books = sa.create_engine(os.environ["SOAK_BOOKS"], pool_size=32)

_TROUBLES = {"times out after paying": 5, "answers 503": 5, "declines": 5, None: 85}  # of 100 orders
_RECURS = 0.6  # The chance that a try meets its order's timeout or 503.


async def append(name: str, line: str) -> None:
    await asyncio.sleep(0.005)
    with open(os.path.join(os.environ["SOAK_FOLDER"], name), "a") as file:
        file.write(f"{line}\n")
    await asyncio.sleep(0.005)


async def pay(tag: str, key: str) -> None:
    """The bank pays once for a key. Which trouble an order has follows from the seed, so it is the same on each try."""
    (trouble,) = random.Random(f"{os.environ['SOAK_SEED']} {tag}").choices(list(_TROUBLES), list(_TROUBLES.values()))
    if trouble != "declines" and random.random() > _RECURS:
        trouble = None
    if trouble:
        await append("troubles", f"{tag} {trouble}")
    if trouble == "declines":
        raise NoEffect("The bank has declined.")
    if trouble == "answers 503":
        raise ConnectionError("503")
    await append("bank", f"{tag} {key}")
    if trouble:
        raise TimeoutError


def write_entry(db: sa.Connection, tag: str, amount: int) -> int:
    insert = sa.text("INSERT INTO books (tag, amount) VALUES (:tag, :amount) RETURNING id")
    return int(db.execute(insert, {"tag": tag, "amount": amount}).scalar_one())


@server.tool()
@interactive(resume=True)
async def refund(flow: Flow, tag: str, mail: bool, idempotency_key: str) -> str:
    await flow.confirm("sure", "Refund?")
    entry = await flow.transact("book", books, write_entry, tag, 1)
    flow.on_failure(flow.transact, "void", books, write_entry, tag, -1)
    await flow.ensure("pay", pay, tag, flow.idempotency_key("pay"))
    flow.keep()
    if mail:
        await flow.step("mail", append, "mail", tag)
    return f"entry {entry}"


if __name__ == "__main__":
    policy = Policy(retain=600, label=lambda call: call.arguments["tag"])
    guard = Guard.from_env(principal=lambda call: call.headers["x-user"], lease=2, policy=policy)
    protect(server, guard)
    uvicorn.run(server.streamable_http_app(), port=port() or 8000, log_level="critical")
