"""The options that all commands share: a guard from Python, and a file for its audit trail."""

import argparse
import importlib
import os
import sys

from ..core.audit import Event
from ..core.idempotency import record_info
from ..core.protocol import jsontext
from ..guard import Guard, endpoints_of


def add_options(parser: argparse.ArgumentParser, *, has_events: bool = True) -> None:
    parser.add_argument("--guard", metavar="MODULE:NAME", help="a Guard built in Python, in place of one made here")
    if has_events:
        add_audit_log(parser)


def add_audit_log(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--audit-log", metavar="FILE", help="append a line of JSON for each audit event")


def imported(reference: str) -> Guard:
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


def with_audit_log(guard: Guard, options: argparse.Namespace) -> Guard:
    if (path := getattr(options, "audit_log", None)) is not None:
        endpoints_of(guard).add_audit(AuditLog(path))
    return guard


class AuditLog:
    """It opens the file for each event, so that the file can be rotated. Several processes may share it."""

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(os.path.expanduser(path.strip()))
        try:
            self._append(b"")
        except OSError as error:
            raise ValueError(f"--audit-log cannot write to {self._path}: {error.strerror}.") from None

    def __call__(self, event: Event) -> None:
        about = record_info(event.call)
        line = {"time": event.time.isoformat(), "kind": event.kind, "record": event.record}
        line |= {"name": about.name, "principal": about.principal or ""}
        details = {name: getattr(event, name) for name in ("key", "text", "answer", "outcome", "by", "note")}
        self._append(
            jsontext.dumps(line | {name: value for name, value in details.items() if value is not None}) + b"\n"
        )

    def _append(self, line: bytes) -> None:
        with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            if os.path.isfile(self._path):
                os.chmod(self._path, 0o600)
            file.write(line)
