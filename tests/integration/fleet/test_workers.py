"""Worker processes that race, die, freeze and change their keys."""

import asyncio
import re
import subprocess
import sys

import pytest

from examples.rig.wire import accept
from tests.desk import KEY, OTHER_KEY, unmarked
from tests.tellers import Tellers

LEASE = 1


@pytest.fixture(scope="module", params=["sqlite", "redis"])
def tellers(request, tmp_path_factory, backend):
    folder = tmp_path_factory.mktemp("teller")
    store = f"sqlite:///{folder}/state.db" if request.param == "sqlite" else request.getfixturevalue("redis_url")
    with Tellers(folder, store, backend=backend, lease=LEASE) as tellers:
        yield tellers


def free(tellers, text):
    command = [sys.executable, "-m", "mrtr_state", "free", re.search("[0-9a-f]{64}", text)[0]]
    return subprocess.run(command, env=tellers.env, capture_output=True, text=True)


@pytest.mark.parametrize("seconds", [0, 0.2])
async def test_32_copies_of_a_leg_share_one_run(tellers, wire, tag, seconds):
    flow = tellers.flow(wire, tag, seconds=seconds)
    await flow.start()
    replies = await asyncio.gather(*(flow.answer(on=worker) for worker in [tellers.a, tellers.b] * 16))
    assert [unmarked(reply) for reply in replies] == [unmarked(replies[0])] * 32
    assert (sum(reply.replayed for reply in replies), flow.effects) == (31, [3])


async def test_after_sigkill_the_outcome_is_unknown_until_an_operator_frees_the_key(tellers, wire, tag):
    flow, doomed = tellers.flow(wire, tag, seconds=0.5, idempotency_key=tag), tellers.worker().ready()
    leg = await flow.running(on=doomed)
    doomed.kill()
    await asyncio.gather(leg, return_exceptions=True)
    resent, restarted = await flow.answer(), await flow.start()
    assert (resent.reason, restarted.reason, flow.effects) == ("outcome_unknown", "outcome_unknown", [3])
    assert free(tellers, restarted.text).returncode == 0
    assert (await flow.answer()).reason == "invalid_request_state"
    await flow.start()
    await flow.answer()
    assert flow.effects == [3, 3]


async def test_a_handler_that_is_safe_to_repeat_is_taken_over_with_the_same_answers(tellers, wire, tag):
    flow, doomed = tellers.flow(wire, f"rerun{tag}", seconds=0.5, idempotency_key=tag), tellers.worker().ready()
    leg = await flow.running(on=doomed)
    doomed.kill()
    await asyncio.gather(leg, return_exceptions=True)
    restarted, resent = await asyncio.gather(flow.start(), flow.answer())
    assert (restarted.text[:5], restarted.text, flow.effects) == ("state", resent.text, [3, 3])


@pytest.fixture
async def outlived(tellers, wire, tag):
    """A flow whose worker was frozen past its lease. It has the reply that a resend got `meanwhile`, and its `own`."""
    flow = tellers.flow(wire, tag, seconds=0.3)
    leg = await flow.running(on=tellers.a)
    tellers.a.freeze()
    try:
        flow.meanwhile = await flow.answer()
    finally:
        tellers.a.thaw()
    flow.own = await leg
    return flow


async def test_a_worker_frozen_past_its_lease_is_not_run_again(outlived):
    assert (outlived.meanwhile.reason, outlived.effects) == ("outcome_unknown", [3])


async def test_a_worker_frozen_past_its_lease_records_its_reply_when_it_wakes(outlived):
    assert ((await outlived.answer()).text, outlived.effects) == (outlived.own.text, [3])


async def test_a_worker_that_wakes_after_a_takeover_does_not_overwrite_its_successor(tellers, wire, tag):
    flow = tellers.flow(wire, f"rerun{tag}", seconds=0.3)
    leg = await flow.running(on=tellers.a)
    tellers.a.freeze()
    try:
        successor = await flow.answer()
    finally:
        tellers.a.thaw()
    assert (await leg).text != successor.text
    assert ((await flow.answer(on=tellers.a)).text, flow.effects) == (successor.text, [3, 3])


async def test_a_handler_that_runs_for_twice_its_lease_is_not_taken_over(tellers, wire, tag):
    flow = tellers.flow(wire, f"rerun{tag}", seconds=2 * LEASE)
    leg = await flow.running(on=tellers.a)
    assert ((await flow.answer()).text, flow.effects) == ((await leg).text, [3])


async def test_two_open_flows_with_one_key_have_one_effect(tellers, wire, tag):
    one, two = (tellers.flow(wire, tag, idempotency_key=tag) for _ in range(2))
    await asyncio.gather(one.start(), two.start(on=tellers.b))
    replies = await asyncio.gather(one.answer(on=tellers.a), two.answer({"count": accept(count=4)}))
    assert {reply.reason for reply in replies} == {None, "already_answered"}
    assert len(one.effects) == 1


async def test_two_users_with_one_key_have_one_effect_each(tellers, wire, tag):
    flow = tellers.flow(wire, tag, ask=False, idempotency_key=tag)
    texts = [(await flow.start(user=user)).text for user in ("alice", "bob", "alice", "bob")]
    assert texts[:2] == texts[2:] != texts[1:3]
    assert flow.effects == [0, 0]


async def test_a_key_with_other_arguments_has_no_effect(tellers, wire, tag):
    await (flow := tellers.flow(wire, tag, ask=False, idempotency_key=tag)).start()
    assert (await tellers.flow(wire, tag, idempotency_key=tag).start(on=tellers.b)).reason == "key_conflict"
    assert flow.effects == [0]


@pytest.fixture(scope="module")
def rotating(tellers):
    """Workers that know the new key, that seal with it, and that have only it."""
    rings = (f"{KEY},{OTHER_KEY}", f"{OTHER_KEY},{KEY}", OTHER_KEY)
    return [each.ready() for each in [tellers.worker(MRTR_STATE_KEYS=ring) for ring in rings]]


async def test_keys_rotate_in_mid_flow(tellers, rotating, wire, tag):
    knows, seals, only = rotating
    for number, (first, second) in enumerate([(tellers.a, knows), (knows, seals), (seals, knows), (seals, only)]):
        flow = tellers.flow(wire, f"{tag}{number}", idempotency_key=f"{tag}{number}")
        await flow.start(on=first)
        assert (await flow.answer(on=second)).text == (await flow.start(on=first)).text
        assert flow.effects == [3]


async def test_a_record_of_a_retired_key_is_refused(tellers, rotating, wire, tag):
    knows, seals, only = rotating
    await (retired := tellers.flow(wire, tag, idempotency_key=tag)).start()
    await retired.answer(on=knows)
    assert (await retired.start(on=seals)).replayed
    assert ((await retired.start(on=only)).reason, retired.effects) == ("outcome_unknown", [3])
