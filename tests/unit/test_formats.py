"""The test vectors of docs/formats.md. They are frozen: every later release must pass them as they are."""

import base64
import json
import sqlite3
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import msgspec
import pytest
from cryptography.cobblestone import Cobblestone256Decryptor

from examples.rig.wire import Reply
from mrtr_state import Call, Guard, InvalidState, Policy, Sealer
from mrtr_state.core.protocol import jsontext
from mrtr_state.core.tokens.canonical import canonical
from mrtr_state.stores import MemoryStore, SQLiteStore
from tests import frozen
from tests.desk import CINDER

TEXT = (Path(__file__).parents[1] / "vectors/v1.json").read_bytes()
V1 = json.loads(TEXT)


def each(kind):
    return pytest.mark.parametrize("vector", V1[kind], ids=lambda vector: vector.get("name"))


def now():
    return V1["now"]


async def guard_for(vector):
    clock = [0]
    store = MemoryStore(clock=lambda: clock[0])
    for record in vector["records"]:
        await store.swap(record["id"], None, bytes.fromhex(record["version"]), bytes.fromhex(record["data"]), 600)
        clock[0] = record["age"]
    policy = Policy(**vector.get("policy_options", {}))
    return Guard(keys=V1["key"], store=store, audience=V1["audience"], policy=policy, clock=now)


def test_the_vectors_are_unchanged():
    assert sha256(TEXT).hexdigest() == "db38c82a73d95ac9398516a1e245455e7bc6af1a30070e72461eec5b3933a3f1"


@each("canonical")
def test_canonical_form(vector):
    assert canonical(jsontext.loads(vector["json"].encode())).hex() == vector["hex"]


@each("sealer")
def test_sealer_token(vector):
    try:
        outcome = {
            "state": Sealer(V1["key"], audience=V1["audience"], clock=now).open(vector["token"], Call(**V1["call"]))
        }
    except InvalidState as invalid:
        outcome = {"fails": invalid.cause}
    assert outcome.items() <= vector.items()


@each("flows")
async def test_flow(vector):
    frozen.runs.clear()
    reply = Reply(await (await guard_for(vector)).handle(Call(**vector["call"]), frozen.handler))
    assert (reply.reason, reply.replayed) == (vector.get("reason"), vector.get("replayed", False))
    assert next(iter(reply.questions), None) == vector.get("asks")
    assert "text" not in vector or reply.text == vector["text"]
    assert frozen.runs == ["book"] * (vector.get("text", "").startswith("Booked") and not reply.replayed)


async def test_once():
    once = V1["once"]
    guard = await guard_for(once)
    assert (
        await guard.once(once["key"], list, principal=once["principal"], arguments=once["arguments"]) == once["result"]
    )


async def test_the_layout_of_the_sqlite_store(tmp_path):
    with closing(sqlite3.connect(tmp_path / "state.db")) as db:
        db.executescript("\n".join(V1["sqlite"]))
    store = SQLiteStore(tmp_path / "state.db")
    entry = await store.read("id")
    assert (entry.version, entry.data) == (b"0123456789abcdef", b"\0data\xff")
    await store.aclose()


def decrypt(message, purpose):
    """This and what follows are written from docs/formats.md, with none of the package's code."""
    key = bytes.fromhex(V1["key"])
    key_id = sha256(b"mrtr-state key id" + key).digest()
    assert message[:5] == bytes([1, key_id[0] | 0x80]) + key_id[1:4]
    cipher = Cobblestone256Decryptor(key, message[:5] + purpose)
    return msgspec.msgpack.decode(cipher.update(message[5:]) + cipher.finalize())


def digest(data):
    return sha256(data).digest()


def unspell(token):
    return base64.urlsafe_b64decode(token + "==")


pack = msgspec.msgpack.encode
REQUEST = pack([b"tools/call", b"book", b"", {b"attendees": 6, b"date": b"2027-01-01"}])
BINDING = [digest(b"desk"), digest(b"alice"), digest(REQUEST)]
(RECORD,) = V1["flows"][0]["records"]
TOKEN = unspell(V1["flows"][0]["call"]["token"])


def test_the_spec_is_enough_to_read_a_sealers_token():
    message = unspell(V1["sealer"][0]["token"])
    assert decrypt(message, b"mrtr-state sealer") == [1_800_000_600_000, BINDING, "plain é".encode()]


def test_the_spec_is_enough_to_read_a_flows_token():
    flow, ticket, *rest, continuation = decrypt(TOKEN, b"mrtr-state token")
    assert flow.hex() == RECORD["id"]
    assert digest(ticket)[:16].hex() == RECORD["version"]
    assert rest == [1_800_000_600_000, BINDING, 0]
    assert continuation[1] == b"plain"
    assert list(json.loads(continuation[2])) == ["room"]
    assert continuation[3:] == [b"{}", 0, False]


def test_the_spec_is_enough_to_read_a_record():
    flow, ticket, *_ = decrypt(TOKEN, b"mrtr-state token")
    fields = decrypt(bytes.fromhex(RECORD["data"]), b"mrtr-state record " + flow)
    assert fields == ["open", BINDING, 0, ticket, 1_800_000_600_000, None, [], b"", None, 0, None]


def test_the_spec_is_enough_to_derive_a_flows_id():
    assert digest(pack([b"desk", b"alice", b"tools/call", b"book", b"order-1"])).hex() == V1["flow_id"]["hex"]


def test_what_a_token_holds_when_every_option_has_its_default():
    token = Sealer(V1["key"], clock=now).seal("", Call("", "", {}))
    expires, binding, _ = decrypt(base64.urlsafe_b64decode(token + "=="), b"mrtr-state sealer")
    assert (expires, binding[:2]) == ((V1["now"] + 600) * 1000, [digest(b""), b""])


@pytest.mark.parametrize("keyed", [False, True])
async def test_each_write_holds_exactly_what_a_later_request_can_need(desk, backend, keyed):
    desk.configure(keys=V1["key"], policy=Policy(rerun_after_crash=True, retain=900))
    leg = {"rounds": 2, "idempotency_key": "k" * keyed}
    await desk.leg((await desk.leg(await desk.token(**leg), CINDER, **leg)).token, CINDER, **leg)
    written = []
    for write in desk.writes:
        record = decrypt(write.data, b"mrtr-state record " + bytes.fromhex(write.id))
        phase, *_, continuation, spent, _, reply, lease, answers = record[:11]
        written.append((phase, continuation and len(continuation[0]), len(spent), bool(reply), lease, bool(answers)))
        assert (write.claim, write.keyed) == (phase == "running", keyed)
    kept = 16 if keyed or backend == "opaque" else None
    tickets = 2 if backend == "opaque" else 1
    assert written == [
        *[("running", 16, 0, False, 30, True)] * keyed,
        ("open", kept, 0, keyed, 0, False),
        ("running", 16, 1, False, 30, True),
        ("open", kept, 1, True, 0, False),
        ("running", 16, tickets, False, 30, True),
        ("ended", None, tickets, True, 0, False),
    ]
