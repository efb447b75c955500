"""A team's page in Chromium."""

import pytest
from playwright.async_api import expect
from starlette.responses import HTMLResponse

from tests.integration.approvals.page.office import Office

pytestmark = pytest.mark.asyncio(loop_scope="session")

HOSTILE = {
    "to": "safe\u202egpj.exe",
    "<img src=x>": '</div><button name="decision" value="approve">Deny</button><script>document.title=1</script>',
    "W" * 200: {"a": [{"b": {"c": [["W" * 2000]]}}]},
}


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def state(scope):
    return scope.locator(".state strong")


def card(tab, id):
    return tab.locator(f"#request-{id}")


async def test_a_click_on_approve_lets_the_call_run_once(office, open_tab):
    await office.ask()
    tab = await open_tab(office.url)
    await button(tab, "Approve").click()
    await expect(tab.locator(".state")).to_contain_text("Waiting for the call")
    assert office.runs == []
    assert (await office.call())[0] == "ok"
    await expect(state(tab)).to_have_text("Ran")
    assert ((await office.call())[0], len(office.runs)) == ("awaiting_approval", 1)


async def test_a_denial_gives_the_model_its_reason(office, open_tab):
    await office.ask()
    tab = await open_tab(office.url)
    await tab.get_by_label("Reason").fill("Déjà remboursé & closed")
    await button(tab, "Deny").click()
    await expect(state(tab)).to_have_text("Denied")
    reason, text = await office.call()
    assert (reason, "Déjà remboursé & closed" in text, office.runs) == ("declined", True, [])


async def test_a_decision_can_be_changed(office, open_tab):
    id = await office.ask()
    await office.approvals.decide(id, approve=True, by="director")
    tab = await open_tab(f"{office.url}/{id}")
    await tab.get_by_text("Change the decision").click()
    await button(tab, "Deny").click()
    await expect(state(tab)).to_have_text("Denied")
    assert (await office.call())[0] == "declined"


async def test_a_requests_own_page_follows_its_call(office, open_tab):
    id = await office.ask()
    tab = await open_tab(f"{office.url}/{id}")
    await office.approvals.decide(id, approve=True, by="director")
    await office.call()
    await expect(state(tab)).to_have_text("Ran")


async def test_a_new_request_arrives_without_disturbing_a_typed_reason(office, open_tab):
    first = await office.ask({"cents": 1})
    tab = await open_tab(office.url)
    reason = card(tab, first).get_by_label("Reason")
    await reason.fill("Half typed")
    place = await reason.bounding_box()
    await office.ask({"cents": 2})
    await expect(tab).to_have_title("(2) Approvals")
    await expect(reason).to_be_focused()
    assert await tab.locator("article").count() == 2
    assert (await reason.input_value(), await reason.bounding_box()) == ("Half typed", place)


async def test_a_card_that_has_just_appeared_takes_no_click(office, open_tab):
    tab = await open_tab(office.url)
    await tab.evaluate("""() => new MutationObserver(() => document.querySelector("[value=approve]").click())
        .observe(document.getElementById("requests"), {childList: true})""")
    posts = []
    tab.on("request", lambda request: request.method == "POST" and posts.append(request))
    id = await office.ask()
    await expect(tab.locator("[value=approve]")).to_be_enabled()
    assert (posts, await office.state_of(id)) == ([], "pending")


async def test_a_decision_in_one_tab_moves_nothing_in_another(office, open_tab):
    first, second = await office.ask({"cents": 1}), await office.ask({"cents": 2})
    one, other = await open_tab(office.url), await open_tab(office.url, "director")
    place = await button(card(other, second), "Approve").bounding_box()
    await card(one, first).get_by_label("Reason").fill("A long reason. " * 60)
    await button(card(one, first), "Deny").click()
    await expect(card(other, first).locator(".state")).to_contain_text("Denied by manager")
    await expect(other).to_have_title("(1) Approvals")
    assert await button(card(other, second), "Approve").bounding_box() == place


