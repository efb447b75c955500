"""The recovery soak's server. The bank and the mail are files in `SOAK_FOLDER`, and the books are in `SOAK_BOOKS`."""

import asyncio
import os

import sqlalchemy as sa
import uvicorn
from mcp.server import MCPServer

from examples.rig.serving import port
from mrtr_state import Flow, Guard, Policy, interactive, protect

server = MCPServer("refunds", log_level="CRITICAL")
books = sa.create_engine(os.environ["SOAK_BOOKS"], pool_size=32)


async def append(name: str, line: str) -> None:
    await asyncio.sleep(0.005)
    with open(os.path.join(os.environ["SOAK_FOLDER"], name), "a") as file:
        file.write(f"{line}\n")
    await asyncio.sleep(0.005)


def write_entry(db: sa.Connection, tag: str) -> int:
    return int(db.execute(sa.text("INSERT INTO books (tag) VALUES (:tag) RETURNING id"), {"tag": tag}).scalar_one())


@server.tool()
@interactive(resume=True)
async def refund(flow: Flow, tag: str, mail: bool, idempotency_key: str) -> str:
    await flow.confirm("sure", "Refund?")
    await flow.ensure("pay", append, "bank", f"{tag} {flow.idempotency_key('pay')}")  # A key pays once.
    entry = await flow.transact("books", books, write_entry, tag)
    if mail:
        await flow.step("mail", append, "mail", tag)
    return f"entry {entry}"


if __name__ == "__main__":
    guard = Guard.from_env(principal=lambda call: call.headers["x-user"], lease=2, policy=Policy(retain=600))
    protect(server, guard)
    uvicorn.run(server.streamable_http_app(), port=port() or 8000, log_level="critical")
