"""A tool that needs an approval. Each effect is a line in the file `VAULT_EFFECTS`. Its argument is a way in."""

import os
import sys

from mrtr_state import Guard, Policy, protect
from mrtr_state.approvals import Approvals


def make_guard(**settings):
    approvals = Approvals(
        url="http://127.0.0.1/approvals", approver=lambda _: None, may_approve=lambda *_: True, wait=60
    )
    return Guard.from_env(audience="vault", policy=Policy(approve=True), approvals=approvals, **settings), approvals


def unlock(door: str) -> str:
    with open(os.environ["VAULT_EFFECTS"], "a") as effects:
        effects.write(f"{door}\n")
    return "Unlocked."


def __getattr__(name):
    """For `--guard`."""
    if name != "guard":
        raise AttributeError(name)
    return make_guard()[0]


def main(way):
    import uvicorn
    from mcp.server import MCPServer

    from examples.rig.serving import port
    from mrtr_state.adapters.asgi import GuardMiddleware

    if way == "fastmcp":
        from fastmcp import FastMCP

        (server := FastMCP("vault")).tool(unlock)
        protect(server, make_guard()[0])
        return uvicorn.run(server.http_app(), port=port())
    (server := MCPServer("vault")).tool()(unlock)
    if way == "stdio":
        return server.run("stdio")
    if way == "asgi":
        return uvicorn.run(GuardMiddleware(server.streamable_http_app(), make_guard()[0], anonymous=True), port=port())
    protect(server, make_guard()[0])
    uvicorn.run(server.streamable_http_app(json_response=way == "json"), port=port())


if __name__ == "__main__":
    main(sys.argv[1])
