"""A team's page, as any HTTP client sees it."""

import asyncio
import json
import logging
import re

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from mrtr_state.approvals.page import checks, listing
from mrtr_state.approvals.page.app import make_app
from tests.integration.approvals.page.office import Office

SECRET = {"card": "4111-secret"}


@pytest.fixture
async def office():
    async with Office() as office:
        yield office


async def change(office, id, **changes):
    assert await office.page.decisions.requests.change(await office.page.decisions.find(id, "manager"), **changes)


def under(path):
    return lambda app: Starlette(routes=[Mount(path, app)])


@pytest.mark.parametrize(
    ("path", "mount"),
    [("/approvals", None), ("/a/changes", None), ("", None), ("/approvals", lambda app: app), ("/a/b", under("/a"))],
)
async def test_it_works_under_any_path(path, mount):
    async with Office(path, mount) as office:
        id = await office.ask(SECRET)
        for view in ("", "/", f"/{id}", f"/{id}/"):
            assert SECRET["card"] in (await office.get(view)).body
        assert f'href="{path}/page.css"' in (await office.get()).body
        assert (await office.get("/page.css")).content_type == "text/css"
        assert (await office.post(id)).headers["location"] == f"{path}/{id}#status-{id}"


async def test_a_link_shows_its_request_alone(office):
    await office.ask(SECRET)
    id = await office.ask({"card": "other"})
    assert re.findall('<div class="text">(.*?)<', (await office.get(f"/{id}")).body) == ["other"]


@pytest.mark.parametrize("path", ["/", "/{id}", "/{id}?part=card", "/changes", "/page.js", "/nothing"])
@pytest.mark.parametrize("user", ["manager", None])
async def test_every_response_has_the_protective_headers(office, path, user):
    headers = (await office.get(path.format(id=await office.ask()), user=user)).headers
    policy = dict(rule.split(" ", 1) for rule in headers["content-security-policy"].split("; "))
    assert set(policy.values()) == {"'none'", "'self'"}
    assert policy["default-src"] == policy["frame-ancestors"] == policy["base-uri"] == "'none'"
    others = [headers[name] for name in ("cache-control", "x-content-type-options", "referrer-policy")]
    assert others == ["no-store", "nosniff", "same-origin"]


@pytest.mark.parametrize("host", ["other.example", "127.0.0.1", "127.0.0.1:1", "localhost:{port}"])
async def test_another_host_name_gets_nothing(office, host):
    id, headers = await office.ask(SECRET), {"host": host.format(port=office.origin.rpartition(":")[2])}
    responses = [await office.get(path, headers=headers) for path in ("/", f"/{id}", "/changes", "/page.js")]
    responses.append(await office.post(id, headers=headers))
    assert ({each.status for each in responses}, await office.state_of(id)) == ({403}, "pending")


@pytest.mark.parametrize("host", ["ops.example.com", "OPS.example.com:443"])
async def test_behind_a_proxy_the_public_name_counts(host):
    async with Office(url="https://ops.example.com/approvals") as office:
        assert (await office.get(headers={"host": host})).status == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://other.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1", "sec-fetch-site": None},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site", "origin": None},
        {"origin": None, "sec-fetch-site": None},
    ],
)
async def test_another_site_decides_nothing(office, headers):
    id = await office.ask()
    assert ((await office.post(id, headers=headers)).status, await office.state_of(id)) == (403, "pending")


@pytest.mark.parametrize("left_out", ["origin", "sec-fetch-site"])
async def test_either_header_vouches_for_the_origin(office, left_out):
    id = await office.ask()
    assert ((await office.post(id, headers={left_out: None})).status, await office.state_of(id)) == (303, "approved")


async def test_a_form_token_serves_one_approver_for_one_request(office):
    id, other = await office.ask({"cents": 1}), await office.ask({"cents": 2})
    good = await office.token(id)
    altered = good[:-1] + ("0" if good[-1] != "0" else "1")
    for token in (await office.token(other), await office.token(id, "director"), altered, good[:20], "", "é", "00"):
        assert ((await office.post(id, token=token)).status, await office.state_of(id)) == (403, "pending")


@pytest.mark.parametrize("method", ["GET", "HEAD", "PUT", "DELETE"])
async def test_only_a_post_decides(office, method):
    id = await office.ask()
    form = {"decision": "approve", "token": await office.token(id)}
    response = await office.send(method, f"/{id}", params=form, data=form, headers={"origin": office.origin})
    assert (response.status, await office.state_of(id)) == (200 if method in ("GET", "HEAD") else 405, "pending")


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("token={token}", 400),
        ("decision=approve", 400),
        ("token={token}&decision=yes", 400),
        ("token={token}&decision=deny&decision=approve", 400),
        ("token={token}&decision=approve&reason=%ff", 400),
        ("token={token}&decision=approve&reason=" + "x" * 1001, 409),
        ("token={token}&decision=approve&padding=" + "x" * 20_000, 413),
    ],
    ids=lambda value: str(value)[:50],
)
async def test_a_bad_form_decides_nothing(office, body, status):
    id = await office.ask()
    response = await office.post(id, data=body.format(token=await office.token(id)).encode())
    assert (response.status, await office.state_of(id)) == (status, "pending")


