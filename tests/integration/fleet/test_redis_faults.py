"""Two workers on a Redis that hangs or fills up. tests/integration/promises has one that loses writes."""

import asyncio
import contextlib

import pytest
import redis

from examples.rig import processes
from tests.programs import program
from tests.tellers import Tellers


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with processes.redis(tmp_path_factory.mktemp("redis"), program=program("redis-server")) as server:
        server.admin = redis.Redis("127.0.0.1", server.ready().port)
        yield server


@pytest.fixture(scope="module")
def tellers(tmp_path_factory, server, backend):
    with Tellers(tmp_path_factory.mktemp("teller"), f"redis://127.0.0.1:{server.port}", backend=backend) as tellers:
        yield tellers


@contextlib.contextmanager
def full(server):
    server.admin.config_set("maxmemory", 1)
    try:
        yield
    finally:
        server.admin.config_set("maxmemory", 0)


async def test_frozen_during_a_claim_it_only_puts_the_leg_off(tellers, server, wire, tag):
    flow, keyed = tellers.flow(wire, tag), tellers.flow(wire, f"{tag}k", ask=False, idempotency_key=tag)
    await flow.start()
    await asyncio.gather(*(tellers.flow(wire, tag).start(on=tellers.b) for _ in range(8)))  # open connections
    server.freeze()
    try:
        refusals = await asyncio.gather(flow.answer(), keyed.start(on=tellers.b))
    finally:
        server.thaw()
    assert ([reply.reason for reply in refusals], flow.effects, keyed.effects) == (["store_unavailable"] * 2, [], [])
    assert [(await flow.answer(on=tellers.a)).reason, (await keyed.start()).reason] == [None, None]
    assert (flow.effects, keyed.effects) == ([3], [0])


async def test_frozen_it_holds_up_no_plain_call(tellers, server, wire, tag):
    server.freeze()
    try:
        assert not (await tellers.flow(wire, tag, ask=False).start()).reason
    finally:
        server.thaw()


@pytest.fixture
async def ended_while_full(tellers, server, wire, tag):
    flow = tellers.flow(wire, tag, seconds=0.3)
    leg = await flow.running()
    with full(server):
        flow.reply = await leg
    return flow


async def test_down_during_the_last_write_the_reply_goes_out(ended_while_full):
    assert (ended_while_full.reply.reason, ended_while_full.effects) == (None, [3])


async def test_down_during_the_last_write_the_reply_is_recorded_later(ended_while_full, tellers):
    flow = ended_while_full
    assert ((await flow.answer(on=tellers.a)).text, flow.effects) == (flow.reply.text, [3])


async def test_full_it_refuses_new_flows(tellers, server, wire, tag):
    with full(server):
        assert (await tellers.flow(wire, tag).start()).reason == "store_unavailable"


async def test_full_it_still_replays(tellers, server, wire, tag):
    await (flow := tellers.flow(wire, tag)).start()
    await flow.answer()
    with full(server):
        assert (await flow.answer()).replayed


async def test_full_it_lets_open_flows_finish(tellers, server, wire, tag):
    await (flow := tellers.flow(wire, tag)).start()
    with full(server):
        assert (await flow.answer()).reason is None
    assert ((await flow.answer()).replayed, flow.effects) == (True, [3])


@pytest.fixture
def evicting(server):
    server.admin.config_set("maxmemory", "1gb", "maxmemory-policy", "volatile-lru")
    yield
    server.admin.config_set("maxmemory", 0, "maxmemory-policy", "noeviction")


async def test_set_to_evict_it_runs_no_keyed_flow(tellers, evicting, wire, tag):
    flow = tellers.flow(wire, tag, ask=False, idempotency_key=tag)
    assert ((await flow.start()).reason, flow.effects) == ("store_unavailable", [])


async def test_set_to_evict_the_log_names_the_fix(tellers, evicting, wire, tag):
    await tellers.flow(wire, tag, ask=False, idempotency_key=tag).start()
    assert "noeviction" in tellers.a.output()
