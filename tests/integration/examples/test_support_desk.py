import pytest

from examples.support_desk.server import db
from tests.clients import User, python_client, typescript_call

TICKET, SURE, REASON = {"ticket_id": "T-1"}, {"sure": True}, {"resolution": "solved"}


@pytest.fixture
def urls(two_workers):
    db.run("INSERT INTO agents VALUES ('alice')")
    return two_workers("examples.support_desk.server")


def closures():
    return db.run("SELECT ticket, resolution FROM closures")


async def test_a_flow_goes_on_with_a_refreshed_token(urls):
    tokens = ["alice"]

    async def refresh(params):
        tokens.append("alice.2")
        return SURE

    async with python_client(*urls, bearer=lambda: tokens[-1], elicitation_callback=User(refresh, REASON)) as client:
        closed = [await client.call_tool("close_support_ticket", TICKET) for _ in range(2)]
        assert ({each.content[0].text for each in closed}, client.legs) == ({"Closed T-1 as solved."}, [0, 1, 0, 1])
    assert closures() == [("T-1", "solved")]


async def test_a_revoked_permission_stops_every_later_request(urls):
    async def revoke(params):
        db.run("DELETE FROM agents")
        return REASON

    async with python_client(*urls, elicitation_callback=User(SURE, REASON, SURE, revoke)) as client:
        await client.call_tool("close_support_ticket", TICKET)
        for ticket in ({"ticket_id": "T-2"}, TICKET):  # an open flow, then a replay
            assert (await client.call_tool("close_support_ticket", ticket)).meta["mrtr-state/reason"] == "forbidden"
    assert closures() == [("T-1", "solved")]


def test_the_typescript_client_with_legs_on_alternating_workers(urls):
    report = typescript_call("auto", "close_support_ticket", TICKET, [SURE, REASON], *urls)
    assert (report["legs"], closures()) == ([0, 1, 0], [("T-1", "solved")])
