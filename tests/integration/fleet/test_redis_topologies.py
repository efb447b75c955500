"""Two workers on a real Sentinel failover, and on a real Cluster."""

import asyncio
import contextlib

import pytest
import redis

from examples.rig import processes
from mrtr_state import Guard
from mrtr_state.stores import RedisStore
from mrtr_state.testing import check_store
from tests.desk import KEY
from tests.programs import program
from tests.tellers import Tellers, until

HOST = "127.0.0.1"


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*options, config=None):
            folder, executable = tmp_path / str(processes.free_port()), program("redis-server")
            if config:
                folder.write_text(config)
                server = processes.Process(executable, folder, "--sentinel", "--port", "{port}", "--bind", HOST)
            else:
                server = processes.redis(folder, "--repl-diskless-sync-delay", 0, *options, program=executable)
            server.admin = redis.Redis(HOST, stack.enter_context(server).ready().port, decode_responses=True)
            return server

        yield start


@pytest.mark.parametrize("replicas", [0, 1])
async def test_a_failover_that_loses_writes(start, tmp_path, wire, backend, replicas):
    primary = start()
    replica = start("--replicaof", HOST, primary.port)
    await until(lambda: primary.admin.set("x", 1) and primary.admin.wait(1, 100))
    config = f"sentinel monitor main {HOST} {primary.port} 1\nsentinel down-after-milliseconds main 1000\n"
    sentinel = start(config=config)
    await until(lambda: [each for each in sentinel.admin.sentinel_slaves("main") if each["master-port"]])

    url = f"redis://{HOST}:{sentinel.port}?sentinel=main&replicas={replicas}"
    with Tellers(tmp_path, url, backend=backend) as tellers:
        kept, late = (tellers.flow(wire, tag, ask=False, idempotency_key=tag) for tag in ("kept", "late"))
        flows = [tellers.flow(wire, f"flow{number}") for number in range(20)]
        first, *_ = await asyncio.gather(kept.start(), *(flow.start() for flow in flows))
        await until(lambda: primary.admin.set("x", 2) and primary.admin.wait(1, 100))

        replica.freeze()
        primary.admin.client_kill_filter(_type="replica")
        await asyncio.gather(late.start(), *(flow.answer() for flow in flows))
        assert [len(flow.effects) for flow in [late, *flows]] == [1 - replicas] * 21
        primary.kill()
        replica.thaw()
        await until(lambda: sentinel.admin.sentinel_master("main")["port"] == replica.port)
        if replicas:
            start("--replicaof", HOST, replica.port)
            await until(lambda: replica.admin.set("x", 3) and replica.admin.wait(1, 100))

        assert {(await flow.answer()).reason for flow in flows} == {"outcome_unknown"}
        assert [len(flow.effects) for flow in flows] == [1 - replicas] * 20
        assert ((await kept.start()).text, kept.effects) == (first.text, [0])
        await late.start()
        # Without a replica's confirmation, the lost record cannot be told from a new key.
        assert len(late.effects) == (1 if replicas else 2)


def knows_every_slot(node):
    return "cluster_state:ok" in node.admin.execute_command("CLUSTER", "INFO")


def port_of_first_slot(node):
    """Where `node` believes that the primary of slot 0 listens."""
    _first, _last, primary, *_replicas = min(node.admin.execute_command("CLUSTER", "SLOTS"))
    return primary[1]


@pytest.fixture
async def cluster(start):
    buses = [processes.free_port() for _ in range(3)]
    nodes = [start("--cluster-enabled", "yes", "--cluster-port", bus) for bus in buses]
    for number, (node, slots) in enumerate(zip(nodes, [(0, 4999), (5000, 9999), (10000, 16383)], strict=True)):
        node.admin.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
        node.admin.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
        node.id = node.admin.execute_command("CLUSTER", "MYID")
    for node in nodes[1:]:
        node.admin.execute_command("CLUSTER", "MEET", HOST, nodes[0].port, buses[0])
    await until(lambda: all(knows_every_slot(node) for node in nodes))
    return nodes


async def test_a_cluster_of_three_whose_slots_move(cluster, tmp_path, wire, backend):
    url = f"redis://{HOST}:{cluster[0].port}?cluster=true"
    with Tellers(tmp_path, url, backend=backend) as tellers:
        flows = [tellers.flow(wire, f"flow{number}", idempotency_key=str(number)) for number in range(30)]
        await asyncio.gather(*(flow.start() for flow in flows))
        assert all(node.admin.dbsize() for node in cluster)
        replies = await asyncio.gather(*(flow.answer(on=each) for flow in flows for each in (tellers.a, tellers.b)))
        texts = [reply.text for reply in replies[::2]]
        assert [reply.text for reply in replies[1::2]] == texts

        source, target = cluster[:2]
        keys = source.admin.keys()
        slots = {source.admin.execute_command("CLUSTER", "KEYSLOT", key) for key in keys}
        for slot in slots:
            target.admin.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
            source.admin.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        for key in keys:
            source.admin.migrate(HOST, target.port, key, 0, 5000)
        assert [(await flow.start()).text for flow in flows] == texts
        for slot in slots:
            for node in (target, source, cluster[2]):
                node.admin.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target.id)
        assert [(await flow.answer()).text for flow in flows] == texts
        assert [flow.effects for flow in flows] == [[3]] * 30


async def test_a_cluster_keeps_the_contract(cluster):
    url = f"redis://{HOST}:{cluster[0].port}?cluster=true"
    await check_store(RedisStore(url), RedisStore(url))


async def test_a_cluster_is_listed_over_all_its_nodes(cluster):
    url = f"redis://{HOST}:{cluster[0].port}?cluster=true"
    listed, ids, cursor = RedisStore(url, prefix="listed:"), [], None
    await asyncio.gather(*(listed.swap(str(id), None, bytes(16), b"", 60) for id in range(900)))
    while cursor or not ids:
        entries, cursor = await listed.page(cursor)
        ids += [int(id) for id, _ in entries]
    assert sorted(ids) == list(range(900))


async def test_a_cluster_waits_for_replicas_on_the_owning_node(cluster):
    strict = RedisStore(f"redis://{HOST}:{cluster[0].port}?cluster=true", replicas=1)
    swaps = [strict.swap(str(id), None, bytes(16), b"", 60) for id in range(12)]
    assert {str(error) for error in await asyncio.gather(*swaps, return_exceptions=True)} == {
        "Only 0 of 1 Redis replicas confirmed a write."
    }
    await strict.aclose()


async def test_a_cluster_primary_that_hangs_is_left_for_its_successor(cluster, start):
    replica = start("--cluster-enabled", "yes", "--cluster-port", bus := processes.free_port())
    cluster[1].admin.execute_command("CLUSTER", "MEET", HOST, replica.port, bus)
    # A replica hears of its primary before it hears of the slots, and takes over only those that it knows.
    await until(lambda: knows_every_slot(replica))
    replica.admin.execute_command("CLUSTER", "REPLICATE", cluster[0].id)
    await until(lambda: replica.admin.info("replication").get("master_link_status") == "up")
    guard = Guard(keys=KEY, store=f"redis://{HOST}:{cluster[0].port}?cluster=true", audience="desk")

    async def failures():
        return len(list(filter(None, await asyncio.gather(*(guard.ping() for _ in range(30)), return_exceptions=True))))

    assert await failures() == 0
    cluster[0].freeze()
    replica.admin.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
    await until(lambda: all(port_of_first_slot(node) == replica.port for node in (*cluster[1:], replica)))
    assert await failures() > 0
    assert 0 in [await failures() for _ in range(2)]
    await guard.aclose()
