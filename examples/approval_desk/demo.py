"""Runs the approval desk, and plays an agent who asks for two refunds. You play the manager."""

import asyncio
import contextlib
import os
import tempfile

from examples.approval_desk import chat
from examples.approval_desk.server import db
from examples.rig import processes
from examples.rig.wire import Wire


async def ask_for_a_refund(wire: Wire, url: str, order_id: str, cents: int) -> None:
    print(f"agent  Refund ${cents / 100:.2f} for order {order_id}.", flush=True)
    while True:
        reply = await wire.call(url, "refund", {"order_id": order_id, "cents": cents})
        if reply.reason != "awaiting_approval":  # A model is told to send the call again, too.
            print(f"desk   {reply.text}", flush=True)
            return


async def main() -> None:
    async with chat.webhook() as webhook, Wire("agent") as wire:
        with processes.python("examples.approval_desk.server", env={"CHAT_WEBHOOK": webhook}) as desk:
            desk.ready()
            print("Follow the link that the chat gets, and sign in as manager.\n", flush=True)
            await ask_for_a_refund(wire, desk.url, "A-1041", 1_900)
            await ask_for_a_refund(wire, desk.url, "A-1042", 90_000)
            paid = ", ".join(order_id for (order_id,) in db.run("SELECT order_id FROM refunds"))
            print(f"\nThe books show refunds for: {paid}. Ctrl+C ends the desk.", flush=True)
            await asyncio.Event().wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(KeyboardInterrupt):
        os.environ["EXAMPLE_DB"] = os.path.join(folder, "desk.db")
        asyncio.run(main())
