"""FastMCP can call a task completed, with an empty result, while an answer moves it to its next run."""

import pytest

EARLY = {"result": {"taskId": "T", "status": "completed", "result": {"content": []}}}


@pytest.fixture(autouse=True)
def guarded_worker(office):
    office.has_guarded_worker = True


async def test_a_key_does_not_keep_the_empty_result(office):
    await office.call(idempotency_key="k")
    office.faults["tasks/get"] = EARLY
    await office.ask("get")
    office.finish()
    assert (await office.call(idempotency_key="k")).text == "Booked."


async def test_a_result_that_stays_empty_is_shown(office):
    await office.call(idempotency_key="k")
    office.task = EARLY["result"]
    assert (await office.ask("get")).result["status"] == "completed"


async def test_an_empty_result_that_cannot_be_confirmed_is_not_shown(office):
    async def request(method, params):
        return replies.pop(0)

    await office.call(idempotency_key="k")
    office.request, replies = request, [EARLY, {"error": {"code": -32603, "message": "Internal error"}}]
    assert (await office.ask("get")).reason == "in_progress"
