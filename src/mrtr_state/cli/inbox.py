"""`inbox`: one page for the approvals of all of this user's wrapped servers."""

import argparse
import asyncio
import contextlib
import os

from ..core.telemetry import log
from ..guard import Guard, endpoints_of
from . import guards, home


def run(options: argparse.Namespace) -> None:
    if os.name != "posix":
        raise ValueError("inbox runs on Linux and macOS. On Windows, use WSL.")
    from ..adapters.stdio.process import local_user
    from ..approvals.local import LocalApprovals

    approvals = LocalApprovals(user=local_user())
    guard = (home.guard if home.is_wanted() else Guard.from_env)(approvals=approvals)
    if not endpoints_of(guard).config.shared:
        raise ValueError("inbox needs the store of the wrapped servers. Unset MRTR_STATE_STORE, or set it as they do.")
    if not home.is_wanted() and home.exists():
        log.warning("MRTR_STATE_STORE is set, so this inbox does not show the requests in ~/.mrtr-state.")
    guards.with_audit_log(guard, options)

    async def serve() -> None:
        try:
            await approvals.serve_inbox()
        finally:
            await guard.aclose()

    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve())