async def test_the_longest_reason_fits_the_form(office):
    await office.post(await office.ask(), decision="deny", reason="🙂" * 1000)
    assert "🙂" * 1000 in (await office.call())[1]


def raises(request):
    raise RuntimeError(SECRET["card"])


@pytest.mark.parametrize("approver", [lambda _: None, lambda _: " ", lambda _: True, raises])
async def test_without_an_approver_nothing_is_shown(office, approver, caplog):
    id = await office.ask(SECRET)
    token, office.page.approver = await office.token(id), approver
    responses = [await office.get(path) for path in ("/", f"/{id}", f"/{id}?part=card", "/changes")]
    responses.append(await office.post(id, token=token))
    assert ({each.status for each in responses}, await office.state_of(id)) == ({403}, "pending")
    assert not re.search(f"{id}|secret", caplog.text + "".join(each.body for each in responses))


async def test_the_approver_function_may_be_async():
    async def approver(request):
        return "director"

    async with Office(approver=approver) as office:
        assert "director" in (await office.get()).body


async def test_whoever_may_not_approve_sees_no_request(office):
    id = await office.ask(SECRET)
    responses = [await office.get(path, user="visitor") for path in ("/", "/changes", f"/{id}", "/" + "0" * 48)]
    assert [each.status for each in responses] == [200, 200, 404, 404]
    assert not re.search(f"{id}|secret", "".join(each.body for each in responses))


async def test_a_form_is_void_once_its_approver_has_lost_the_right():
    managers = {"manager"}
    async with Office(may_approve=lambda approver, call: approver in managers) as office:
        token = await office.token(id := await office.ask())
        managers.clear()
        assert ((await office.post(id, token=token)).status, (await office.call())[0]) == (404, "awaiting_approval")


async def test_ones_own_call_has_no_form(office):
    body = (await office.get(f"/{await office.ask(principal='manager')}")).body
    assert "someone else must decide" in body and "<form" not in body


async def test_a_denial_that_was_not_seen_stops_an_approval(office):
    token = await office.token(id := await office.ask())
    await office.post(id, user="director", decision="deny", reason="Fraud")
    refused = await office.post(id, token=token, reason="Looks fine")
    assert (refused.status, await office.state_of(id)) == (409, "denied")
    assert all(words in refused.body for words in ("Someone else has denied", "Fraud", "Looks fine"))


async def test_a_denial_that_was_seen_can_be_overruled(office):
    await office.post(id := await office.ask(), user="director", decision="deny")
    assert 'data-state="approved"' in (await office.post(id, query="?part=status")).body


async def test_a_click_after_the_expiry_approves_nothing(office):
    token = await office.token(id := await office.ask())
    office.skipped = 3601
    response = await office.post(id, token=token)
    assert (response.status, "has expired" in response.body, await office.state_of(id)) == (409, True, "pending")


async def test_a_store_that_is_down_gives_503(office):
    token = await office.token(id := await office.ask())
    office.store.is_down = True
    responses = [await office.get(path) for path in ("/", f"/{id}", "/changes")] + [await office.post(id, token=token)]
    assert {(each.status, "cannot be reached" in each.body) for each in responses} == {(503, True)}


async def test_a_failure_is_logged_by_its_type_alone(office, monkeypatch, caplog):
    monkeypatch.setattr(office.page.decisions.requests, "now", lambda: raises(None))
    response = await office.get()
    assert (response.status, "RuntimeError" in caplog.text) == (500, True)
    assert "secret" not in caplog.text + response.body


async def test_nothing_of_a_request_is_logged(office, caplog):
    caplog.set_level(logging.DEBUG)
    token = await office.token(id := await office.ask(SECRET))
    await office.post(id, token=token, reason="secret", headers={"origin": "http://secret.example"})
    await office.post(id, token="secret")
    await office.post(id, token=token, reason="secret")
    assert not re.search(f"secret|{token}", caplog.text)


async def test_it_ignores_what_is_not_http(office):
    sent = []
    await make_app(office.page)({"type": "websocket"}, None, sent.append)
    assert sent == []


async def test_no_strangers_words_become_markup():
    async with Office(approve=lambda call: call.arguments["<i>"]) as office:
        id = await office.ask({"<i>": "<i>", "deep": [[[[[["<i>"]]]]]]}, name="<i>", principal='["<i>","<i>","<i>"]')
        await office.approvals.decide(id, approve=False, by="<i>.", reason="<i>")
        body = (await office.post(id, token=await office.token(id), reason="</textarea><i>" * 100)).body
        assert ("<i>" in body, body.count("&lt;i&gt;")) == (False, 110)


