import asyncio
import datetime
import ipaddress
import subprocess

import pytest
import redis
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from examples.rig import processes
from mrtr_state.stores import RedisStore, StoreError
from mrtr_state.testing import check_store
from tests.programs import program
from tests.tellers import until

A, B = b"a" * 16, b"b" * 16


@pytest.fixture(params=["redis-server", "valkey-server"])
def server(request, tmp_path):
    with processes.redis(tmp_path, program=program(request.param)) as server:
        server.admin = redis.Redis("127.0.0.1", server.ready().port)
        server.address = f"127.0.0.1:{server.port}"
        yield server
        server.admin.close()


@pytest.fixture
async def store(server):
    store = RedisStore(f"redis://{server.address}")
    yield store
    await store.aclose()


async def test_a_password_may_have_odd_characters(server):
    server.admin.config_set("requirepass", "p@ss/w:rd#%")
    await check_store(RedisStore(f" Redis://:p%40ss%2Fw%3Ard%23%25@{server.address}\n"))


async def test_a_wrong_password_is_not_in_its_error(server):
    server.admin.config_set("requirepass", "p@ss/w:rd#%")
    with pytest.raises(StoreError, match="AuthenticationError") as raised:
        await RedisStore(f"redis://:hunter2@{server.address}").read("id")
    assert "hunter2" not in str(raised.value)


@pytest.fixture
def without_info(server):
    """The URL of a user with the documented ACL, less `+info`."""
    rules = "on >secret ~mrtr-state:* +eval +evalsha +get +set +del +pttl +wait +select".split()  # noqa: SIM905
    server.admin.execute_command("ACL", "SETUSER", "guard", *rules)
    return f"redis://guard:secret@{server.address}/2"


async def test_an_acl_without_info_gets_an_error_that_names_it(without_info):
    with pytest.raises(StoreError, match=r"\+info"):
        await RedisStore(without_info).read("id")
    with pytest.raises(StoreError, match=r"\+info"):
        await RedisStore(without_info, detect_rollback=False).swap("id", None, A, b"", 60, claim=True, keyed=True)


async def test_a_store_with_its_checks_off_needs_no_info(without_info):
    await check_store(RedisStore(f"{without_info}?detect_rollback=false&check_eviction=False"))


async def test_the_documented_acl_is_enough(server, without_info):
    server.admin.execute_command("ACL", "SETUSER", "guard", "+info")
    await check_store(RedisStore(without_info))


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-ttl"])
async def test_a_server_that_evicts_takes_no_keyed_claim(server, store, policy):
    server.admin.config_set("maxmemory-policy", policy)
    assert await store.swap("no limit", None, A, b"", 60, claim=True, keyed=True) is True
    server.admin.config_set("maxmemory", "100mb")
    with pytest.raises(StoreError, match="noeviction"):
        await store.swap("keyed", None, A, b"", 60, claim=True, keyed=True)
    assert await store.read("keyed") is None
    assert await store.swap("no key", None, A, b"", 60, claim=True) is True
    assert await store.swap("no limit", A, B, b"", 60, keyed=True) is True
    server.admin.config_set("maxmemory-policy", "noeviction")
    assert await store.swap("keyed", None, A, b"", 60, claim=True, keyed=True) is True


async def test_a_full_server_refuses_new_entries_first(server, store):
    await store.swap("id", None, A, b"x", 60)
    server.admin.config_set("maxmemory", "1")
    assert (await store.read("id")).data == (await store.swap("id", None, B, b"", 60)).data == b"x"
    for id, expected, data in (("new", None, b""), ("id", A, bytes(100_000))):
        with pytest.raises(StoreError, match="maxmemory"):
            await store.swap(id, expected, B, data, 60)
    assert await store.swap("id", A, B, b"y" * 999, 60) is await store.swap("id", B, B, b"y" * 999, 60) is True
    assert 0 < server.admin.ttl("mrtr-state:id") <= 60


async def test_a_new_replication_id_that_lost_nothing_raises_no_doubt(server, store, tmp_path):
    def replication_id():
        return server.admin.info("replication")["master_replid"]

    await store.swap("id", None, A, b"x", 60)
    await (other := RedisStore(f"redis://{server.address}")).read("id")
    ids = [replication_id()]
    server.admin.config_set("repl-diskless-sync-delay", 0, "repl-backlog-ttl", 1)
    subprocess.run([program("redis-cli"), "-p", str(server.port), "--rdb", tmp_path / "backup"], capture_output=True)
    ids.append(replication_id())
    assert await store.swap("id", A, B, b"y", 60, claim=True) is await store.swap("new", None, A, b"", 60) is True
    assert await store.swap("newer", None, A, b"", 60) is await other.swap("newer", A, B, b"", 60, claim=True) is True
    await until(lambda: replication_id() not in ids)  # The backlog has expired.
    assert (len(set(ids)), await store.swap("id", B, A, b"z", 60, claim=True)) == (2, True)
    assert (await RedisStore(f"redis://{server.address}").read("id")).doubtful  # to a worker that never saw that id


