"""What a model and an approver are told of an approval."""

import json

from ..core.protocol import Refused
from .entries import Approval
from .requests import ApprovalRequests

PROGRESS = "Waiting for a person's approval."
_DENIED = "A person has denied this call. Do not repeat it unless the user asks."
_EARLIER_PARTS = "Earlier parts of the call may have taken effect."


def awaiting(may_have_begun: bool, earlier: str, directions: str) -> str:
    start = str(Refused("awaiting_approval"))
    if may_have_begun:
        start = f"This call cannot go on until a person approves it. Send the same request again. {_EARLIER_PARTS}"
    return " ".join(filter(None, (start, earlier, directions)))


def after_earlier_parts(refused: Refused) -> Refused:
    return Refused(refused.reason, f"{refused.detail} {_EARLIER_PARTS}".lstrip())


async def denied(requests: ApprovalRequests, approval: Approval, may_have_begun: bool) -> str:
    """A caller who timed out never heard of the earlier run, and would take the no for the fate of that one."""
    run = await _earlier_run(requests, approval)
    why = f"Their reason: {json.dumps(approval.reason, ensure_ascii=False)}" if approval.reason else ""
    return " ".join(filter(None, (_DENIED, run and f"{run}.", _EARLIER_PARTS if may_have_begun else "", why)))


async def for_a_chat(requests: ApprovalRequests, approval: Approval) -> str:
    """Whoever decides by a button never sees the page's warnings. They come first, where no argument can hide them."""
    earlier = await about_the_earlier_run(requests, approval)
    return " ".join(filter(None, (earlier, _EARLIER_PARTS if approval.may_have_begun else "", approval.text)))


async def about_the_earlier_run(requests: ApprovalRequests, approval: Approval) -> str:
    """For the page too."""
    run = await _earlier_run(requests, approval)
    return run and f"{run}, so an approval would run it again."


async def _earlier_run(requests: ApprovalRequests, approval: Approval) -> str:
    if (found := await requests.run_before(approval)) is None:
        return ""
    earlier, fate = found
    return f"The same call {fate} {span((requests.now() - earlier.at) / 1000)} ago"


def span(seconds: float) -> str:
    for units, length in (("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{round(seconds / length)} {units}"
    count = max(0, round(seconds))
    return "1 second" if count == 1 else f"{count} seconds"
