"""The stand-in's approval page. A real one makes the user sign in."""

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse
from starlette.routing import Route

from examples.rig.serving import port

from . import payments


async def approval(request: Request) -> HTMLResponse:
    hold, cents = request.path_params["hold"], request.path_params["cents"]
    if request.method == "GET":
        return HTMLResponse(f"<form method=post><button>Approve ${cents / 100:.2f}</button></form>")
    payments.approve(hold, cents)
    return HTMLResponse("Approved.")


if __name__ == "__main__":
    uvicorn.run(
        Starlette(routes=[Route("/{hold}/{cents:int}", approval, methods=["GET", "POST"])]), port=port() or 8900
    )
