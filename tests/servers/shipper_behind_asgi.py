"""The shipper with no `protect`, behind the ASGI middleware."""

import uvicorn

from examples.rig.serving import port
from mrtr_state import Guard, Policy
from mrtr_state.adapters.asgi import GuardMiddleware
from tests.servers.shipper import server
from tests.servers.shipping_rules import allowed, approvals, approve

if __name__ == "__main__":
    # With no `check`: from outside, a question has FastMCP's key, and not the tool's.
    guard = Guard.from_env(audience="teller", authorize=allowed, policy=Policy(approve=approve), approvals=approvals())
    uvicorn.run(GuardMiddleware(server.http_app(), guard, principal_header="x-user"), port=port(), log_level="warning")
