"""A checkout in five steps, which cannot charge what the user did not approve."""

import os

from mcp.server import MCPServer

from examples.rig.database import Database
from examples.rig.serving import serve
from mrtr_state import Flow, NoEffect, interactive, protect

from . import payments

BANK = os.environ.get("EXAMPLE_BANK", "http://127.0.0.1:8900")
SHIPPING = {"post": "By post, in five days", "courier": "By courier, tomorrow"}
SHIPPING_CENTS = {"post": 300, "courier": 1200}

shop = Database("""
    CREATE TABLE IF NOT EXISTS prices (item TEXT PRIMARY KEY, cents INTEGER);
    INSERT OR IGNORE INTO prices VALUES ('lamp', 4000);
""")
server = MCPServer("checkout")
protect(server)


@server.tool()
@interactive(resume=True)
async def checkout(flow: Flow, item: str, idempotency_key: str | None = None) -> str:
    """Buy an item."""
    prices = shop.run("SELECT cents FROM prices WHERE item = ?", item)
    if not prices:
        raise NoEffect("There is no such item.")
    shipping = await flow.choose("shipping", "How should it be shipped?", SHIPPING)
    hold = await flow.ensure("hold", payments.place_hold, item, key=flow.idempotency_key("hold"))
    flow.on_failure(flow.ensure, "release", payments.release, hold)  # Not while the capture is in doubt.
    cents = prices[0][0] + SHIPPING_CENTS[shipping]  # Read anew on each leg: a new price is a new question.
    await flow.confirm("price", f"Pay ${cents / 100:.2f} for the {item}?")
    url = f"{BANK}/{hold}/{cents}"
    await flow.visit("approval", "Approve the payment.", url, done=lambda: payments.is_approved(hold, cents))
    charged = await flow.ensure("capture", payments.capture, hold, cents, key=flow.idempotency_key("capture"))
    flow.keep()  # It is paid, so there is no hold left to release.
    return f"Charged ${charged / 100:.2f}."


if __name__ == "__main__":
    serve(server)
