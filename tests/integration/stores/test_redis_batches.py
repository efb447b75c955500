"""Commands that wait together share a trip, and each still gets its own result."""

import asyncio
import contextlib
import functools

import pytest
import redis

from examples.rig import processes
from mrtr_state import Guard, Refused
from mrtr_state.stores import RedisStore, StoreError
from mrtr_state.stores.batches import MAX_JOBS, Batcher
from tests.desk import KEY
from tests.programs import program
from tests.tellers import until

A, B, C = b"a" * 16, b"b" * 16, b"c" * 16
HOST = "127.0.0.1"
CONNECTIONS = 4


@pytest.fixture(autouse=True)
def as_under_load(monkeypatch):
    """The first command to an idle server would go alone, as it does in the other tests of this store."""
    monkeypatch.setattr(Batcher, "is_idle", False)


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*options):
            folder, options = tmp_path / str(processes.free_port()), ("--repl-diskless-sync-delay", 0, *options)
            server = stack.enter_context(processes.redis(folder, *options, program=program("redis-server")))
            server.admin = stack.enter_context(redis.Redis(HOST, server.ready().port))
            server.url = f"redis://{HOST}:{server.port}"
            return server

        yield start


@pytest.fixture
def server(start):
    return start()


@pytest.fixture
async def opened():
    """Makes a store that has a connection, and has passed a check of the eviction policy on it."""
    async with contextlib.AsyncExitStack() as stack:

        async def opened(url):
            store = await stack.enter_async_context(contextlib.aclosing(RedisStore(url)))
            await keyed_claim(store, "old")
            return store

        yield opened


@pytest.fixture
async def store(server, opened):
    return await opened(server.url)


@pytest.fixture
async def replica(server, start):
    replica = start("--replicaof", HOST, server.port)
    await until(lambda: server.admin.set("x", 1) and server.admin.wait(1, 100))
    return replica


def keyed_claim(store, id, expected=None, version=A):
    return store.swap(id, expected, version, b"data", 60, claim=True, keyed=True)


def write(store, id):
    return store.swap(id, None, A, b"data", 60)


async def outcomes(*calls):
    """An error is given as its text."""
    ended = await asyncio.gather(*calls, return_exceptions=True)
    return [str(each) if isinstance(each, StoreError) else each for each in ended]


async def started(call):
    """It has gone as far as it can without the server."""
    task = asyncio.create_task(call)
    for _ in range(10):
        await asyncio.sleep(0)
    return task


def calls(server, command):
    return server.admin.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)


def blocked(server):
    return {client["id"] for client in server.admin.client_list() if "b" in client["flags"]}


def evict(server):
    server.admin.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", "100mb")


@pytest.mark.parametrize(("claims", "batches"), [(MAX_JOBS, 1), (MAX_JOBS + 1, 2)])
async def test_each_batch_has_one_wait(server, replica, opened, claims, batches):
    store = await opened(f"{server.url}?replicas=1")
    server.admin.config_resetstat()
    assert await outcomes(*(keyed_claim(store, str(id)) for id in range(claims))) == [True] * claims
    assert calls(server, "wait") == batches


async def test_keyed_claims_share_their_two_checks(server, store):
    server.admin.config_resetstat()
    await asyncio.gather(*(keyed_claim(store, str(id)) for id in range(64)))
    assert calls(server, "info") == 2


async def test_each_caller_gets_its_own_reply(store):
    await asyncio.gather(*(store.swap(str(id), None, A, b"%d" % id, 60) for id in range(300)))
    entries = await asyncio.gather(*(store.read(str(id)) for id in range(300)))
    assert [int(entry.data) for entry in entries] == list(range(300))


async def test_no_write_of_a_batch_counts_without_its_replica(server, replica, opened):
    store = await opened(f"{server.url}?replicas=1")
    replica.freeze()
    first, entry, last = await outcomes(write(store, "1"), store.read("old"), write(store, "2"))
    assert (first, entry.version, last) == ("Only 0 of 1 Redis replicas confirmed a write.", A, first)


