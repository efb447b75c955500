"""The commands for whoever is on call."""

import argparse
import asyncio
import getpass
import json
import os
import re
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from ..core.audit import Audit, Trail
from ..core.ledger import operator
from ..core.ledger.ledger import Ledger
from ..core.ledger.records import Closure
from ..core.protocol import Call, Json, Refused, jsontext, limits
from ..guard import Guard, endpoints_of
from . import guards, home

Command = Callable[[Ledger, argparse.Namespace], Awaitable[None]]

_CHANGES = ("settle", "free", "resolve")


def add_commands(commands: Any, epilog: str) -> None:
    def add(name: str, command: Command, help: str) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = commands.add_parser(name, help=help, epilog=epilog)
        parser.set_defaults(run=lambda options: asyncio.run(_run(name, command, options)))
        guards.add_options(parser, has_events=name in _CHANGES)
        if name != "list":
            parser.add_argument("record", help="the id that the outcome_unknown message and the log give")
        if name in _CHANGES:
            parser.add_argument("--note", metavar="TEXT", required=name == "resolve", help="what was done, and why")
        else:
            parser.add_argument("--json", action="store_true", help="one JSON object on a line for each record")
        return parser

    add("list", _list, "list the records").add_argument(
        "--stuck", action="store_true", help="only those that need someone"
    )
    add("show", _show, "show whose call a record is, and how far it got")
    settle = add("settle", _settle, "say what became of the step in doubt, so that a retry goes on")
    settle.add_argument("step", help="its key")
    ruling = settle.add_mutually_exclusive_group(required=True)
    ruling.add_argument("--ran", metavar="RESULT_AS_JSON", help="it had its effect, with this result (null for none)")
    ruling.add_argument(
        "--not-run", action="store_true", help="it had none; stop the worker first, if it is only paused"
    )
    settle.add_argument("--rerun-handler", action="store_true", help="the code outside the steps is safe to run again")
    free = add("free", _free, "forget a stuck record, so that its key runs again")
    free.add_argument("--force", action="store_true", help="even if steps have finished, which then run again")
    add("resolve", _resolve, "say that a person has dealt with a stuck record; its key stays shut")


async def _run(name: str, command: Command, options: argparse.Namespace) -> None:
    if "record" in options:
        if not re.fullmatch("[0-9a-fA-F]{64}", text := options.record.strip().rstrip(".")):
            raise ValueError("A record's id is 64 hex digits. The outcome_unknown message and the log give it.")
        options.record = bytes.fromhex(text)
    if name in _CHANGES and options.note is not None:
        options.note = options.note.strip().encode(errors="backslashreplace").decode()
        if not 0 < len(options.note) <= limits.NOTE_CHARACTERS:
            raise ValueError(f"--note takes a text of up to {limits.NOTE_CHARACTERS} characters.")
    guard = guards.with_audit_log(_guard(options), options)
    config = endpoints_of(guard).config
    if not (config.ledger and config.shared):
        raise ValueError("Set MRTR_STATE_KEYS and MRTR_STATE_STORE as the workers have them.")
    try:
        is_event = name in _CHANGES and config.audit is not None
        before = await operator.show(config.ledger.records, options.record, config.ledger.now()) if is_event else {}
        await command(config.ledger, options)
        if is_event and config.audit:
            await _tell(config.audit, name, before, options)
    except Refused:
        raise ValueError("The store cannot be reached.") from None
    finally:
        await guard.aclose()


def _guard(options: argparse.Namespace) -> Guard:
    if options.guard is not None:
        return guards.imported(options.guard)
    return home.guard() if home.is_wanted() and home.exists() else Guard.from_env()


async def _tell(trail: Trail, kind: str, record: Json, options: argparse.Namespace) -> None:
    call = Call("", record["name"] or "", {}, principal=record["principal"])
    ruling = {"key": options.step, "outcome": "not_run" if options.not_run else "ran"} if kind == "settle" else {}
    if not await Audit(trail, bytes.fromhex(record["record"]), call).tell(
        kind=kind, by=_login(), note=options.note, **ruling
    ):
        raise ValueError("The record was changed, but the audit trail did not take the event.")


def _login() -> str:
    """Under sudo, that of the person."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # as in many containers
        return str(os.getuid())


async def _list(ledger: Ledger, options: argparse.Namespace) -> None:
    is_empty = True
    async for record in operator.listing(ledger.records, ledger.now()):
        is_empty = False
        if record["stuck"] or not options.stuck:
            print(json.dumps(record) if options.json else _line(record))
    if is_empty:  # On the wrong store, silence would say that nothing is stuck.
        print("This store has no records at all. Is MRTR_STATE_STORE the one that the workers use?", file=sys.stderr)


async def _show(ledger: Ledger, options: argparse.Namespace) -> None:
    record = await operator.show(ledger.records, options.record, ledger.now())
    if options.json:
        return print(json.dumps(record))
    for name, value in record.items():
        if name not in ("earlier", "steps"):
            print(f"{name:11}{_shown(value)}")
    if record["earlier"]:
        print(f"{'steps':11}{record['earlier']} earlier ones: finished")
    for key, state in record["steps"].items():
        print(f"{'step':11}{_shown(key)}: {state}")


async def _settle(ledger: Ledger, options: argparse.Namespace) -> None:
    try:
        result = None if options.not_run else jsontext.dumps(jsontext.loads(options.ran.encode()))
    except (ValueError, RecursionError):
        raise ValueError("--ran takes JSON, such as null, 42 or '\"text in quotes\"'.") from None
    await operator.settle(
        ledger.records, options.record, options.step, result, ledger.now(), rerun_handler=options.rerun_handler
    )
    print("Settled. The flow goes on when its call is sent again.")


async def _free(ledger: Ledger, options: argparse.Namespace) -> None:
    await operator.free(ledger.records, options.record, ledger.now(), force=options.force)
    print("Freed. The next call with its key will run.")


async def _resolve(ledger: Ledger, options: argparse.Namespace) -> None:
    await operator.resolve(ledger.records, options.record, Closure(_login(), options.note), ledger.now())
    print("Resolved. A retry will hear that the call is closed.")


def _line(record: Json) -> str:
    doubts = [f"{_shown(key)}: {state}" for key, state in record["steps"].items() if state != "finished"]
    about = [_shown(record[name]) for name in ("began", "name", "principal")]
    label = [_shown(record["label"])] if record["label"] else []
    undos = [f"undos left: {record['undos']}"] if record["undos"] and record["stuck"] else []
    return "  ".join([record["record"], f"{record['phase']:11}", *about, *label, *doubts, *undos])


def _shown(value: object) -> str:
    """Callers chose these texts, so they must not reach the terminal as commands."""
    if isinstance(value, str):
        return value if value.isprintable() else json.dumps(value)
    if type(value) is int:
        return str(value)
    return "-" if value is None else "yes" if value else "no"
