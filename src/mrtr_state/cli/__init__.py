"""The `mrtr-state` command."""

import argparse
import logging
import os
import secrets
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from . import guards, inbox, records, serving

_ENVIRONMENT = (
    "Keys and store come from MRTR_STATE_KEYS and MRTR_STATE_STORE. Without both, all but proxy use ~/.mrtr-state."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, since a host shows little of a server's stderr."""
        if message.startswith("unrecognized arguments"):
            message += ". Each option and each value is an argument of its own, and a server's command follows --"
        self.exit(2, f"{self.prog}: {message}. See --help.\n")


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    at = words.index("--") if words[:1] == ["wrap"] and "--" in words else len(words)
    options = _parser().parse_args(words[:at])
    if words[:1] == ["wrap"]:
        options.command = words[at + 1 :]
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s %(name)s: %(message)s")
    try:
        options.run(options)
    except BrokenPipeError:  # as after `list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, ImportError, OSError) as error:
        sys.exit(f"mrtr-state: {error}")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="mrtr-state", description="Safe questions for MCP servers.")
    parser.add_argument("--version", action="version", version=f"mrtr-state {version('mrtr-state')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    keygen = commands.add_parser("keygen", help="print a new key for MRTR_STATE_KEYS")
    keygen.set_defaults(run=lambda _: print(secrets.token_hex(32)))

    records.add_commands(commands, _ENVIRONMENT)

    usage = "mrtr-state wrap [OPTIONS] -- COMMAND [ARGUMENT ...]"
    wrap = commands.add_parser("wrap", help="guard a stdio server in any language", usage=usage, epilog=_ENVIRONMENT)
    wrap.set_defaults(run=serving.wrap)
    serving.add_guard_options(wrap)
    serving.add_approval_options(wrap)

    page = commands.add_parser("inbox", help="decide the approvals of all your wrapped servers", epilog=_ENVIRONMENT)
    page.set_defaults(run=inbox.run)
    guards.add_audit_log(page)

    proxy = commands.add_parser("proxy", help="guard a Streamable HTTP server in any language", epilog=_ENVIRONMENT)
    proxy.set_defaults(run=serving.proxy, parser=proxy)
    proxy.add_argument("upstream", metavar="UPSTREAM_URL", help="its MCP endpoint; the proxy serves at the same path")
    serving.add_guard_options(proxy)
    identity = proxy.add_mutually_exclusive_group()
    identity.add_argument("--principal-header", metavar="NAME", help="the header in which a gateway names the user")
    identity.add_argument("--anonymous", action="store_true", help="callers have no identity")
    add = proxy.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8080, metavar="N", help="default: %(default)s")
    add("--keep-alive", type=float, default=650, metavar="S", help="idle time of a connection (default: %(default)s)")
    add("--allow-host", action="append", default=[], metavar="NAME", help="a Host to accept; may be repeated")
    add("--allow-origin", action="append", default=[], metavar="URL", help="an Origin to accept; may be repeated")
    return parser