async def test_a_demotion_during_the_wait_confirms_no_write(server, replica, opened):
    store = await opened(f"{server.url}?replicas=1")
    replica.freeze()
    writes = await started(outcomes(write(store, "1"), write(store, "2")))
    await until(lambda: server.admin.info("clients")["blocked_clients"] or writes.done())
    server.admin.replicaof(HOST, replica.port)
    assert True not in await writes


async def test_a_rollback_fails_every_claim_of_a_batch(server, store, replica):
    await write(store, "other")
    await until(lambda: replica.admin.exists("mrtr-state:other"))
    replica.admin.replicaof("no", "one")
    await asyncio.gather(keyed_claim(store, "old", A, B), keyed_claim(store, "other", A, B))
    server.admin.replicaof(HOST, replica.port)
    await until(lambda: server.admin.info("replication")["master_link_status"] == "up")
    server.admin.replicaof("no", "one")
    ended = await outcomes(write(store, "new"), keyed_claim(store, "old", A, C), keyed_claim(store, "other", A, C))
    assert ended == [True, *["Redis changed its role during a write."] * 2]


async def test_eviction_refuses_only_the_keyed_claims_of_a_batch(server, store):
    evict(server)
    first, plain, last = await outcomes(keyed_claim(store, "1"), write(store, "plain"), keyed_claim(store, "2"))
    assert ("noeviction" in first, plain, last) == (True, True, first)


async def test_a_claim_refused_for_eviction_leaves_no_entry(server, store):
    evict(server)
    await outcomes(keyed_claim(store, "1"), keyed_claim(store, "2"))
    assert server.admin.keys() == [b"mrtr-state:old"]


@pytest.mark.parametrize("expected", [None, A])
async def test_a_claim_refused_for_eviction_leaves_an_older_entry_as_it_was(server, store, expected):
    before = server.admin.get("mrtr-state:old")
    evict(server)
    with pytest.raises(StoreError, match="noeviction"):
        await keyed_claim(store, "old", expected, B)
    assert server.admin.get("mrtr-state:old") == before


async def test_a_server_known_to_evict_is_sent_no_keyed_claim(server, store):
    evict(server)
    await outcomes(keyed_claim(store, "1"))
    server.admin.config_resetstat()
    await outcomes(keyed_claim(store, "2"))
    assert calls(server, "evalsha") == 0


async def test_a_key_refused_for_eviction_runs_once_the_policy_is_mended(server):
    guard, paid = Guard(keys=KEY, store=server.url, audience="bank"), []
    await guard.once("first", lambda: None)
    evict(server)
    with pytest.raises(Refused):
        await guard.once("invoice", lambda: paid.append("while it evicts"))
    server.admin.config_set("maxmemory-policy", "noeviction")
    await guard.once("invoice", lambda: paid.append("afterwards"))
    await guard.aclose()
    assert paid == ["afterwards"]


@pytest.mark.parametrize("query", ["?detect_rollback=false", "?check_eviction=false"])
async def test_a_check_that_is_denied_fails_the_claim_that_needs_it(server, opened, query):
    store = await opened(server.url + query)
    server.admin.execute_command("ACL", "SETUSER", "default", "-info")
    claim, plain = await outcomes(keyed_claim(store, "1"), write(store, "plain"))
    assert ("+info" in str(claim), plain) == (True, True)


async def test_a_full_server_fails_only_the_command_without_room(server, store):
    server.admin.config_set("maxmemory", "1")
    new, update, entry = await outcomes(write(store, "new"), store.swap("old", A, B, b"", 60), store.read("old"))
    assert ("maxmemory" in new, update, entry.version) == (True, True, B)


async def test_a_batch_survives_a_flushed_script(server, store):
    server.admin.script_flush()
    assert await outcomes(*(keyed_claim(store, str(id)) for id in range(20))) == [True] * 20


async def test_a_batch_survives_a_closed_connection(server, store):
    server.admin.client_kill_filter(_type="normal", skipme=True)
    assert await outcomes(*(keyed_claim(store, str(id)) for id in range(20))) == [True] * 20


async def test_a_cancelled_caller_leaves_the_others_their_replies(server, store):
    server.freeze()
    cancelled, other = await asyncio.gather(started(store.read("missing")), started(store.read("old")))
    cancelled.cancel()
    await asyncio.wait([cancelled])
    server.thaw()
    assert (await other).version == A


