"""Rules 1 to 7 of docs/decorator.md, and each kind of question."""

import asyncio

import pytest
from pydantic import BaseModel, field_validator

from examples.rig.wire import accept
from mrtr_state import Declined, Flow, InvalidAnswer, interactive
from tests.unit.flow.player import CANCEL, DECLINE, OPENED

CANNOT_BE_ASKED = [{"capabilities": {}}, {"capabilities": {"elicitation": {"url": {}}}}, {"protocol_version": "2025"}]


def booking(play, free, **options):
    @interactive
    async def book(flow: Flow):
        room = await flow.choose("room", "Which room?", free, **options)
        return await flow.step("book", play.act, room)

    return book


async def answer_after_a_backup(play, answer):
    @interactive
    async def delete(flow: Flow):
        await flow.step("backup", play.act, "backup")
        await flow.confirm("sure", "Delete?")
        await flow.step("delete", play.act, "delete")

    await play.start(delete)
    return await play.answer(answer)


@pytest.mark.parametrize("no", [DECLINE, CANCEL, False])
async def test_rule_1_any_kind_of_no_stops_the_flow(play, no):
    reply = await answer_after_a_backup(play, no)
    assert (reply.reason, play.effects) == ("declined", ["backup"])


@pytest.mark.parametrize("no", [DECLINE, CANCEL, False])
async def test_rule_1_the_outcome_of_a_no_names_the_steps_that_ran(play, no):
    reply = await answer_after_a_backup(play, no)
    assert "Steps that ran: 'backup'." in reply.text


@pytest.mark.parametrize(("no", "reason"), [(DECLINE, "decline"), (CANCEL, "cancel")])
async def test_rule_1_a_handler_that_catches_a_decline_goes_on(play, no, reason):
    @interactive
    async def upsell(flow: Flow):
        try:
            await flow.confirm("extra", "Add insurance?")
        except Declined as declined:
            await flow.confirm("sure", "Go on without?")
            return declined.key, declined.reason

    await play.start(upsell)
    await play.answer(no)
    assert (await play.answer(True)).text == str(("extra", reason))


@pytest.mark.parametrize("client", CANNOT_BE_ASKED)
async def test_rule_1_a_client_that_cannot_be_asked_gets_the_options(play, client):
    reply = await play.start(booking(play, ["basalt", "cinder"]), client)
    assert (reply.reason, play.effects) == ("declined", [])
    assert "basalt, cinder" in reply.text


async def test_rule_2_one_yes_does_not_delete_three_files(play):
    @interactive
    async def delete(flow: Flow):
        for name in "abc":
            await flow.confirm("sure", "Delete it?")
            await flow.step(f"delete {name}", play.act, name)

    await play.start(delete)
    assert "'sure' is used twice" in (await play.answer(True)).text
    assert play.effects == ["a"]


async def test_rule_3_a_changed_price_is_asked_again(play):
    prices = [10, 99, 99]

    @interactive
    async def pay(flow: Flow):
        price = prices.pop(0)
        await flow.confirm("pay", f"Pay {price}?")
        await flow.step("charge", play.act, f"charge {price}")

    await play.start(pay)
    await play.answer(True)
    assert (play.params["message"][:7], play.effects) == ("Pay 99?", [])
    await play.answer(True)
    assert play.effects == ["charge 99"]


async def test_rule_3_a_choice_stands_while_it_is_offered(play):
    free = ["aurora", "basalt", "cinder"]
    await play.start(booking(play, free, ask_if_one=False))
    free.remove("aurora")
    await play.answer("cinder")
    assert play.effects == ["cinder"]


async def test_rule_3_a_choice_that_is_gone_is_never_replaced(play):
    free = ["basalt", "cinder"]
    await play.start(booking(play, free, ask_if_one=False))
    free.remove("cinder")
    await play.answer("cinder")
    assert play.params["requestedSchema"]["properties"]["room"]["enum"] == ["basalt"]
    assert play.effects == []
    free.clear()
    assert "nothing to choose from" in (await play.answer("basalt")).text
    assert play.effects == []


async def test_rule_4_a_single_option_is_taken_only_if_nothing_speaks_against_it(play):
    assert (await play.start(booking(play, ["basalt"]))).questions
    assert (await play.start(booking(play, ["basalt"], ask_if_one=False, fallback="cinder"))).questions
    assert play.effects == []
    await play.start(booking(play, ["basalt"], ask_if_one=False))
    await play.start(booking(play, ["basalt"], ask_if_one=False, fallback="basalt"))
    assert play.effects == ["basalt", "basalt"]


async def test_rule_4_the_pick_is_recorded_like_an_answer(play):
    free = ["basalt"]

    @interactive
    async def book(flow: Flow):
        room = await flow.choose("room", "Which room?", free, ask_if_one=False)
        await flow.confirm("sure", "Book it?")
        await flow.step("book", play.act, room)

    await play.start(book)
    free[:] = ["cinder"]
    assert (list((await play.answer(True)).questions), play.effects) == (["room"], [])


@pytest.mark.parametrize("client", CANNOT_BE_ASKED)
async def test_rule_5_the_models_argument_stands_only_for_a_client_that_cannot_be_asked(play, client):
    free = {"basalt": "Basalt", "cinder": "Cinder"}
    await play.start(booking(play, free, fallback="cinder"))
    assert play.params["requestedSchema"]["properties"]["room"]["default"] == "cinder"
    assert (await play.start(booking(play, free, fallback="atlantis"), client)).reason == "declined"
    assert play.effects == []
    await play.start(booking(play, free, fallback="cinder"), client)
    assert play.effects == ["cinder"]


