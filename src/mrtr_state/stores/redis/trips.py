"""One trip: the scripts of a batch, and after them the `INFO` and `WAIT` by which their results can be trusted.

Hosted servers allow no `INFO` inside a script. So the scripts are told the replication id, which is checked after them.
"""

import re
from enum import Enum, auto
from typing import Any, NamedTuple

from redis import exceptions

from ...core.store import StoreError
from ..batches import Job
from .commands import Command, Words
from .errors import EVICTS, RefusedAfterWrite, explained
from .line import Line
from .lineage import Lineage, fields
from .urls import Options

_REPLICA_WAIT_MS = 2000
_MEMORY = (b"INFO", b"memory")
_REPLICATION = (b"INFO", b"replication")
_KEEPS_RECORDS = re.compile(rb"\nmaxmemory(:0|_policy:noeviction)\s")
_WROTE = 1


class _Stamp(Enum):
    """What became of the replication id that the scripts were told."""

    CURRENT = auto()
    RENEWED = auto()  # The server has a new one, and lost nothing.
    BROKEN = auto()


class _Findings(NamedTuple):
    """What the checks of one trip came to. A check that was not needed has passed."""

    eviction: StoreError | None
    stamp: _Stamp | Exception
    replicas: int | Exception


class Trips:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._lineage = Lineage()

    async def make(self, line: Line, jobs: list[Job[Command]]) -> None:
        await line.open()
        if self._options.detect_rollback and not line.stamps:
            await self._learn_stamps(line)
        checked = await _check_eviction_first(line, jobs)
        jobs = [job for job in jobs if job.is_waiting]  # Nothing may wait between here and the sending.
        if not jobs:
            return
        commands = [job.request for job in jobs]
        checks = self._checks(commands, eviction_checked=checked)
        replies, reports = await _send(line, commands, checks)
        findings = _Findings(
            eviction=_eviction(line, reports["memory"]) if "memory" in reports else None,
            stamp=await self._stamp(line, reports["replication"]) if "replication" in reports else _Stamp.CURRENT,
            replicas=reports.get("wait", self._options.replicas),
        )
        for job, reply in zip(jobs, replies, strict=True):
            job.end(self._objection(job.request, reply, findings) or reply)

    def _checks(self, commands: list[Command], *, eviction_checked: bool) -> dict[str, Words]:
        checks: dict[str, Words] = {}
        if not eviction_checked and any(command.checks_eviction for command in commands):
            checks["memory"] = _MEMORY
        if self._options.detect_rollback and any(command.acts_on_doubt for command in commands):
            checks["replication"] = _REPLICATION
        if self._options.replicas and any(command.swap for command in commands):
            checks["wait"] = ("WAIT", self._options.replicas, _REPLICA_WAIT_MS)
        return checks

    def _objection(self, command: Command, reply: Any, findings: _Findings) -> Exception | None:
        """Why the caller must not have this reply."""
        if isinstance(reply, Exception):
            return reply
        if command.checks_eviction and findings.eviction:
            return RefusedAfterWrite(str(findings.eviction)) if reply == _WROTE else findings.eviction
        if command.acts_on_doubt and (objection := _stamp_objection(reply, findings.stamp)):
            return objection
        if isinstance(findings.replicas, Exception):
            return findings.replicas if command.swap else None
        if reply == _WROTE and findings.replicas < self._options.replicas:
            return StoreError(f"Only {findings.replicas} of {self._options.replicas} Redis replicas confirmed a write.")
        return None

    async def _stamp(self, line: Line, replication: bytes | Exception) -> _Stamp | Exception:
        if isinstance(replication, Exception):
            return replication
        told = line.stamps[0]
        if b"role:master" in replication and b"master_replid:" + told in replication:
            return _Stamp.CURRENT
        await self._learn_stamps(line)
        return _Stamp.RENEWED if told in line.stamps else _Stamp.BROKEN

    async def _learn_stamps(self, line: Line) -> None:
        # In this order, a server that was a replica under the id's predecessor shows it in its stats.
        info = fields(b"\n".join(await line.ask(_REPLICATION, ("INFO", "stats"), ("INFO", "server"))))
        if info[b"role"] != b"master":
            raise exceptions.ReadOnlyError
        line.stamps = self._lineage.observe(info)


async def _send(line: Line, commands: list[Command], checks: dict[str, Words]) -> tuple[list[Any], dict[str, Any]]:
    """The reply to each command, and to each check by its name."""
    stamps = b",".join(line.stamps)
    pipeline: list[Words] = []
    places = []
    for command in commands:
        if command.moving_to:
            pipeline.append(("ASKING",))
        places.append(len(pipeline))
        pipeline.append(command.words(stamps))
    replies = await line.send(*pipeline, *checks.values())
    return [replies[place] for place in places], dict(zip(checks, replies[len(pipeline) :], strict=True))


async def _check_eviction_first(line: Line, jobs: list[Job[Command]]) -> bool:
    """Make the check on a trip of its own, unless it is likely to pass and the claims can be undone if it does not.

    A new entry can be removed again. One that was overwritten cannot be put back. Returns whether the check was made.
    """
    keyed = [job for job in jobs if job.request.checks_eviction]
    if not keyed:
        return False
    if line.passed_eviction_check and not any(job.request.overwrites for job in keyed):
        return False
    (memory,) = await line.send(_MEMORY)
    if refusal := _eviction(line, memory):
        for job in keyed:
            job.end(refusal)
    return True


def _eviction(line: Line, memory: bytes | exceptions.RedisError) -> StoreError | None:
    """Why this server takes no keyed claim."""
    line.passed_eviction_check = False
    if isinstance(memory, Exception):
        return explained(memory)
    if not _KEEPS_RECORDS.search(memory):
        return StoreError(EVICTS)
    line.passed_eviction_check = True
    return None


def _stamp_objection(reply: Any, stamp: _Stamp | Exception) -> Exception | None:
    if isinstance(stamp, Exception):
        return stamp
    if stamp is _Stamp.BROKEN:
        return StoreError("Redis changed its role during a write.") if reply == _WROTE else exceptions.TryAgainError()
    if stamp is _Stamp.RENEWED and isinstance(reply, list):  # Its doubt may come from an id that it was not told.
        return exceptions.TryAgainError()
    return None
