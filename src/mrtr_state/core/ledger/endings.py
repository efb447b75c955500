"""The last write of a claim, and what the caller may be told if that write fails."""

import contextlib
from typing import Literal

from msgspec.structs import replace

from ..protocol import Json, Refused, jsontext, limits, outcomes
from .claims import Claim, LegStart
from .moves import Close, LegResult
from .records import Checkpoint, Record


def answer_in_doubt() -> Refused:
    """In place of `store_unavailable`, which would say that the answer is not acted on."""
    return Refused("in_progress", "The store failed, and may have recorded the answer.")


def last_record(claim: Claim, how: Close, result: LegResult) -> Record:
    succeeded = how is Close.END and outcomes.is_success(result.reply) and not result.is_stuck
    record = replace(claim.record if succeeded else claim.latest(), lease=0)
    if how in (Close.END, Close.FREE):
        is_stuck = how is Close.END and (result.is_stuck or outcomes.is_unknown(result.reply))
        return _ended(replace(record, is_stuck=is_stuck), "freed" if how is Close.FREE else "ended", result.reply)
    if how is Close.ABANDON and result.rejected:  # Its journal has forgotten the answer, and would ask anew.
        return replace(record, checkpoint=summary_of(record))
    return record


async def try_to_finish(claim: Claim, version: bytes, record: Record | None) -> bool:
    with contextlib.suppress(Refused):
        return await claim.finish(version, record)
    return False


def refuse_if_reply_may_mislead(start: LegStart, how: Close, result: LegResult, record: Record) -> None:
    """The leg's end is not recorded, so a successor may go on with it. Most replies are true all the same."""
    assert start.claim
    if how is Close.GIVE_BACK and leaves_answers(start):
        raise answer_in_doubt()
    may_be_taken_over = record.resumes or start.claim.record.answers is not None  # Only a takeover needs those kept.
    reply = result.reply
    is_marked = reply is not None and outcomes.is_failure(reply) and outcomes.says_no_effect(reply)
    says_nothing_ran = (how is Close.FREE or is_marked) and may_be_taken_over  # A task's run is never freed.
    # A question gets here only from a task, whose next run must not begin beside this one's successor.
    is_question = reply is not None and outcomes.is_question(reply)
    failed_for_its_lost_claim = start.claim.lost and record.checkpoint and not outcomes.is_success(reply)
    if says_nothing_ran or is_question or failed_for_its_lost_claim:
        raise Refused("in_progress")


def leaves_answers(start: LegStart) -> bool:
    """Whether its claim holds new answers, on which a takeover would act."""
    assert start.claim
    return bool(start.claim.record.answers and start.claim.record.spent and not start.dead)


def _ended(record: Record, phase: Literal["ended", "freed"], reply: Json | None) -> Record:
    summary = None if outcomes.is_success(reply) and not record.is_stuck else summary_of(record)
    record = replace(record, continuation=None, answers=None, checkpoint=summary, handle_in_doubt=False)
    return replace(record, phase=phase, reply=encode_reply(reply))


def summary_of(record: Record) -> Checkpoint | None:
    return record.checkpoint.summary() if record.checkpoint else None


def encode_reply(reply: Json | None) -> bytes | None:
    """`None` if it is too large, or no JSON."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if reply is not None and len(data := jsontext.dumps(reply)) <= limits.REPLY_BYTES:
            return data
    return None
