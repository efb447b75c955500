"""Two workers on a Redis that hangs, forgets, goes back in time or fills up."""

import asyncio

import pytest
import redis

from examples.rig import processes
from tests.programs import program
from tests.tellers import Tellers, until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with processes.redis(tmp_path_factory.mktemp("redis"), program=program("redis-server")) as server:
        server.admin = redis.Redis("127.0.0.1", server.ready().port)
        yield server


@pytest.fixture(scope="module")
def tellers(tmp_path_factory, server, backend):
    with Tellers(tmp_path_factory.mktemp("teller"), f"redis://127.0.0.1:{server.port}", backend=backend) as tellers:
        yield tellers


async def test_frozen_during_a_claim_nothing_runs_and_the_same_token_works_afterwards(tellers, server, wire, tag):
    flow, keyed = tellers.flow(wire, tag), tellers.flow(wire, f"{tag}k", ask=False, idempotency_key=tag)
    await flow.start()
    await asyncio.gather(*(tellers.flow(wire, tag).start(on=tellers.b) for _ in range(8)))  # open connections
    server.freeze()
    try:
        refusals = await asyncio.gather(flow.answer(), keyed.start(on=tellers.b))
        assert not (await tellers.flow(wire, f"{tag}p", ask=False).start()).reason
    finally:
        server.thaw()
    assert ([reply.reason for reply in refusals], flow.effects, keyed.effects) == (["store_unavailable"] * 2, [], [])
    assert [(await flow.answer(on=tellers.a)).reason, (await keyed.start()).reason] == [None, None]
    assert (flow.effects, keyed.effects) == ([3], [0])


async def test_down_during_the_last_write_the_reply_goes_out_and_is_recorded_later(tellers, server, wire, tag):
    flow = tellers.flow(wire, tag, seconds=0.3)
    leg = await flow.running()
    server.admin.config_set("maxmemory", 1)
    try:
        first = await leg
    finally:
        server.admin.config_set("maxmemory", 0)
    assert ((await flow.answer(on=tellers.a)).text, first.reason, flow.effects) == (first.text, None, [3])


async def test_emptied_it_revives_no_token(tellers, server, wire, tag):
    flow = tellers.flow(wire, tag)
    await flow.start()
    await flow.answer()
    server.admin.flushall()
    assert ((await flow.answer()).reason, flow.effects) == ("invalid_request_state", [3])


async def test_restarted_from_a_snapshot_it_runs_no_spent_token_again(tellers, server, wire, tag):
    ended, *flows = [tellers.flow(wire, f"{tag}{n}", idempotency_key=f"{tag}{n}" * (n % 2)) for n in range(21)]
    await asyncio.gather(*(flow.start() for flow in [ended, *flows]))
    before = await ended.answer()
    server.admin.save()
    await asyncio.gather(*(flow.answer() for flow in flows))
    server.kill()
    server.start().ready()
    await until(server.admin.ping)
    assert {(await flow.answer()).reason for flow in flows} == {"outcome_unknown"}
    assert (await flows[0].start()).reason == "outcome_unknown"
    assert [flow.effects for flow in flows] == [[3]] * 20
    assert (await ended.answer()).text == before.text


async def test_full_it_refuses_new_flows_and_lets_open_ones_finish(tellers, server, wire, tag):
    ended, waiting = tellers.flow(wire, tag), tellers.flow(wire, f"{tag}w")
    await asyncio.gather(ended.start(), waiting.start())
    await ended.answer()
    server.admin.config_set("maxmemory", 1)
    try:
        assert (await ended.answer()).replayed
        assert [(await ended.start()).reason, (await waiting.answer()).reason] == ["store_unavailable", None]
    finally:
        server.admin.config_set("maxmemory", 0)
    assert ((await waiting.answer()).replayed, waiting.effects) == (True, [3])


async def test_set_to_evict_it_runs_no_keyed_flow_and_the_log_names_the_fix(tellers, server, wire, tag):
    flow = tellers.flow(wire, tag, ask=False, idempotency_key=tag)
    server.admin.config_set("maxmemory", "1gb", "maxmemory-policy", "volatile-lru")
    try:
        assert ((await flow.start()).reason, flow.effects) == ("store_unavailable", [])
    finally:
        server.admin.config_set("maxmemory", 0, "maxmemory-policy", "noeviction")
    assert "noeviction" in tellers.a.output()