async def test_a_command_cancelled_while_its_connection_opens_is_not_sent(server, store):
    await store.aclose()
    server.freeze()
    cancelled, other = await asyncio.gather(started(write(store, "cancelled")), started(write(store, "other")))
    cancelled.cancel()
    server.thaw()
    assert (await other, await store.read("cancelled")) == (True, None)


async def test_a_claim_cancelled_during_the_eviction_check_is_not_sent(server, store):
    server.freeze()
    cancelled, other = await asyncio.gather(started(keyed_claim(store, "old", A, B)), started(write(store, "other")))
    cancelled.cancel()
    server.thaw()
    assert (await other, (await store.read("old")).version) == (True, A)


async def test_a_connection_that_hangs_holds_up_no_later_batch(server, store):
    server.admin.client_pause(60_000, all=False)  # A script waits, and INFO does not.
    hung = await started(write(store, "hung"))
    later = await started(write(store, "later"))
    await until(lambda: server.admin.info("clients")["blocked_clients"] == 2)
    server.admin.client_unpause()
    assert await outcomes(hung, later) == [True, True]


async def test_connections_that_hang_are_given_up_with_their_callers(server, store):
    server.admin.client_pause(60_000, all=False)
    hung = [await started(write(store, str(id))) for id in range(CONNECTIONS)]
    await until(lambda: len(blocked(server)) == CONNECTIONS)
    before, later = blocked(server), await started(write(store, "later"))
    for caller in hung:
        caller.cancel()
    await until(lambda: blocked(server) and not blocked(server) & before)
    server.admin.client_unpause()
    assert await later is True


async def test_a_connection_that_was_busy_when_another_failed_is_not_kept(server, store):
    """It may lead to a server that is no longer the primary."""
    server.admin.client_pause(60_000, all=False)
    writes = [await started(write(store, id)) for id in "12"]
    await until(lambda: len(blocked(server)) == 2)
    busy, failing = blocked(server)
    server.admin.client_kill_filter(_id=failing)
    await until(lambda: blocked(server) - {busy, failing})
    server.admin.client_unpause()
    await outcomes(*writes)
    await until(lambda: busy not in {client["id"] for client in server.admin.client_list()})


class Cluster:
    """Of two nodes. `source` begins with every slot but one."""

    def __init__(self, start):
        bus = processes.free_port()
        self.source = start("--cluster-enabled", "yes", "--cluster-port", bus)
        self.target = start("--cluster-enabled", "yes", "--cluster-port", processes.free_port())
        for epoch, (node, slots) in enumerate([(self.source, (1, 16383)), (self.target, (0, 0))], start=1):
            node.cluster = functools.partial(node.admin.execute_command, "CLUSTER")
            node.cluster("ADDSLOTSRANGE", *slots)
            node.cluster("SET-CONFIG-EPOCH", epoch)
        self.target.cluster("MEET", HOST, self.source.port, bus)

    def is_up(self):
        return all(b"cluster_state:ok" in node.cluster("INFO") for node in (self.source, self.target))

    def move(self, id, *, finish):
        slot = self.source.cluster("KEYSLOT", f"mrtr-state:{id}")
        self.target.cluster("SETSLOT", slot, "IMPORTING", self.source.cluster("MYID"))
        self.source.cluster("SETSLOT", slot, "MIGRATING", self.target.cluster("MYID"))
        for node in (self.target, self.source) if finish else ():
            node.cluster("SETSLOT", slot, "NODE", self.target.cluster("MYID"))


@pytest.fixture
async def cluster(start):
    cluster = Cluster(start)
    await until(cluster.is_up)
    return cluster


@pytest.mark.parametrize("finish", [False, True], ids=["ASK", "MOVED"])
async def test_only_the_redirected_commands_of_a_batch_go_to_another_node(cluster, opened, finish):
    store = await opened(f"{cluster.source.url}?cluster=true")
    for id in ("2", "4"):
        cluster.move(id, finish=finish)
    assert await outcomes(*(keyed_claim(store, id) for id in "12345")) == [True] * 5
    assert sorted(cluster.target.admin.keys()) == [b"mrtr-state:2", b"mrtr-state:4"]
