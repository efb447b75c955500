"""Frozen tokens and records of the gate, checkpoints, receipts and tasks. Each must open in every later release."""

import json
from hashlib import sha256
from pathlib import Path

import pytest
import sqlalchemy as sa

from examples.rig.wire import Reply, accept
from mrtr_state import Call, Flow, Guard, Policy, interactive
from mrtr_state.core.ledger import operator
from mrtr_state.flow.receipts import RECEIPTS
from mrtr_state.guard import endpoints_of
from mrtr_state.stores import MemoryStore
from mrtr_state.tasks.worker import Delivery, deliver
from tests.desk import CINDER, asks, says
from tests.unit.gate.calls import YES
from tests.unit.tasks.office import Office

TEXT = (Path(__file__).parents[1] / "vectors/v1-appended.json").read_bytes()
HANDLES_TEXT = (Path(__file__).parents[1] / "vectors/v1-handles.json").read_bytes()
FROZEN, HANDLES = json.loads(TEXT), json.loads(HANDLES_TEXT)


async def restored(name, vectors=FROZEN, **policy):
    """A guard a minute after the vector's records were written."""
    clock = [0]
    store = MemoryStore(clock=lambda: clock[0])
    for record in vectors[name]["records"]:
        await store.swap(record["id"], None, bytes.fromhex(record["version"]), bytes.fromhex(record["data"]), 600)
    clock[0] = 60
    return Guard(
        keys=vectors["key"], store=store, audience="desk", policy=Policy(**policy), clock=lambda: vectors["now"] + 60
    )


async def call(guard, handler=None, arguments={}, **fields):  # noqa: B006
    async def books(call):
        return says("Booked.")

    return Reply(
        await guard.handle(Call("tools/call", "book", arguments, principal="alice", **fields), handler or books)
    )


def test_the_vectors_are_unchanged():
    assert sha256(TEXT).hexdigest() == "38172a78a0f023dbfbf5de3b12957e9d973abb065af90d12244ae1121704c7db"
    assert sha256(HANDLES_TEXT).hexdigest() == "97f97d95ecf716ba395d2073a0d4f653bd49d28b6b4f0eeba9445bcad417f111"


async def test_a_question_of_the_gate():
    assert (await call(await restored("question"), token=FROZEN["question"]["token"], answers=YES)).text == "Booked."


async def test_a_window():
    guard = await restored("code", repeat_window=600)
    assert "already ran 60 seconds ago" in (await call(guard, capabilities={})).text


async def test_the_code_of_a_window():
    guard = await restored("code", repeat_window=600)
    arguments = {"confirmation_code": FROZEN["code"]["code"]}
    assert (await call(guard, arguments=arguments, capabilities={})).text == "Booked."


@pytest.mark.parametrize("name", ["checkpoint", "ruling"])
async def test_a_checkpoint_with_its_receipt_or_its_ruling(name, tmp_path):
    RECEIPTS.create(engine := sa.create_engine(f"sqlite:///{tmp_path}/books.db"))
    with engine.begin() as db:
        for id, result in FROZEN[name]["receipts"].items():
            db.execute(RECEIPTS.insert(), {"id": id, "created": 0, "result": bytes.fromhex(result)})

    def never(*_: object) -> str:
        raise AssertionError

    @interactive(resume=True)
    async def refund(flow: Flow):
        return says(f"{await flow.ensure('pay', never)}, {await flow.transact('books', engine, never)}")

    reply = await call(await restored(name), lambda call: refund(), {"idempotency_key": "k"})
    assert reply.text == {"checkpoint": "paid, entry 1", "ruling": "paid, by hand"}[name]


async def test_a_task():
    (key,) = (await Office(None).ask("get", on=await restored("task"))).questions
    assert key == FROZEN["task"]["key"]


async def test_the_state_in_a_tasks_queue():
    async def handler(call):
        return says(f"{call.state} {call.arguments['date']}") if call.answers else asks()

    tasks = endpoints_of(await restored("task")).for_the_wire().tasks
    ending = await deliver(tasks, Delivery("T", 2, FROZEN["task"]["state"], CINDER), Office(None).running(handler))
    assert Reply(ending.reply).text == "asked 2027-01-01"


def never() -> str:
    raise AssertionError


async def test_a_checkpoint_that_has_moved_from_a_task_to_its_key():
    @interactive(resume=True)
    async def book(flow: Flow):
        return says(f"{await flow.step('hold', never)}, {await flow.step('pay', never)}")

    guard, run = await restored("moved", HANDLES), bytes.fromhex(HANDLES["moved"]["run"])
    ledger = endpoints_of(guard).config.ledger
    await operator.settle(ledger.records, run, "pay", b'"paid"', ledger.now(), rerun_handler=False)
    assert (await call(guard, lambda call: book(), {"idempotency_key": "k"})).text == "held, paid"


async def test_a_window_with_an_unfinished_call():
    guard = await restored("unfinished", HANDLES, repeat_window=600)
    assert "stopped at a question 60 seconds ago" in (await call(guard, capabilities={})).text


async def test_the_flow_of_an_unfinished_call_in_a_window():
    guard = await restored("unfinished", HANDLES, repeat_window=600)
    token, yes = HANDLES["unfinished"]["token"], {"sure": accept(sure=True)}
    assert (await call(guard, token=token, answers=yes)).text == "Booked."