@pytest.mark.parametrize(
    ("principal", "shown"),
    [
        ('["console",null,"agent"]', "agent through console"),
        ('["agent"]', "[&quot;agent&quot;]"),
        (None, "a caller with no identity"),
    ],
)
async def test_it_says_who_asks(office, principal, shown):
    body = (await office.get(f"/{await office.ask(principal=principal)}")).body
    assert f"<dd>{shown}</dd>" in re.sub("</?code.*?>", "", body)


async def test_a_second_run_comes_with_a_warning(office):
    await office.post(await office.ask())
    await office.call()
    assert re.search('class="warning".*The same call ran', (await office.get(f"/{await office.ask()}")).body)


async def test_a_call_that_may_have_begun_comes_with_a_warning(office):
    await change(office, id := await office.ask(), may_have_begun=True)
    assert re.search('class="warning".*a part of it may have run', (await office.get(f"/{id}")).body)


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"state": "running"}, "Started"),
        ({"state": "ran"}, "Ran"),
        ({"state": "failed"}, "Failed"),
        ({"state": "approved", "until": 1}, "Expired"),
        ({"state": "denied", "until": 1}, "Denied"),
    ],
)
async def test_a_request_that_is_over_says_how(office, changes, shown):
    await change(office, id := await office.ask(), by="director", **changes)
    body = (await office.get(f"/{id}")).body
    assert f"<strong>{shown}</strong>" in body and "<form" not in body


async def test_a_large_request_is_decided_only_where_all_of_it_shows(office):
    content = "x" * 1_000_000 + "the end"
    id = await office.ask({"content": content})
    in_the_list, alone = (await office.get()).body, (await office.get(f"/{id}")).body
    assert (len(in_the_list) < 5000, "<form" in in_the_list) == (True, False)
    assert content in alone and "<form" in alone


async def test_a_list_is_bounded(office):
    ids = [await office.ask({"n": n}, principal=f"agent {n}") for n in range(63)]
    for id in ids[:12]:
        await office.approvals.decide(id, approve=False, by="director")
    body = (await office.get()).body
    assert re.findall('data-id="(.*?)"', body) == ids[11:1:-1] + ids[12:62]
    assert "(50+) Approvals" in body and '<p id="more">' in body


async def changes(office, seen=""):
    return json.loads((await office.get(f"/changes?seen={seen}")).body)


async def test_a_poll_ends_by_itself(office, monkeypatch):
    monkeypatch.setattr(listing, "_HOLD", 0.5)
    await office.post(await office.ask())
    await office.post(await office.ask({"cents": 1}), decision="deny")
    before = await changes(office)
    assert await changes(office, before["version"]) == before


async def test_a_poll_is_held_until_a_call_ends(office, monkeypatch):
    await office.post(id := await office.ask())
    before, looked, look = await changes(office), asyncio.Event(), listing._a_call_has_moved
    monkeypatch.setattr(listing, "_a_call_has_moved", lambda *given: looked.set() or look(*given))
    poll = asyncio.create_task(changes(office, before["version"]))
    await looked.wait()
    await change(office, id, state="ran")
    assert (await poll)["versions"][id].startswith("ran")


async def test_a_form_token_serves_no_other_page_with_the_same_secret(office):
    id = await office.ask()
    async with Office() as other:
        token = checks.form_token(other.page, "manager", id, shows_a_denial=False)
    assert ((await office.post(id, token=token)).status, await office.state_of(id)) == (403, "pending")


async def test_a_click_that_meets_a_failed_store_is_not_said_to_have_failed(office):
    token = await office.token(id := await office.ask())
    office.store.is_down = True
    assert "may not have counted" in (await office.post(id, token=token)).body


async def test_a_first_request_comes_with_no_warning(office):
    assert 'class="warning"' not in (await office.get(f"/{await office.ask()}")).body


async def test_a_long_question_is_read_on_a_page_of_its_own():
    async with Office(approve=lambda call: "Sure? " * 10_000) as office:
        await office.ask()
        assert "<form" not in (await office.get()).body


async def test_a_full_list_does_not_promise_more(office):
    for n in range(50):
        await office.ask({"n": n}, principal=f"agent {n}")
    assert (await changes(office))["count"] == "50"


async def test_a_poll_names_what_is_pending(office):
    id = await office.ask()
    assert (await changes(office))["pending"] == [id]


async def test_a_card_has_the_version_that_a_poll_names(office):
    card = (await office.get(f"/{(id := await office.ask())}?part=card")).body
    assert card.lstrip().startswith("<article") and f'data-version="{(await changes(office))["versions"][id]}"' in card


@pytest.mark.parametrize(
    ("path", "kind"), [("/", "text/html"), ("/changes?seen=", "text/plain"), ("/?part=card", "text/plain")]
)
async def test_a_refusal_says_why_in_a_form_that_its_reader_can_show(office, path, kind):
    response = await office.get(path, user=None)
    assert (response.content_type, "You are not signed in" in response.body) == (kind, True)
