"""Tasks on the core's seam: a handle is recorded before it goes out, and a retry gets the task as it is now."""

from collections.abc import Awaitable

from ..core.config import Config
from ..core.ledger.moves import LegResult
from ..core.ledger.records import STUCK_LIFETIME, Record
from ..core.protocol import Call, Effect, Json, Refused, jsontext, outcomes, replace
from ..core.request import Extension, Leg, Proceed, Request
from ..core.telemetry import log
from ..core.transport import Transport
from .origin import Origins
from .requests import TaskRequest
from .runs import Runs
from .state import TaskRecords, with_margin
from .wire import without_the_extension


class Tasks(Extension):
    def __init__(self, config: Config, *, stable_principal: bool = True) -> None:
        self.config = config
        self.guarded = config.tasks and config.ledger is not None and stable_principal
        self._why_unguarded = "there is no store" if stable_principal else "the principal is a raw authorization header"
        self._has_warned = not config.tasks
        if config.ledger:
            self.ledger, self.records = config.ledger, TaskRecords(config, config.ledger)
            self.runs = Runs(self.records, self.ledger.records)
            self.origins = Origins(self.records, self.runs, self.ledger)

    def serve(self, sent: Call, transport: Transport) -> Awaitable[Json]:
        """A request about a task."""
        return self._requests(sent, transport).serve()

    async def around_request(self, request: Request, proceed: Proceed) -> LegResult:
        for _ in range(2):  # A task that is found dead gives way to a takeover.
            result = await proceed()
            if not (result.replayed and self.guarded and (id := _task_id(request.call, result))):
                return result
            assert request.attempt
            if now := await self._requests(request.call, request.transport).retry(request.attempt.flow, id):
                return replace(result, reply=now)
        raise Refused("in_progress")

    async def around_leg(self, leg: Leg, proceed: Proceed) -> LegResult:
        inherited = self._prepare_for_a_queue(leg) if leg.request.transport.has_guarded_worker else None
        result = await proceed()
        if not (id := _task_id(leg.call, result)):
            return result
        if not self.guarded:
            self._warn()
            return result
        assert result.reply
        try:
            await self._record(leg, result.reply, inherited)
        except Refused:
            await self._requests(leg.call, leg.request.transport).try_to_ask("tasks/cancel", id)
            detail = "Its task had begun and could not be recorded, so it was asked to stop."
            return LegResult(None, max(result.effect, Effect.UNKNOWN), error=Refused("outcome_unknown", detail))
        return result

    def _prepare_for_a_queue(self, leg: Leg) -> Record | None:
        """A queue starts a handler from the top, unless its task inherits the checkpoint of this record."""
        if leg.start.checkpoint:
            return leg.start.dead
        continuation = leg.start.continuation
        if self.guarded and not (continuation.is_blank or continuation.is_of_an_extension):
            leg.call = without_the_extension(leg.call)
        return None

    async def _record(self, leg: Leg, handle: Json, inherited: Record | None) -> None:
        """The task's own record comes last, since a guarded worker runs nothing before that is there."""
        id, claim = handle["result"]["taskId"], leg.claim
        flow, retain = (claim.flow, claim.record.retain) if claim else (b"", 0)
        record = self.records.new(handle["result"], leg.call, flow, retain)
        if claim:
            await claim.record_handle(jsontext.dumps(handle), _key_lifetime(leg, record) if retain else 0)
        if inherited:
            await self.runs.inherit(id, record, inherited)
        await self.records.create(id, record)

    def _requests(self, sent: Call, transport: Transport) -> TaskRequest:
        return TaskRequest(self.config, self.records, self.origins, sent, transport)

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("Tasks pass unguarded, because %s.", self._why_unguarded)


def _key_lifetime(leg: Leg, task: Record) -> float:
    """Until the result is seen. A queue's worker can die and leave a stuck run, of which nobody tells the key."""
    may_get_stuck = leg.request.transport.has_guarded_worker
    return with_margin(max(task.retain, STUCK_LIFETIME) if may_get_stuck else task.retain)


def _task_id(call: Call, result: LegResult) -> str | None:
    is_handle = call.method == "tools/call" and result.reply is not None and outcomes.is_task(result.reply)
    return result.reply["result"]["taskId"] if is_handle and result.reply else None
