import pytest

from examples.checkout import payments
from examples.checkout.server import shop
from examples.rig.processes import python
from tests.clients import User, python_client

POST, YES = {"shipping": "post"}, {"price": True}


@pytest.fixture(autouse=True)
def bank(monkeypatch, clean_environment):
    with python("examples.checkout.bank") as bank:
        monkeypatch.setenv("EXAMPLE_BANK", f"http://127.0.0.1:{bank.ready().port}")
        yield


@pytest.fixture
def urls(two_workers):
    return two_workers("examples.checkout.server")


@pytest.fixture
def approve(wire):
    async def approve(params):
        (await wire.http.post(params.url)).raise_for_status()
        return {}

    return approve


async def test_only_the_price_that_the_user_approved_is_charged(urls, approve):
    async def yes_while_the_price_rises(params):
        shop.run("UPDATE prices SET cents = cents + 1000")
        return YES

    async def approve_while_the_price_rises(params):
        await yes_while_the_price_rises(params)
        return await approve(params)

    user = User(POST, yes_while_the_price_rises, YES, approve_while_the_price_rises, YES, approve)
    async with python_client(*urls, bearer=None, elicitation_callback=user) as client:
        for _ in range(2):
            bought = await client.call_tool("checkout", {"item": "lamp", "idempotency_key": "first"})
            assert bought.content[0].text == "Charged $63.00."
    assert [message[4:10] for message in user.asked[:6] if message.startswith("Pay")] == ["$43.00", "$53.00", "$63.00"]
    assert payments.db.run("SELECT cents FROM charges") == [(6300,)]
    assert payments.db.run("SELECT status FROM holds") == [("captured",)]


async def test_a_decline_releases_the_hold(urls):
    async with python_client(*urls, bearer=None, elicitation_callback=User(POST, YES, None)) as client:
        declined = await client.call_tool("checkout", {"item": "lamp"})
    assert "Steps that ran: 'hold', 'release'" in declined.content[0].text
    assert payments.db.run("SELECT cents FROM charges") == []
    assert payments.db.run("SELECT status FROM holds") == [("released",)]


async def test_a_declined_card_releases_the_hold(urls, approve):
    payments.fail_next_capture("declines")
    async with python_client(*urls, bearer=None, elicitation_callback=User(POST, YES, approve)) as client:
        declined = await client.call_tool("checkout", {"item": "lamp"})
    assert declined.content[0].text.startswith("The card was declined.")
    assert payments.db.run("SELECT status FROM holds") == [("released",)]


async def test_a_capture_that_times_out_is_finished_by_a_retry(urls, approve):
    payments.fail_next_capture("times out")
    async with python_client(*urls, bearer=None, elicitation_callback=User(POST, YES, approve)) as client:
        failed = await client.call_tool("checkout", {"item": "lamp", "idempotency_key": "first"})
        bought = await client.call_tool("checkout", {"item": "lamp", "idempotency_key": "first"})
    assert (failed.meta["mrtr-state/reason"], bought.content[0].text) == ("retry_later", "Charged $43.00.")
    assert payments.db.run("SELECT cents FROM charges") == [(4300,)]


async def test_an_unknown_item_is_an_error(urls):
    async with python_client(*urls, bearer=None, elicitation_callback=User()) as client:
        unknown = await client.call_tool("checkout", {"item": "moon"})
    assert (unknown.is_error, unknown.content[0].text) == (True, "There is no such item.")
    assert payments.db.run("SELECT status FROM holds") == []
