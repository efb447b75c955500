"""The `mrtr-state` command."""

import argparse
import asyncio
import logging
import re
import secrets
import sys
from collections.abc import Sequence
from importlib.metadata import version

from .guard.guard import Guard, doors_of
from .ledger import operator
from .protocol import Refused

_ENVIRONMENT = "Keys and store come from MRTR_STATE_KEYS and MRTR_STATE_STORE."


def main(argv: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(argv)
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s %(name)s: %(message)s")
    try:
        options.run(options)
    except (ValueError, ImportError, OSError) as error:
        sys.exit(f"mrtr-state: {error}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mrtr-state", description="Safe questions for MCP servers.")
    parser.add_argument("--version", action="version", version=f"mrtr-state {version('mrtr-state')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    keygen = commands.add_parser("keygen", help="print a new key for MRTR_STATE_KEYS")
    keygen.set_defaults(run=lambda _: print(secrets.token_hex(32)))

    free = commands.add_parser("free", help="forget a stuck record, so that its key runs again", epilog=_ENVIRONMENT)
    free.add_argument("record", help="the id that the outcome_unknown message and the log give")
    free.set_defaults(run=lambda options: asyncio.run(_free(options.record)))

    proxy = commands.add_parser("proxy", help="guard a Streamable HTTP server in any language", epilog=_ENVIRONMENT)
    proxy.set_defaults(run=_proxy)
    proxy.add_argument("upstream", metavar="UPSTREAM_URL", help="its MCP endpoint; the proxy serves at the same path")
    proxy.add_argument("--audience", required=True, metavar="NAME", help="this service's name, the same on all workers")
    identity = proxy.add_mutually_exclusive_group(required=True)
    identity.add_argument("--principal-header", metavar="NAME", help="the header in which a gateway names the user")
    identity.add_argument("--anonymous", action="store_true", help="callers have no identity")
    add = proxy.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8080, metavar="N", help="default: %(default)s")
    add("--backend", type=str.lower, choices=("sealed", "opaque"), default="sealed", help="default: %(default)s")
    add("--ttl", type=float, default=600, metavar="S", help="how long a question stays open (default: %(default)s)")
    add("--lease", type=float, default=30, metavar="S", help="silence that means a crash (default: %(default)s)")
    add("--keep-alive", type=float, default=650, metavar="S", help="idle time of a connection (default: %(default)s)")
    add("--allow-host", action="append", default=[], metavar="NAME", help="a Host to accept; may be repeated")
    add("--allow-origin", action="append", default=[], metavar="URL", help="an Origin to accept; may be repeated")
    return parser


def _proxy(options: argparse.Namespace) -> None:
    from .adapters.proxy.server import serve

    serve(
        options.upstream,
        Guard.from_env(audience=options.audience, backend=options.backend, ttl=options.ttl, lease=options.lease),
        host=options.host,
        port=options.port,
        keep_alive=options.keep_alive,
        principal_header=options.principal_header,
        anonymous=options.anonymous,
        allowed_hosts=options.allow_host,
        allowed_origins=options.allow_origin,
    )


async def _free(text: str) -> None:
    if not re.fullmatch("[0-9a-fA-F]{64}", text := text.strip().rstrip(".")):
        raise ValueError("A record's id is 64 hex digits. The outcome_unknown message and the log give it.")
    guard = Guard.from_env()
    config = doors_of(guard).config
    if not (config.ledger and config.shared):
        raise ValueError("Set MRTR_STATE_KEYS and MRTR_STATE_STORE as the workers have them.")
    try:
        await operator.free(config.ledger.records, bytes.fromhex(text))
    except Refused:
        raise ValueError("The store cannot be reached.") from None
    finally:
        await guard.aclose()
    print("Freed. The next call with its key will run.")
