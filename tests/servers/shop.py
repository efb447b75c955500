"""A FastMCP app on stdio. Its tool also answers to an alias that it does not list."""

import sys
from pathlib import Path

from fastmcp import FastMCP, FastMCPApp

server, app = FastMCP("shop"), FastMCPApp("shop")


@app.tool(model=True)
def pay() -> str:
    with Path(sys.argv[1]).open("a") as effects:
        print("pay", file=effects)
    return "Paid."


if __name__ == "__main__":
    server.add_provider(app)
    server.run(show_banner=False)
