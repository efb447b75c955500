"""Keys as models and frameworks really send them, and callers who send too many."""

import asyncio
import dataclasses
import datetime
import decimal
import uuid

import pytest
from pydantic import BaseModel, SecretStr

from mrtr_state import Flow, Guard, Policy, Refused, interactive
from mrtr_state.core.ledger.rate import Rate
from tests.desk import CINDER, nested

UNVERIFIED = {"principal": None, "headers": {"Authorization": "Bearer x"}}


@pytest.mark.parametrize("key", ["null", " None", "NULL\n", "undefined", "nil", "N/A", '""', "<none>"])
async def test_a_placeholder_is_no_key(desk, key):
    for _ in range(2):
        await desk.leg(rounds=0, idempotency_key=key)
    desk.configure(policy=Policy(require_key=True))
    assert ((await desk.leg(rounds=0, idempotency_key=key)).reason, len(desk.effects)) == ("key_required", 2)


@pytest.mark.parametrize("name", ["idempotencyKey", "IdempotencyKey", "idempotency-key", "IDEMPOTENCY-KEY"])
async def test_the_usual_spellings_of_the_key_count(desk, name):
    strict = {"tool": {"inputSchema": {"additionalProperties": False, "properties": {"rounds": {}}}}}
    replies = [await desk.leg(rounds=0, call=strict, idempotency_key="null", **{name: "k"}) for _ in range(2)]
    assert (replies[1].replayed, [call.arguments for call in desk.calls]) == (True, [{"rounds": 0}])


async def test_another_spelling_passes_with_a_warning_where_its_owner_is_unknown(desk, caplog):
    replies = [await desk.leg(rounds=0, idempotencyKey="k", call=UNVERIFIED) for _ in range(2)]
    assert ([reply.text for reply in replies], "key is ignored" in caplog.text) == (["effect 0", "effect 1"], True)


async def test_an_ignored_argument_is_no_part_of_the_binding(desk):
    desk.configure(policy=Policy(ignore_arguments=[" toolCallId"]))
    token = await desk.token(idempotency_key="k", toolCallId=1)
    await desk.leg(token, CINDER, idempotency_key="k", toolCallId=2)
    assert (await desk.leg(idempotency_key="k", toolCallId=3)).replayed
    assert (desk.effects, desk.calls[-1].arguments["toolCallId"]) == (["cinder"], 2)
    with pytest.raises(TypeError, match="tuple of names"):
        Policy(ignore_arguments="toolCallId")


class Card(BaseModel):
    number: SecretStr


@dataclasses.dataclass
class Basket:
    items: set


@pytest.mark.parametrize(
    ("one", "same", "other"),
    [
        (uuid.UUID(int=1), str(uuid.UUID(int=1)), uuid.UUID(int=2)),
        (datetime.date(2027, 1, 1), "2027-01-01", datetime.date(2027, 1, 2)),
        ([decimal.Decimal("1.5")], ["1.5"], [decimal.Decimal(2)]),
        (b"\xff", b"\xff", b"\xfe"),
        ({1: "a"}, {"1": "a"}, {2: "a"}),
        (Card(number="1"), Card(number="1"), Card(number="2")),
        (Basket({0, 8}), Basket({8, 0}), Basket({8})),
    ],
)
async def test_once_takes_whatever_pydantic_can_write(one, same, other):
    guard, effects = Guard(), []
    for value in (one, same):
        await guard.once("k", lambda: effects.append(1), arguments={"id": value})
    with pytest.raises(Refused, match="other arguments"):
        await guard.once("k", lambda: effects.append(2), arguments={"id": other})
    assert effects == [1]


async def test_once_refuses_such_arguments_past_the_limit_of_nesting():
    with pytest.raises(Refused, match="nested"):
        await Guard().once("k", print, arguments=[uuid.uuid4(), nested(200)])


@pytest.mark.parametrize(("acts", "remembered"), [(False, False), (True, True)])
async def test_an_abandoned_keyed_flow_is_kept_past_its_ttl_only_if_it_acted(play, acts, remembered):
    @interactive
    async def book(flow: Flow):
        if acts:
            await flow.step("hold", play.act, "hold")
        await flow.confirm("sure", "Sure?")

    await play.start(book, idempotency_key="k")
    await asyncio.sleep(601)
    assert bool(await play.desk.read(play.desk.writes[-1].id)) is remembered


@pytest.mark.parametrize("keyed", [False, True])
async def test_each_principal_may_open_so_many_flows_a_minute(desk, keyed):
    desk.configure(new_flows_per_minute=2)
    keys = [{"idempotency_key": str(number)} if keyed else {} for number in range(3)]
    replies = [await desk.leg(**key) for key in keys]
    assert ([reply.reason for reply in replies], len(desk.snapshot())) == ([None, None, "rate_limited"], 2)
    assert (await desk.leg(replies[0].token, CINDER, on=desk.a, **keys[0])).text == "effect 0"
    assert (await desk.leg(call={"principal": "bob"}, **keys[2])).token
    await asyncio.sleep(60)
    assert (await desk.leg(**keys[2])).token


async def test_a_retry_is_no_new_flow(desk):
    desk.configure(new_flows_per_minute=2)
    replies = [await desk.leg(rounds=0, idempotency_key=key) for key in "aaabab"]
    assert ({reply.reason for reply in replies}, len(desk.effects)) == ({None}, 2)
    with pytest.raises(ValueError, match="whole number"):
        Guard(new_flows_per_minute=0)


async def test_ping_says_whether_the_store_takes_a_new_flow(desk):
    assert await desk.a.ping() is await Guard(store="none").ping() is None
    desk.a.link.down = True
    with pytest.raises(Refused, match="cannot reach"):
        await desk.a.ping()


def test_a_rate_takes_back_nothing_from_a_minute_that_is_over():
    rate = Rate(1, lambda: 0)
    rate.give_back(b"ann")
    assert [rate.take(b"ann") for _ in range(2)] == [True, False]


@pytest.mark.parametrize("name", ["idempotency_key", "idempotencyKey", "Idempotency-Key"])
@pytest.mark.parametrize("keys", [("k", "k "), ("\tk\n", "k")])
async def test_space_around_a_key_makes_a_retry_under_every_spelling(desk, name, keys):
    replies = [await desk.leg(rounds=0, **{name: key}) for key in keys]
    assert (replies[1].replayed, len(desk.effects)) == (True, 1)
