"""A refund desk. An agent refunds small sums alone, and a large one needs a manager's yes on the approvals page."""

import os

import aiohttp
import uvicorn
from mcp.server import MCPServer

from examples.approval_desk import sign_in
from examples.rig.database import Database
from examples.rig.serving import bearer_auth, port
from mrtr_state import Call, Guard, Policy, protect
from mrtr_state.approvals import ApprovalRequest, Approvals

LARGE = 50_000  # cents
PORT = port() or 8000

db = Database("CREATE TABLE IF NOT EXISTS refunds (order_id TEXT, cents INTEGER);")


def large_refund(call: Call) -> str | None:
    """It sees the arguments before the tool has validated them, so all but a small whole number counts as large."""
    cents = call.arguments.get("cents")
    is_small = type(cents) is int and cents <= LARGE
    return None if is_small else f"Refund more than ${LARGE // 100}?"


async def post_to_chat(request: ApprovalRequest) -> None:
    """The link is no credential: whoever follows it must still be signed in as a manager."""
    notice = {"text": f"{request.text} Decide at {request.link}"}
    async with aiohttp.ClientSession(raise_for_status=True, timeout=aiohttp.ClientTimeout(10)) as http:
        await http.post(os.environ["CHAT_WEBHOOK"], json=notice)


approvals = Approvals(
    url=f"http://127.0.0.1:{PORT}/approvals",
    approver=sign_in.signed_in_user,
    may_approve=lambda approver, call: approver == "manager",
    notify=post_to_chat if "CHAT_WEBHOOK" in os.environ else None,
)
server = MCPServer("approval-desk", **bearer_auth())
protect(server, Guard.from_env(policies={"refund": Policy(approve=large_refund)}, approvals=approvals))


@server.tool()
def refund(order_id: str, cents: int) -> str:
    """Refund an order. A large refund waits for a manager."""
    db.run("INSERT INTO refunds VALUES (?, ?)", order_id, cents)
    return f"Refunded ${cents / 100:.2f} for order {order_id}."


app = server.streamable_http_app()
app.add_route("/sign-in", sign_in.page, methods=["GET", "POST"])
app.mount("/approvals", sign_in.required(approvals.app))

if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=PORT, log_level="warning", timeout_graceful_shutdown=2)
