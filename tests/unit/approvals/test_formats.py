"""Frozen entries of approvals, and flows with their mark. Each must open in every later release."""

import json
from hashlib import sha256
from pathlib import Path

from mrtr_state import Guard, Policy
from mrtr_state.stores import MemoryStore
from tests.desk import CINDER
from tests.unit.approvals.team import WAITING, approvals
from tests.unit.flow.refund import Refund
from tests.unit.test_appended_formats import call

TEXT = (Path(__file__).parents[2] / "vectors/v1-approvals.json").read_bytes()
FROZEN = json.loads(TEXT)


async def restored(name):
    """A guard a minute after the vector's entries were written."""
    clock = [0]
    store, page = MemoryStore(clock=lambda: clock[0]), approvals(url=FROZEN["url"])
    for entry in FROZEN[name]["records"]:
        await store.swap(entry["id"], None, bytes.fromhex(entry["version"]), bytes.fromhex(entry["data"]), 600)
    clock[0] = 60
    settings = {"keys": FROZEN["key"], "audience": FROZEN["audience"], "clock": lambda: FROZEN["now"] + 60}
    guard = Guard(store=store, policy=Policy(approve=True), approvals=page, **settings)
    guard.approvals = page
    return guard


def test_the_vectors_are_unchanged():
    assert sha256(TEXT).hexdigest() == "7b6a30b1af1f4474c133deeb4fce5554be2bf05a560bdf2a3704c349e4be104a"


async def test_a_request_in_the_index():
    (request,) = await (await restored("pending")).approvals.pending()
    assert (request.id, request.call.arguments) == (FROZEN["pending"]["id"], {"cents": 5})


async def test_a_yes():
    guard = await restored("yes")
    assert [(await call(guard)).reason for _ in range(2)] == [None, WAITING]


async def test_a_no():
    assert (await call(await restored("no"))).text.endswith('Their reason: "Too much."')


async def test_a_request_after_a_run():
    assert "The same call ran 60 seconds ago" in (await call(await restored("again"))).text


async def test_a_marked_token():
    reply = await call(await restored("marked token"), token=FROZEN["marked token"]["token"], answers=CINDER)
    assert reply.text == "Booked."


async def test_a_marked_record():
    refund = Refund(None, "ensure", stall=None)
    reply = await call(await restored("marked record"), refund.leg["handler"], {"idempotency_key": "k"})
    assert (reply.text, refund.effects) == ("paid 7", ["pay", "mail"])