@pytest.mark.parametrize("traces", ["all", "no second id", "no stats"])
async def test_a_rollback_under_a_live_connection_is_caught(server, store, tmp_path, traces):
    """The server follows a primary that has the older record, and is promoted again."""
    await store.swap("id", None, A, b"open", 60)
    with processes.redis(tmp_path / "other", "--repl-diskless-sync-delay", 0, program=program("redis-server")) as other:
        redis.Redis("127.0.0.1", other.ready().port).set("mrtr-state:id", server.admin.get("mrtr-state:id"), ex=60)
        await store.swap("id", A, B, b"spent", 60, claim=True)
        server.admin.replicaof("127.0.0.1", other.port)
        await until(lambda: server.admin.info("replication")["master_link_status"] == "up")
        server.admin.replicaof("no", "one")
    if traces == "no second id":
        server.admin.config_set("repl-backlog-ttl", 1)
        await until(lambda: server.admin.info("replication")["second_repl_offset"] == -1)
    if traces == "no stats":
        server.admin.config_resetstat()
    with pytest.raises(StoreError, match="changed its role"):
        await store.swap("id", A, b"c" * 16, b"again", 60, claim=True)
    assert (await store.read("id")).doubtful


async def test_the_script_does_not_call_info(server, store):
    with server.admin.monitor() as monitor:
        await store.swap("id", None, A, b"x", 60, claim=True, keyed=True)
        in_script = []
        while "SET" not in in_script:
            seen = monitor.next_command()
            in_script += [seen["command"].split()[0]] * (seen["client_type"] == "lua")
    assert in_script == ["GET", "SET"]


async def test_the_urls_socket_timeout_ends_a_try(server):
    store = RedisStore(f"redis://{server.address}?socket_timeout=0.1")
    await store.read("id")
    server.freeze()
    with pytest.raises(StoreError, match="TimeoutError"):
        await store.read("id")


async def test_an_entry_from_before_a_restart_stays_doubtful(server, store):
    async def restart():
        server.admin.save()
        server.kill()
        server.start().ready()

    await check_store(store, roll_back=restart)


async def test_it_survives_a_flushed_script(server, store):
    await store.swap("id", None, A, b"x", 60)
    server.admin.script_flush()
    assert await store.swap("id", A, B, b"y", 60) is True


@pytest.mark.parametrize("script_lost", [False, True])
async def test_it_survives_closed_connections(server, store, script_lost):
    await asyncio.gather(*(store.swap(str(id), None, A, b"x", 60) for id in range(20)))
    if script_lost:
        server.admin.script_flush()
    server.admin.client_kill_filter(_type="normal", skipme=True)
    assert await store.swap("0", A, B, b"y", 60) is True


async def test_500_calls_share_a_bounded_pool_that_closes(server, store):
    swaps = [store.swap(str(id), None, A, b"x", 60) for id in range(500)]
    assert await asyncio.gather(*swaps) == [True] * 500
    assert len(server.admin.client_list()) <= 5
    await store.aclose()
    await asyncio.sleep(0.2)
    assert len(server.admin.client_list()) == 1


async def test_a_cancelled_call_leaves_no_reply_for_the_next(server, store):
    await store.swap("one", None, A, b"1", 60)
    await store.swap("two", None, A, b"2", 60)
    server.freeze()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(store.read("one"), 0.2)
    server.thaw()
    assert (await store.read("two")).data == b"2"


def test_each_event_loop_gets_its_own_connections(redis_url, tag):
    store = RedisStore(redis_url)
    assert asyncio.run(store.swap(tag, None, A, b"x", 60)) is True
    assert asyncio.run(store.read(tag)).data == b"x"


async def test_a_factory_can_make_the_client(server):
    await check_store(RedisStore(lambda: redis.asyncio.Redis(host="127.0.0.1", port=server.port)))


async def test_every_key_has_the_prefix(server):
    await check_store(RedisStore(f"redis://{server.address}", prefix="{x} *:"))
    assert {key[:6] for key in server.admin.scan_iter()} == {b"{x} *:"}


async def test_a_unix_socket(tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "redis.sock"
    with processes.redis(path.parent, "--unixsocket", path, program=program("redis-server")) as server:
        server.ready()
        await check_store(RedisStore(f"unix://{path}"))


async def test_a_foreign_value_is_an_entry_that_nothing_matches(server, store):
    server.admin.set("mrtr-state:id", "x")
    assert await store.swap("id", None, A, b"", 60) not in (True, None)
    assert server.admin.get("mrtr-state:id") == b"x"


async def test_a_write_that_no_replica_confirms_fails(server):
    with pytest.raises(StoreError, match="0 of 1"):
        await RedisStore(f"redis://{server.address}?replicas=1").swap("id", None, A, b"", 60)


def self_signed(path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(secret + builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem))
    return path


async def test_tls_is_verified(tmp_path):
    pem, port = self_signed(tmp_path / "test.pem"), processes.free_port()
    options = ("--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no")
    with processes.redis(tmp_path, *options, program=program("redis-server")) as server:
        server.ready()
        await check_store(RedisStore(f"rediss://127.0.0.1:{port}?ssl_ca_certs={pem}"))
        with pytest.raises(StoreError):
            await RedisStore(f"rediss://127.0.0.1:{port}").read("id")


@pytest.mark.parametrize(
    "rest", ["", "host:port", "host/db", "host?replica=1", "host?replicas=one", ":hunter2#x@host", ":hunter2/x@host"]
)
def test_a_bad_url_names_the_form_without_the_password(rest):
    with pytest.raises(ValueError, match="must read") as raised:
        RedisStore(f"redis://{rest}")
    assert "hunter2" not in str(raised.value)


def test_a_client_in_place_of_a_factory_is_refused():
    with pytest.raises(TypeError, match="function that makes the client"):
        RedisStore(redis.asyncio.Redis())


def test_negative_replicas_are_refused():
    with pytest.raises(ValueError, match="0 or more"):
        RedisStore("redis://127.0.0.1?replicas=-1")
