"""A reply, for a caller whose protocol version may not be the first one's."""

import pytest

from mrtr_state import Policy
from tests.desk import CINDER, says
from tests.unit.core.handlers import returning

OLDER = {"protocol_version": "2025-11-25"}


@pytest.mark.parametrize(
    ("kind", "content", "replayed"),
    [
        ("integer", {"result": 7}, 7),
        ("object", {"result": 7}, {"result": 7}),
        (None, {"result": 7}, {"result": 7}),
        ("integer", {"result": 7, "more": 8}, {"result": 7, "more": 8}),
    ],
)
async def test_only_what_an_older_version_had_to_wrap_is_unwrapped(desk, kind, content, replayed):
    tool = {"tool": {"outputSchema": kind and {"type": kind}}}
    leg = {"handler": returning({"result": {"content": [], "structuredContent": content}}), "idempotency_key": "k"}
    await desk.leg(call=OLDER | tool, **leg)
    assert (await desk.leg(call=tool, **leg)).result["structuredContent"] == replayed


@pytest.mark.parametrize(("method", "offered"), [("resources/read", {}), ("tools/call", {"cacheScope": "public"})])
@pytest.mark.parametrize("single_use", [True, False])
async def test_no_reply_to_an_answer_may_be_cached_for_others(desk, method, offered, single_use):
    desk.configure(policy=Policy(single_use=single_use))
    call = {"method": method}
    reply = await desk.leg(await desk.token(call=call), CINDER, call=call, handler=returning(says("Yours.", **offered)))
    assert (reply.result["cacheScope"], reply.result["ttlMs"]) == ("private", 0)


@pytest.mark.parametrize(
    ("fields", "is_error"), [(OLDER | {"wants_task": True}, True), (OLDER, False), ({"wants_task": True}, False)]
)
async def test_a_refusal_is_an_error_only_for_an_older_client_that_wants_a_task(desk, fields, is_error):
    desk.configure(authorize=lambda call: False)
    assert ("error" in await desk.leg(call=fields)) is is_error
