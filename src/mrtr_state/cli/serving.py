"""`proxy` and `wrap`, and the options from which both make their guard."""

import argparse
import os
import secrets
import sys
from collections.abc import Sequence
from typing import Any

from ..core.policy import Policy, check_seconds
from ..core.tokens import digest
from ..gate.selection import Selection
from ..guard import Guard, endpoints_of
from . import guards, home

_SETTINGS = ("audience", "backend", "ttl", "lease", "tasks")
_MAKE_A_GUARD = (
    *_SETTINGS,
    "confirm",
    "confirm_destructive",
    "repeat_window",
    "relay",
    "approve",
    "approve_destructive",
    "approve_wait",
)
_OF_THE_SHELL = ("_", "SHLVL", "PWD", "OLDPWD")
_APPROVE_WAIT = 50  # seconds. Many hosts give up on a call after 60.


def add_guard_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--confirm", action="append", metavar="PATTERN", help="ask before tools of this name or glob; may be repeated")
    add("--confirm-destructive", action="store_true", default=None, help="ask before each tool that may be destructive")
    add("--repeat-window", type=float, metavar="S", help="ask before the same call runs again within S seconds")
    add("--relay", action="store_true", default=None, help="where the client cannot be asked, take the model's word")
    guards.add_options(parser)
    add("--no-tasks", dest="tasks", action="store_false", default=None, help="let the Tasks extension pass unguarded")
    add("--audience", metavar="NAME", help="this service's name, the same on all workers")
    add("--backend", type=lambda text: text.strip().lower(), choices=("sealed", "opaque"), help="default: sealed")
    add("--ttl", type=float, metavar="S", help="how long a question stays open (default: 600)")
    add("--lease", type=float, metavar="S", help="silence that means a crash (default: 30)")


def add_approval_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--approve", action="append", metavar="PATTERN", help="as --confirm, but you decide on a page in your browser")
    add(
        "--approve-destructive",
        action="store_true",
        default=None,
        help="the same for each tool that may be destructive",
    )
    add("--approve-wait", type=float, metavar="S", help=f"how long a call waits for you (default: {_APPROVE_WAIT})")


def proxy(options: argparse.Namespace) -> None:
    from ..adapters.proxy.server import serve

    if options.guard is None and options.audience is None:
        options.parser.error("the following arguments are required: --audience")
    if options.guard is None and options.principal_header is None and not options.anonymous:
        options.parser.error("one of the arguments --principal-header --anonymous is required")
    serve(
        options.upstream,
        guards.with_audit_log(_imported(options) or Guard.from_env(**_settings(options)), options),
        host=options.host,
        port=options.port,
        keep_alive=options.keep_alive,
        principal_header=options.principal_header,
        anonymous=options.anonymous,
        allowed_hosts=options.allow_host,
        allowed_origins=options.allow_origin,
    )


def wrap(options: argparse.Namespace) -> None:
    if os.name != "posix":
        raise ValueError("wrap runs on Linux and macOS. On Windows, use WSL.")
    from ..adapters.stdio import logs, process

    if not (options.command and options.command[0].strip()):
        raise ValueError("Name the server after two dashes: mrtr-state wrap [OPTIONS] -- COMMAND [ARGUMENT ...]")
    stdout = logs.take_stdout()
    guard = _imported(options) or _guard_for_wrap(options, process.local_user())
    sys.exit(process.wrap(options.command, guards.with_audit_log(guard, options), stdout))


def _imported(options: argparse.Namespace) -> Guard | None:
    if options.guard is None:
        return None
    for name in _MAKE_A_GUARD:
        if getattr(options, name, None) is not None:
            option = name.replace("_", "-").replace("tasks", "no-tasks")
            raise ValueError(f"--guard takes the place of --{option}. Set that in the Guard.")
    return guards.imported(options.guard)


def _guard_for_wrap(options: argparse.Namespace, user: str) -> Guard:
    settings, folder = _settings(options), home.Home() if home.is_wanted() else None
    if options.approve_wait is not None and not settings["policy"].approve:
        raise ValueError("--approve-wait applies to --approve and --approve-destructive. Add one of them, or drop it.")
    if settings["policy"].approve:
        from ..approvals.local import LocalApprovals

        wait = _APPROVE_WAIT if options.approve_wait is None else options.approve_wait
        check_seconds("--approve-wait", wait, zero=True)
        settings["approvals"] = LocalApprovals(
            user=user,
            server=options.audience or _name_of(options.command),
            wait=wait,
            home_is_usable=folder.is_usable if folder else None,
        )
    if folder is None:
        guard = Guard.from_env(**settings)
        if options.audience is None and endpoints_of(guard).config.shared:
            raise ValueError("A shared store needs --audience NAME, a name for this server alone.")
        return guard
    guard = folder.guard(**{"audience": _audience_of(options.command)} | settings)
    endpoints_of(guard).amend(key_scope=secrets.token_hex(16))  # A model will send the key "1" again tomorrow.
    return guard


def _audience_of(command: Sequence[str]) -> str:
    """A test server and a live one may differ in one variable alone, and must never share a record."""
    environment = {name: value for name, value in os.environ.items() if name not in _OF_THE_SHELL}
    return digest(list(command), os.getcwd(), environment).hex()


def _name_of(command: Sequence[str]) -> str:
    """For the page. An option's value or a URL may hold a password, so it ends before the first of those."""
    words = [os.path.basename(command[0])]
    for word in command[1:]:
        if word.startswith("--") or any(mark in word for mark in ":=?"):
            return " ".join([*words, "..."])
        words.append(word)
    return " ".join(words)


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    confirm, approve = _selection(options, "confirm"), _selection(options, "approve")
    check_seconds("--repeat-window", options.repeat_window or 0, zero=True)
    if options.relay and not confirm:
        raise ValueError("--relay applies to --confirm and --confirm-destructive. Add one of them, or drop it.")
    policy = Policy(
        confirm=confirm, approve=approve, repeat_window=options.repeat_window or 0, relay=bool(options.relay)
    )
    return {"policy": policy} | {name: value for name in _SETTINGS if (value := getattr(options, name)) is not None}


def _selection(options: argparse.Namespace, verb: str) -> Selection | bool:
    given, destructive = getattr(options, verb, None) or (), bool(getattr(options, f"{verb}_destructive", None))
    patterns = tuple(pattern.strip() for each in given for pattern in each.split(","))
    if not all(patterns):
        raise ValueError(f"--{verb} needs a tool's name, or a glob such as 'delete_*'.")
    return Selection(patterns, destructive) if patterns or destructive else False
