"""`wrap` gives each request a new id, and neither side can tell."""

import json

import pytest

from examples.rig.wire import accept
from tests.integration.adapters.host import oddity

SUBSCRIPTION = "io.modelcontextprotocol/subscriptionId"


@pytest.mark.parametrize("quirk", ["int32", "floats", "strings"])
async def test_a_server_that_is_particular_about_ids_is_listed_before_its_call(start, tmp_path, quirk):
    host = await start("--confirm-destructive", command=oddity(tmp_path, quirk))
    host.call(1, "look")
    reply = await host.next()
    assert (reply["id"], reply.text, host.effects) == (1, "café", ["initialize", "tools/list", "look"])


async def test_a_host_is_asked_under_an_id_of_32_bits(start):
    host = await start("--confirm", "*")
    host.call(1)
    id = (await host.next())["id"]
    host.send(id=id, result=accept(confirm=True))
    assert (type(id), (await host.next()).reason, host.effects) == (int, None, ["shred"])
    assert 0 < id < 1 << 31


async def test_a_host_may_use_the_id_under_which_its_call_went_on(start, tmp_path):
    host = await start(command=oddity(tmp_path))
    host.send(id=1, method="ping")
    ours = (await host.next()).result["id"] + 1
    host.call(2, "look", seconds=0.3)
    host.send(id=ours, method="ping")
    replies = {reply["id"]: "content" in reply.result for reply in [await host.next(), await host.next()]}
    assert replies == {2: True, ours: False}


async def test_a_cancellation_of_no_request_of_the_hosts_does_not_reach_the_server(start, tmp_path):
    host = await start(command=oddity(tmp_path))
    host.send(id=1, method="ping")
    ours = (await host.next()).result["id"] + 1
    host.call(2, "pay", seconds=0.3, idempotency_key="k")
    host.send(method="notifications/cancelled", params={"requestId": ours})
    host.send(id=3, method="ping")
    assert {(await host.next()).get("id") for _ in range(2)} == {2, 3}


@pytest.mark.parametrize("method", ["roots/list", "elicitation/create"])
async def test_the_server_gets_an_answer_under_its_own_id(start, tmp_path, method):
    host = await start(command=oddity(tmp_path))
    host.call(1, "look", asks=method, under="mine")
    host.send(id=(await host.next())["id"], result=accept())
    assert json.loads((await host.next()).text)["id"] == "mine"


async def test_a_subscription_has_the_id_that_the_host_gave_it(start, tmp_path):
    host = await start(command=oddity(tmp_path))
    host.send(id="listen", method="subscriptions/listen", params={"briefly": True})
    acknowledged, ended = await host.next(), await host.next()
    assert (acknowledged["params"]["_meta"][SUBSCRIPTION], ended["params"]["requestId"]) == ("listen", "listen")


async def test_the_cancellation_of_a_passing_request_names_it_as_the_server_knows_it(start, tmp_path):
    host = await start(command=oddity(tmp_path))
    host.send(id="slow", method="ping", params={"raw": '{"jsonrpc":"2.0","method":"got","params":{"id":ID}}'})
    known_as = (await host.next())["params"]["id"]
    host.send(method="notifications/cancelled", params={"requestId": "slow", "reason": "bored"})
    assert (await host.next())["params"] == {"requestId": known_as, "reason": "bored"}


@pytest.mark.parametrize("id", [1, "one"])
async def test_a_server_gets_ids_of_the_hosts_type(start, tmp_path, id):
    host = await start(command=oddity(tmp_path))
    host.send(id=id, method="ping")
    assert type((await host.next()).result["id"]) is type(id)
