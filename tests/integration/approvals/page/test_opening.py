"""When a local page opens the browser. Here the entry that tells of an opening is gone at once."""

import asyncio
import os

import pytest

from mrtr_state import Call, Guard, Policy
from mrtr_state.approvals import local, presence
from mrtr_state.approvals.approvals import page_of
from mrtr_state.approvals.browser import open_in_browser
from tests.desk import KEY
from tests.integration.approvals.page.machine import Machine
from tests.tellers import until


@pytest.fixture
def opened(monkeypatch):
    monkeypatch.setattr(presence, "_OPENING", 1e-9)
    monkeypatch.setattr(local, "open_in_browser", (links := []).append)
    return links


@pytest.fixture
async def page():
    approvals = local.LocalApprovals(user="me")
    guard, page = Guard(policy=Policy(approve=True), approvals=approvals), page_of(approvals)

    async def call(number):
        reply = await guard.handle(Call("tools/call", "pay", {"number": number}), None)
        return reply["result"]["_meta"]["mrtr-state/reason"]

    page.call = call
    yield page
    await page._loopback.aclose()


async def test_a_tab_opens_once_for_each_request(page, opened):
    for number in (1, 1, 1, 2, 2, 1):
        await page.call(number)
    assert len(opened) == 2


async def test_a_link_that_no_browser_used_lapses(page, opened, monkeypatch):
    monkeypatch.setattr(local, "_LINK_LASTS", 0)
    await page.call(1)
    assert not page._loopback.is_unused(opened[0])


async def test_a_browser_that_cannot_start_leaves_the_request_standing(page, monkeypatch, caplog):
    def fail(link):
        raise FileNotFoundError(2, "No such file", link)

    monkeypatch.setattr(local, "open_in_browser", fail)
    assert await page.call(1) == "awaiting_approval"
    assert caplog.messages == ["Opening the approvals page failed: No such file."]


async def test_an_inbox_whose_tab_is_closed_opens_one_for_a_new_request(page, opened, monkeypatch):
    monkeypatch.setattr(local, "_BROWSER_STARTS", 0)
    monkeypatch.setattr(local, "_BEAT", 0.01)
    monkeypatch.setattr(page, "call_waits", lambda id: asyncio.sleep(0))  # as in another process
    inbox = asyncio.create_task(page.serve_inbox(stop := asyncio.Event()))
    await until(lambda: opened)
    await page.call(1)
    await until(lambda: len(opened) > 1)
    await asyncio.sleep(0.1)
    stop.set()
    await inbox
    assert len(opened) == 2


@pytest.mark.usefixtures("capfd")  # A leaked stream shows only if our own is not the null device.
async def test_the_browser_gets_no_secret_and_none_of_the_protocols_pipes(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    monkeypatch.setenv("BROWSER", str(machine.browser))
    monkeypatch.setenv("MRTR_STATE_KEYS", KEY)
    open_in_browser("http://127.0.0.1:1/enter")
    assert await machine.link() == "http://127.0.0.1:1/enter"
    [seen] = machine.opened()
    assert (seen["has_no_stdio"], "MRTR_STATE_KEYS" in seen["variables"]) == (True, False)
    assert seen["session"] != os.getsid(0)
