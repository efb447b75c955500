"""A refund that finishes by itself after a crash, and voids its entry if the bank declines.

`DIE_AT` names a point at which this worker kills itself. `BANK` makes its bank fail.
"""

import os
import signal

import sqlalchemy as sa
from mcp.server import MCPServer

from examples.rig.serving import serve
from mrtr_state import Flow, Guard, Policy, interactive, protect

from . import world

server = MCPServer("refunds", log_level="WARNING")
books = sa.create_engine(f"sqlite:///{os.environ.get('EXAMPLE_DB', 'example.db')}")


def point(name: str) -> None:
    if os.environ.get("DIE_AT") == name:
        os.kill(os.getpid(), signal.SIGKILL)


def pay(order: str, key: str) -> None:
    point("before the payment")
    world.bank_refund(order, key)
    point("after the payment")


def write_entry(connection: sa.Connection, order: str) -> None:
    connection.execute(sa.text("INSERT INTO entries VALUES (:order)"), {"order": order})
    point("inside the transaction")


def void_entry(connection: sa.Connection, order: str) -> None:
    connection.execute(sa.text("DELETE FROM entries WHERE id = :order"), {"order": order})
    point("inside the undo")


def send_mail(order: str) -> None:
    point("before the mail")
    world.send_mail(order)
    point("after the mail")


@server.tool()
@interactive(resume=True)
async def refund(flow: Flow, order: str, idempotency_key: str) -> str:
    """Refund an order. To retry, send the same idempotency key."""
    await flow.confirm("sure", f"Refund {order}?")
    await flow.transact("books", books, write_entry, order)
    flow.on_failure(flow.transact, "void", books, void_entry, order)
    point("after the commit")
    await flow.ensure("pay", pay, order, flow.idempotency_key("pay"))  # The bank pays once for a key.
    flow.keep()  # The money is out, so its entry stands whatever becomes of the mail.
    await flow.step("mail", send_mail, order)  # Nothing can tell afterwards whether it went out.
    return "Refunded."


if __name__ == "__main__":
    world.effects("")  # makes the tables
    protect(
        server, Guard.from_env(lease=1, policies={"refund": Policy(require_key=True)}, principal=lambda call: "clerk")
    )
    serve(server)