async def test_rule_6_a_key_is_asked_three_times_whoever_rejects_the_answer(play):
    prices = iter(range(9))

    @interactive
    async def pay(flow: Flow):
        await flow.confirm("pay", f"Pay {next(prices)}?")
        await flow.step("charge", play.act, "charge")

    await play.start(pay)
    assert (await play.answer("yes")).questions
    assert (await play.answer(True)).questions
    assert "asked too often" in (await play.answer(True)).text
    assert play.effects == []


async def test_rule_6_an_opened_link_is_not_a_finished_one(play, clock):
    paid = []

    async def done():
        return bool(paid)

    @interactive
    async def ship(flow: Flow):
        await flow.visit("pay", "Pay here.", "https://bank.example.com/1", done=done, wait=5)
        await flow.confirm("ship", "Ship now?")
        await flow.step("ship it", play.act, "ship")

    await play.start(ship)
    await play.answer(OPENED)
    assert (play.params["mode"], round(clock()), play.effects) == ("url", 5, [])
    asyncio.get_running_loop().call_later(2, paid.append, True)
    await play.answer(OPENED)
    paid.clear()
    await play.answer(True)
    assert play.effects == ["ship"]


@pytest.mark.parametrize("judge", ["check", "async check", "validator"])
async def test_rule_7_an_answer_is_judged_on_every_leg_until_a_step_settles_it(play, judge):
    taken = set()

    def is_free(name):
        if name in taken:
            raise InvalidAnswer("That name is taken.")
        return name

    class Account(BaseModel):
        name: str

        @field_validator("name")
        @classmethod
        def _free(cls, name):
            return is_free(name) if judge == "validator" else name

    async def later(account):
        is_free(account.name)

    async def register(name: str) -> None:
        taken.add(name)
        await play.act(name)

    @interactive
    async def sign_up(flow: Flow):
        check = {"check": lambda account: is_free(account.name), "async check": later}.get(judge)
        account = await flow.ask("account", "Your name?", Account, check=check)
        await flow.confirm("terms", "Agree?")
        await flow.step("register", register, account.name)
        await flow.confirm("news", "Want news?")
        return account.name

    await play.start(sign_up)
    await play.answer(accept(name="ann"))
    taken.add("ann")
    await play.answer(True)
    assert "That name is taken." in play.params["message"]
    await play.answer(accept(name="bea"))
    assert list(play.reply.questions) == ["terms"]
    await play.answer(True)
    assert ((await play.answer(True)).text, play.effects) == ("bea", ["bea"])


def deleting(play, files):
    @interactive
    async def delete(flow: Flow):
        for name in await flow.choose_many("files", "Which?", files):
            await flow.step(f"delete {name}", play.act, name)
            del files[name]
        await flow.confirm("done", "Done?")

    return delete


async def test_choose_many_asks_again_if_a_value_is_gone(play):
    files = {"a": "A", "b": "B", "c": "C"}
    await play.start(deleting(play, files))
    del files["c"]
    assert list((await play.answer(["a", "c"])).questions) == ["files"]
    await play.answer(["b"])
    assert play.effects == ["b"]


async def test_choose_many_returns_each_value_once(play):
    files = {"a": "A", "b": "B"}
    await play.start(deleting(play, files))
    await play.answer(["b", "b"])
    files["b"] = "B again"
    assert ((await play.answer(True)).text, play.effects) == ("None", ["b"])


@interactive
async def summarize(flow: Flow):
    roots = await flow.roots("roots")
    sample = await flow.sample("summary", f"Sum up {roots.roots[0].uri}", max_tokens=9, system_prompt="Be brief.")
    return sample.model, sample.text


async def test_sample_sends_the_prompt_that_was_built_from_typed_roots(play):
    await play.start(summarize)
    await play.answer({"roots": [{"uri": "file:///a"}]})
    message = {"role": "user", "content": {"type": "text", "text": "Sum up file:///a"}}
    assert play.params == {"messages": [message], "maxTokens": 9, "systemPrompt": "Be brief."}


async def test_sample_returns_a_typed_result(play):
    await play.start(summarize)
    await play.answer({"roots": [{"uri": "file:///a"}]})
    reply = await play.answer({"role": "assistant", "model": "m", "content": [{"type": "text", "text": "A."}] * 2})
    assert reply.text == "('m', 'A.A.')"


@pytest.mark.parametrize("options", ["basalt", {"basalt"}, [1], None])
async def test_options_must_be_a_collection_of_strings(play, options):
    assert "options must be" in (await play.start(booking(play, options, fallback="b"))).text


async def test_a_yes_is_true(play):
    @interactive
    async def purge(flow: Flow):
        return await flow.confirm("sure", "Sure?")

    await play.start(purge)
    assert (await play.answer(True)).text == "True"


def visiting(url):
    @interactive
    async def pay(flow: Flow):
        await flow.visit("pay", "Pay here.", url, done=lambda: True)

    return pay


@pytest.mark.parametrize(
    "url", ["", "/pay", "pay", "//bank.example/pay", "bank.example/pay", "localhost:8000/pay", "https:///pay", None]
)
async def test_a_link_that_is_no_whole_url_is_named(play, url):
    reply = await play.start(visiting(url))
    assert ("'pay' needs a whole URL" in reply.text, repr(str(url)) in reply.text) == (True, True)


@pytest.mark.parametrize("url", ["http://localhost:8000", "HTTPS://bank.example/a?b#c", "bank://pay", "tel:+4930123"])
async def test_a_whole_url_is_sent_as_it_is(play, url):
    await play.start(visiting(url))
    assert play.params["url"] == url
