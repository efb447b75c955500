"""Frozen tokens and records of flows that have failed. Each must open in every later release."""

import contextlib
import json
from hashlib import sha256
from pathlib import Path

from examples.rig.wire import accept
from mrtr_state import Flow, NoEffect, interactive
from mrtr_state.core.ledger import operator
from mrtr_state.guard import endpoints_of
from tests.desk import says
from tests.unit.test_appended_formats import call, restored

TEXT = (Path(__file__).parents[1] / "vectors/v1-failures.json").read_bytes()
DOUBTS_TEXT = (Path(__file__).parents[1] / "vectors/v1-doubts.json").read_bytes()
FROZEN, DOUBTS = json.loads(TEXT), json.loads(DOUBTS_TEXT)
KEYED = {"idempotency_key": "k"}


def never() -> dict:
    raise AssertionError


async def shown(name, vectors=FROZEN):
    ledger = endpoints_of(await restored(name, vectors)).config.ledger
    return await operator.show(ledger.records, bytes.fromhex(vectors[name]["records"][0]["id"]), ledger.now())


def test_the_vectors_are_unchanged():
    assert sha256(TEXT).hexdigest() == "98845bf694d1114449131366c4b24e6776ca143415d51da8f638310aa8a2886c"
    assert sha256(DOUBTS_TEXT).hexdigest() == "4b69f996b21fe49fa2f542cffec64a582aaa717873ebcd7706665650508a0d42"


async def test_a_failing_flow_with_a_caught_refusal_finishes_its_undo_with_an_exact_result():
    released = []

    def release(hold) -> None:
        released.append(hold)

    @interactive(resume=True)
    async def book(flow: Flow):
        await flow.step("look", never)
        flow.on_failure(never)
        flow.keep()
        flow.on_failure(flow.step, "release", release, await flow.step("hold", never))
        with contextlib.suppress(NoEffect):
            await flow.step("gift", never)
        flow.on_failure(flow.step, "void", never)
        return says(await flow.step("pay", never))

    reply = await call(await restored("failing", FROZEN), lambda call: book(), KEYED)
    assert (reply.text.startswith("Closed."), released) == (True, [{1: (2, 3)}])


async def test_a_question_with_an_undo_beside_a_doubt():
    guard, reply = await restored("question", FROZEN), None
    for _ in range(3):
        token = reply.token if reply else FROZEN["question"]["token"]
        reply = await call(guard, arguments=KEYED, token=token, answers={"sure": accept(sure="maybe")})
    ledger, flow = endpoints_of(guard).config.ledger, bytes.fromhex(FROZEN["question"]["records"][0]["id"])
    record = await operator.show(ledger.records, flow, ledger.now())
    assert (reply.reason, record["stuck"], record["undos"]) == ("invalid_answer", True, 1)


async def test_a_stuck_ending_with_its_label():
    record = await shown("stuck")
    assert (record["phase"], record["stuck"], record["label"], record["undos"]) == ("failed", True, "A7", 2)


async def test_a_resolved_record():
    assert (await shown("resolved"))["resolved"] == "olga: Paid by hand."


async def test_a_queues_ruling_is_not_the_operators():
    assert (await shown("queue"))["steps"]["pay"] == "in doubt"


async def test_an_ending_with_two_steps_in_doubt():
    assert (await shown("doubts", DOUBTS))["steps"] == {"pay": "in doubt", "alert": "in doubt"}
