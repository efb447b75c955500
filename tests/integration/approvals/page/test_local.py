"""The local page, in real processes of `wrap` and `inbox`, in front of the MCP project's filesystem server."""

import asyncio
import os
import pty
import re
import signal
from urllib.parse import urlsplit

import aiohttp
import pytest
from playwright.async_api import expect

from tests.desk import KEY

pytestmark = pytest.mark.asyncio(loop_scope="session")

INBOX = "mrtr-state inbox"


async def approve(tab):
    await tab.get_by_role("button", name="Approve").click()


async def get(url, method="GET", **headers):
    async with aiohttp.request(method, url, headers=headers, allow_redirects=False) as response:
        response.body = await response.text()
    return response


async def test_a_click_writes_the_file_once(machine, open_tab):
    host = await machine.wrap(120)
    call = asyncio.create_task(host.write())
    tab = await open_tab(await machine.link())
    await expect(tab.locator(".arguments")).to_contain_text(str(machine.file))
    assert not machine.file.exists()
    await approve(tab)
    assert ("Successfully" in await call, machine.file.read_text()) == (True, "approved")

    machine.file.unlink()
    again = asyncio.create_task(host.write())
    await expect(tab.locator(".warning")).to_contain_text("The same call")
    await tab.get_by_role("button", name="Deny").click()
    assert ("denied" in await again, machine.file.exists(), len(machine.opened())) == (True, False, 1)


async def test_the_host_gets_nothing_of_the_page(machine, open_tab):
    host = await machine.wrap(0)
    await host.write()
    tab = await open_tab(link := await machine.link())
    await host.write_until_told("open in their browser")
    [cookie] = [each for each in await tab.context.cookies() if each["name"] != "user"]
    errors = await host.end()  # with the tab's poll still open
    secrets = (link.rpartition("/")[2], cookie["value"], cookie["path"].strip("/"), urlsplit(link).netloc)
    assert [each for each in secrets if each in errors + host.heard.decode()] == []
    assert (host.process.returncode, re.findall("Traceback|ERROR|WARNING|uvicorn", errors)) == (0, [])


async def test_the_browser_gets_nothing_of_wrap(machine):
    (machine.folder / "webbrowser.py").write_text("raise SystemExit")
    store = f"sqlite:///{machine.folder}/state.db"
    host = await machine.wrap(0, "--audience", "files", MRTR_STATE_KEYS=KEY, MRTR_STATE_STORE=store)
    await host.write()
    await machine.link()
    [seen] = machine.opened()
    assert seen["has_no_stdio"] and seen["session"] != os.getsid(host.process.pid)
    assert [name for name in seen["variables"] if name.startswith("MRTR_STATE")] == []


async def test_only_the_first_use_of_a_link_lets_in(machine):
    await (await machine.wrap(0)).write()
    link = await machine.link()
    refused = [await get(link + "x"), await get(link, "HEAD"), await get(link, host="other.example")]
    entered = await get(link)
    cookie, path = entered.cookies["mrtr-state"], entered.headers["location"]
    page = f"http://{urlsplit(link).netloc}{path}"
    assert (cookie["httponly"], cookie["samesite"], cookie["path"], path in link) == (True, "lax", path, False)
    assert "write_file" in (await get(page, cookie=f"mrtr-state={cookie.value}")).body
    refused += [await get(link), await get(page), await get(page, cookie="mrtr-state=guess")]
    assert {(each.status, path in each.body, bool(each.cookies)) for each in refused} == {(403, False, False)}


async def test_a_client_that_calls_again_gets_no_second_tab(machine):
    host = await machine.wrap(0)
    texts = [await host.write() for _ in range(5)]
    await machine.link()
    await host.end()
    assert ({INBOX in text for text in texts}, len(machine.opened())) == ({True}, 1)


async def test_with_a_store_in_memory_the_reply_names_no_inbox(machine):
    text = await (await machine.wrap(0, MRTR_STATE_STORE="memory://")).write()
    assert ("BROWSER" in text, INBOX in text) == (True, False)


async def test_without_its_folder_the_reply_names_no_inbox(machine):
    text = await (await machine.wrap(0, HOME=str(machine.folder / "no/where"))).write()
    assert ("BROWSER" in text, INBOX in text, machine.file.exists()) == (True, False, False)


async def test_with_a_store_of_its_own_the_reply_says_what_the_inbox_needs(machine):
    store = f"sqlite:///{machine.folder}/state.db"
    text = await (await machine.wrap(0, "--audience", "files", MRTR_STATE_KEYS=KEY, MRTR_STATE_STORE=store)).write()
    assert (INBOX in text, "MRTR_STATE_STORE" in text, store in text) == (True, True, False)


async def test_a_watching_tab_serves_another_wrap(machine, open_tab):
    first, second = await asyncio.gather(machine.wrap(0), machine.wrap(120, "--audience", "second"))
    await first.write("first")
    tab = await open_tab(await machine.link())
    await first.write_until_told("open in their browser", "first")
    call = asyncio.create_task(second.write("second"))
    await approve(tab.locator("article", has_text="second"))
    await call
    assert (machine.file.read_text(), len(machine.opened())) == ("second", 1)


async def test_a_new_wrap_takes_over_from_a_dead_tab(machine, open_tab):
    """As under langchain, which starts one for each call."""
    first, second = await asyncio.gather(machine.wrap(0), machine.wrap(120))
    await first.write()
    dead = await open_tab(await machine.link())
    await first.write_until_told("open in their browser")
    await first.end()
    call = asyncio.create_task(second.write())
    await expect(dead.locator("#trouble")).to_contain_text("This page has ended")
    await approve(await open_tab(await machine.link(2)))
    await call
    assert machine.file.read_text() == "approved"


async def test_wrap_keeps_its_signals_while_it_serves(machine):
    host = await machine.wrap(0)
    await host.write()
    await get(await machine.link())
    host.process.terminate()
    assert await host.process.wait() == 0


async def test_the_inbox_decides_for_a_wrap(machine, open_tab):
    _, host = await asyncio.gather(machine.start("inbox"), machine.wrap(0))
    tab = await open_tab(await machine.link())
    await host.write_until_told("running inbox")
    await approve(tab)
    await host.write_until_told("Successfully")
    assert (machine.file.read_text(), len(machine.opened())) == ("approved", 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_the_inbox_ends_cleanly_with_no_link_in_a_pipe(machine, open_tab, number):
    inbox = await machine.start("inbox")
    await open_tab(await machine.link())
    inbox.send_signal(number)
    output, errors = await inbox.communicate()
    assert (inbox.returncode, output, errors.count(b"\n"), b"http" in errors) == (0, b"", 1, False)


async def test_an_inbox_on_another_store_says_what_it_cannot_show(machine):
    await (await machine.wrap(0)).write()
    inbox = await machine.start("inbox", MRTR_STATE_KEYS=KEY, MRTR_STATE_STORE=f"sqlite:///{machine.folder}/state.db")
    assert b"does not show the requests in ~/.mrtr-state" in await inbox.stderr.readline()


async def test_a_terminal_gets_a_new_link_once_the_last_is_used(machine):
    ours, theirs = pty.openpty()
    with open(ours) as terminal, open(theirs) as stdout:
        await machine.start("inbox", stdout=stdout)
        for _ in range(2):
            link = (await asyncio.to_thread(terminal.readline)).split()[-1]
            assert (await get(link)).status == 303