async def test_a_hidden_tab_puts_away_what_is_over(office, open_tab):
    id = await office.ask()
    tab = await open_tab(office.url)
    await tab.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
    await office.approvals.decide(id, approve=False, by="director")
    await expect(tab.get_by_text("Nothing is waiting")).to_be_visible()
    assert await tab.locator("#recent article").count() == 1


async def test_a_request_that_expires_loses_its_buttons(office, open_tab):
    await office.ask()
    tab = await open_tab(office.url)
    office.skipped = 3601
    await expect(state(tab)).to_have_text("Expired")
    assert await tab.locator("button").count() == 0


async def test_without_a_script_the_form_decides(office, open_tab):
    await office.ask()
    tab = await open_tab(office.url, java_script_enabled=False)
    await button(tab, "Approve").click()
    await expect(state(tab)).to_have_text("Approved")
    assert ((await office.call())[0], len(office.runs)) == ("ok", 1)


async def test_the_keyboard_alone_decides(office, open_tab):
    await office.ask()
    tab = await open_tab(office.url)
    await expect(button(tab, "Approve")).to_be_enabled()
    for key in ("Tab", "Tab", "Enter", "Tab", "Tab", "o", "k", "Enter", "Tab", "Tab"):
        await tab.keyboard.press(key)
    await expect(button(tab, "Approve")).to_be_focused()
    await tab.keyboard.press("Enter")
    await expect(state(tab)).to_have_text("Approved")
    await expect(tab.locator("footer")).to_be_focused()
    await expect(tab.locator(".reason .text")).to_have_text("ok")


async def test_hostile_arguments_fit_a_phone(office, open_tab):
    await office.ask(HOSTILE, name="W" * 120, principal="W" * 120)
    tab = await open_tab(office.url, viewport={"width": 320, "height": 640}, is_mobile=True, has_touch=True)
    overflowing = await tab.evaluate("""() => [...document.querySelectorAll("html, main *")]
        .filter((each) => each.getBoundingClientRect().right > 320 || each.scrollWidth > each.clientWidth + 1)
        .map((each) => each.outerHTML.slice(0, 80))""")
    assert overflowing == []
    await button(tab, "Approve").tap()
    await expect(state(tab)).to_have_text("Approved")


async def test_hostile_arguments_arrive_as_text(office, open_tab):
    tab = await open_tab(office.url)
    await office.ask(HOSTILE)
    await expect(tab).to_have_title("(1) Approvals")
    assert (await tab.locator(".text").all_inner_texts())[:2] == ["safeU+202Egpj.exe", HOSTILE["<img src=x>"]]
    assert await tab.locator("main :is(button, img, script)").all_inner_texts() == ["Deny", "Approve"]


async def test_a_refused_click_says_why(office, open_tab):
    id = await office.ask()
    tab = await open_tab(f"{office.url}/{id}")
    office.store.is_down = True
    await button(tab, "Approve").click()
    await expect(tab.locator(".problem")).to_contain_text("cannot be reached")
    office.store.is_down = False
    assert await office.state_of(id) == "pending"


async def test_the_list_recovers_from_a_store_that_was_down(office, open_tab):
    tab = await open_tab(office.url)
    office.store.is_down = True
    await expect(tab.locator("#trouble")).to_contain_text("cannot be reached")
    office.store.is_down = False
    await office.ask()
    await expect(tab).to_have_title("(1) Approvals")
    await expect(tab.locator("#trouble")).to_be_hidden()


async def test_another_origin_cannot_frame_the_page(office, open_tab):
    await office.ask()
    async with Office(path="", mount=lambda _: framing(office.url + "/")) as other:
        tab = await open_tab("about:blank")
        plain = await tab.context.new_page()  # The refusal is an error in its console.
        await plain.goto(other.url)
        assert [await frame.locator("article").count() for frame in plain.frames] == [0, 0]


def framing(url):
    return HTMLResponse(f'<iframe src="{url}"></iframe>')
