"""`proxy` and `wrap`, and the options from which both make their guard."""

import argparse
import importlib
import os
import sys

from ..core.policy import Policy, check_seconds
from ..gate.selection import Selection
from ..guard import Guard, endpoints_of

_SETTINGS = ("audience", "backend", "ttl", "lease", "tasks")
_MAKE_A_GUARD = (*_SETTINGS, "confirm", "confirm_destructive", "repeat_window", "relay")


def add_guard_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--confirm", action="append", metavar="PATTERN", help="ask before tools of this name or glob; may be repeated")
    add("--confirm-destructive", action="store_true", default=None, help="ask before each tool that may be destructive")
    add("--repeat-window", type=float, metavar="S", help="ask before the same call runs again within S seconds")
    add("--relay", action="store_true", default=None, help="where the client cannot be asked, take the model's word")
    add("--guard", metavar="MODULE:NAME", help="a Guard built in Python, in place of the options that make one")
    add("--no-tasks", dest="tasks", action="store_false", default=None, help="let the Tasks extension pass unguarded")
    add("--audience", metavar="NAME", help="this service's name, the same on all workers")
    add("--backend", type=lambda text: text.strip().lower(), choices=("sealed", "opaque"), help="default: sealed")
    add("--ttl", type=float, metavar="S", help="how long a question stays open (default: 600)")
    add("--lease", type=float, metavar="S", help="silence that means a crash (default: 30)")


def proxy(options: argparse.Namespace) -> None:
    from ..adapters.proxy.server import serve

    if options.guard is None and options.audience is None:
        options.parser.error("the following arguments are required: --audience")
    if options.guard is None and options.principal_header is None and not options.anonymous:
        options.parser.error("one of the arguments --principal-header --anonymous is required")
    serve(
        options.upstream,
        _guard(options),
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
    guard = _guard(options)
    if options.guard is None and options.audience is None and endpoints_of(guard).config.shared:
        raise ValueError("A shared store needs --audience NAME, a name for this server alone.")
    sys.exit(process.wrap(options.command, guard, stdout))


def _guard(options: argparse.Namespace) -> Guard:
    given = {name: value for name in _MAKE_A_GUARD if (value := getattr(options, name)) is not None}
    if options.guard is not None:
        if given:
            option = next(iter(given)).replace("_", "-").replace("tasks", "no-tasks")
            raise ValueError(f"--guard takes the place of --{option}. Set that in the Guard.")
        return _imported(options.guard)
    patterns = tuple(pattern.strip() for each in options.confirm or () for pattern in each.split(","))
    if not all(patterns):
        raise ValueError("--confirm needs a tool's name, or a glob such as 'delete_*'.")
    check_seconds("--repeat-window", options.repeat_window or 0, zero=True)
    confirms = bool(options.confirm or options.confirm_destructive)
    if options.relay and not confirms:
        raise ValueError("--relay applies to --confirm and --confirm-destructive. Add one of them, or drop it.")
    policy = Policy(
        confirm=confirms and Selection(patterns, bool(options.confirm_destructive)),
        repeat_window=options.repeat_window or 0,
        relay=bool(options.relay),
    )
    return Guard.from_env(policy=policy, **{name: given[name] for name in _SETTINGS if name in given})


def _imported(reference: str) -> Guard:
    module, _, name = (part.strip() for part in reference.partition(":"))
    if not (module and name) or "/" in module or module.endswith(".py"):
        raise ValueError("--guard must read MODULE:NAME, such as rules:guard for `guard = Guard(...)` in rules.py.")
    sys.path.append(os.getcwd())
    try:
        guard = getattr(importlib.import_module(module), name)
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise ValueError(
            f"--guard does not import ({cause}). Check the name, and that PYTHONPATH has its folder."
        ) from None
    if not isinstance(guard, Guard):
        raise ValueError(f"--guard names a {type(guard).__name__}. It must name a Guard, such as Guard.from_env(...).")
    return guard
