"""Who gets into a local page, with that page in this process."""

import asyncio
import re
from urllib.parse import urljoin

import aiohttp
import pytest

from mrtr_state import Call, Guard, Policy
from mrtr_state.approvals import local, presence
from mrtr_state.approvals.approvals import page_of
from mrtr_state.approvals.page import loopback
from mrtr_state.stores import MemoryStore
from tests.desk import KEY, says
from tests.tellers import until


class Laptop:
    """Each call of `wrap` adds a guard on the one store. `links` are those that a browser was opened on."""

    def __init__(self, http):
        self.http, self.store, self.pages, self.links, self.runs = http, MemoryStore(), [], [], []

    def wrap(self, user="me", **settings):
        approvals = local.LocalApprovals(user=user, **settings)
        guard = Guard(keys=KEY, store=self.store, audience="files", policy=Policy(approve=True), approvals=approvals)
        self.pages.append(page_of(approvals))
        return guard

    async def call(self, guard, number=1):
        async def handler(call):
            self.runs.append(call.arguments["number"])
            return says("Written.")

        reply = await guard.handle(Call("tools/call", "write", {"number": number}, principal="me"), handler)
        return reply["result"]["content"][0]["text"]

    async def send(self, url, method="GET", data=None, **headers):
        async with self.http.request(method, url, data=data, headers=headers, allow_redirects=False) as response:
            response.body = await response.text()
        return response

    async def enter(self):
        """The page's address, and the cookie that its latest link has set."""
        response = await self.send(self.links[-1])
        cookie = f"mrtr-state={response.cookies['mrtr-state'].value}"
        return urljoin(self.links[-1], response.headers["location"]), cookie


@pytest.fixture
async def laptop(monkeypatch):
    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as http:
        laptop = Laptop(http)
        monkeypatch.setattr(local, "open_in_browser", laptop.links.append)
        yield laptop
    for page in laptop.pages:
        await page._loopback.aclose()


@pytest.fixture
async def guard(laptop):
    """One of its calls waits."""
    await laptop.call(guard := laptop.wrap())
    return guard


async def test_whoever_has_entered_can_approve_their_own_call(laptop, guard):
    page, cookie = await laptop.enter()
    body = (await laptop.send(page, cookie=cookie)).body
    action, token = re.search('action="(.*?)">\\s*<input type="hidden" name="token" value="(.*?)"', body).groups()
    form, origin = {"decision": "approve", "token": token}, urljoin(page, "/").rstrip("/")
    await laptop.send(urljoin(page, action), "POST", form, cookie=cookie, origin=origin)
    assert (await laptop.call(guard), laptop.runs) == ("Written.", [1])


async def test_a_link_lets_in_once(laptop, guard):
    first, second = [await laptop.send(laptop.links[0]) for _ in range(2)]
    assert (first.status, second.status, bool(second.cookies)) == (303, 403, False)


@pytest.mark.parametrize(
    ("suffix", "method", "headers"),
    [("x", "GET", {}), ("", "HEAD", {}), ("", "POST", {}), ("", "GET", {"host": "other.example"})],
)
async def test_a_request_that_is_turned_away_leaves_the_link_good(laptop, guard, suffix, method, headers):
    refused = await laptop.send(laptop.links[0] + suffix, method, **headers)
    assert (refused.status, bool(refused.cookies), (await laptop.send(laptop.links[0])).status) == (403, False, 303)


@pytest.mark.parametrize("headers", [{}, {"cookie": "mrtr-state="}, {"cookie": "mrtr-state=guess"}])
@pytest.mark.parametrize("view", ["", "changes", "page.js"])
async def test_the_address_alone_lets_nobody_in(laptop, guard, view, headers):
    page, _ = await laptop.enter()
    response = await laptop.send(page + view, **headers)
    assert (response.status, response.body.endswith("run: mrtr-state inbox")) == (403, True)


async def test_the_cookie_is_good_under_the_pages_own_path_alone(laptop, guard):
    page, cookie = await laptop.enter()
    assert (await laptop.send(urljoin(page, "/changes"), cookie=cookie)).status == 403


async def test_the_cookie_is_kept_from_scripts_and_other_programs(laptop, guard):
    response = await laptop.send(laptop.links[0])
    cookie = response.cookies["mrtr-state"]
    assert (cookie["httponly"], cookie["samesite"], cookie["path"]) == (True, "lax", response.headers["location"])


async def test_no_link_is_cached(laptop, guard):
    assert (await laptop.send(laptop.links[0])).headers["cache-control"] == "no-store"


async def test_no_link_is_logged(laptop, guard, caplog):
    caplog.set_level("DEBUG")
    await laptop.enter()
    assert laptop.links[0].rpartition("/")[2] not in caplog.text


async def test_a_second_wrap_opens_no_tab_while_the_first_one_comes_up(laptop, guard):
    await laptop.call(laptop.wrap(), 2)
    assert len(laptop.links) == 1


async def test_another_user_gets_a_tab_of_their_own(laptop, guard):
    await laptop.call(laptop.wrap(user="you"), 2)
    page, cookie = await laptop.enter()
    assert (len(laptop.links), (await laptop.send(page, cookie=cookie)).body.count("<article")) == (2, 1)


async def test_a_tab_that_polls_is_named_to_the_callers_of_another_wrap(laptop, monkeypatch):
    monkeypatch.setattr(local, "_BEAT", 0.01)
    monkeypatch.setattr(loopback, "_BETWEEN_POLLS", 3600)
    await laptop.call(laptop.wrap())
    page, cookie = await laptop.enter()
    await laptop.send(f"{page}changes", cookie=cookie)
    other = laptop.wrap()
    async with asyncio.timeout(30):
        while "open in their browser" not in await laptop.call(other, 2):
            await asyncio.sleep(0.01)
    assert len(laptop.links) == 1


@pytest.mark.parametrize(("view", "pause", "tabs"), [("changes", 3600, 1), ("changes", 0, 2), ("", 3600, 2)])
async def test_only_a_tab_that_still_polls_spares_a_new_one(laptop, monkeypatch, view, pause, tabs):
    monkeypatch.setattr(presence, "_OPENING", 1e-9)
    monkeypatch.setattr(presence, "_WATCHING", 1e-9)
    monkeypatch.setattr(loopback, "_BETWEEN_POLLS", pause)
    await laptop.call(guard := laptop.wrap())
    page, cookie = await laptop.enter()
    await laptop.send(page + view, cookie=cookie)
    await laptop.call(guard, 2)
    assert len(laptop.links) == tabs


async def test_a_running_inbox_is_named_to_the_caller(laptop):
    laptop.wrap()
    inbox = asyncio.create_task(laptop.pages[0].serve_inbox(stop := asyncio.Event()))
    await until(lambda: laptop.links)
    text = await laptop.call(laptop.wrap())
    stop.set()
    await inbox
    assert text.endswith("on the page of their running inbox.")


async def test_an_inbox_prints_no_link_into_a_pipe(laptop, capsys):
    laptop.wrap()
    inbox = asyncio.create_task(laptop.pages[0].serve_inbox(stop := asyncio.Event()))
    await until(lambda: laptop.links)
    stop.set()
    await inbox
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("is_usable", "advice"), [(True, "mrtr-state inbox"), (False, "set BROWSER")])
async def test_the_inbox_is_advised_only_if_it_would_find_the_request(laptop, is_usable, advice):
    assert advice in await laptop.call(laptop.wrap(home_is_usable=lambda: is_usable))
