"""Choices and defaults, from a model to the client and back."""

import datetime
from typing import Annotated, Literal
from unittest.mock import AsyncMock, Mock, create_autospec

import pytest
from pydantic import AfterValidator, BaseModel, Field, NaiveDatetime, create_model

from examples.rig.wire import accept
from mrtr_state import Declined, Flow, interactive
from mrtr_state.testing import run

TITLED = [{"const": "s", "title": "Small"}, {"const": "l", "title": "Large"}]
SMALL, LARGE = Annotated[Literal["s"], Field(title="Small")], Annotated[Literal["l"], Field(title="Large")]


def asking(annotation, field):
    model = create_model("Order", size=(annotation, field))

    @interactive
    async def order(flow: Flow):
        return repr((await flow.ask("order", "Which?", model)).size)

    return order


SPELLINGS = [
    (str, {"oneOf": TITLED}),
    (str, {"anyOf": TITLED}),
    (str | None, {"oneOf": TITLED}),
    (str, {"oneOf": [option | {"type": "string"} for option in TITLED]}),
    (str, {"enum": ["s", "l"], "enumNames": ["Small", "Large"]}),
    (Literal["s", "l", "xl"], {"oneOf": TITLED}),
    (SMALL | LARGE, None),
    (list[str], {"items": {"anyOf": TITLED}}),
    (list[str] | None, {"items": {"oneOf": TITLED}}),
    (list[SMALL | LARGE], None),
]


async def shown_field(play, annotation, extra):
    await play.start(asking(annotation, Field(json_schema_extra=extra)))
    return play.params["requestedSchema"]["properties"]["size"]


@pytest.mark.parametrize(("annotation", "extra"), SPELLINGS)
async def test_every_spelling_of_choices_reaches_the_client(play, annotation, extra):
    shown = await shown_field(play, annotation, extra)
    assert (shown["items"]["anyOf"] if "items" in shown else shown["oneOf"]) == TITLED


@pytest.mark.parametrize(("annotation", "extra"), SPELLINGS)
async def test_every_spelling_of_choices_holds(play, annotation, extra):
    shown = await shown_field(play, annotation, extra)
    good, bad = (["l"], ["xl"]) if "items" in shown else ("l", "xl")
    assert (await play.answer(accept(size=bad))).questions
    assert (await play.answer(accept(size=good))).text == repr(good)


@pytest.mark.parametrize(
    ("annotation", "field", "sent"),
    [
        (datetime.datetime, Field(datetime.datetime(2027, 1, 5, 9)), "2027-01-05T09:00:00"),
        (NaiveDatetime, Field(), "2027-01-05T09:00:00"),
        (int, Field(0, gt=0), 0),
        (int, Field(0, ge=1), 0),
    ],
)
async def test_a_form_takes_what_it_offers(play, annotation, field, sent):
    await play.start(asking(annotation, field))
    assert (await play.answer(accept(size=sent))).text in ("datetime.datetime(2027, 1, 5, 9, 0)", "0")


async def test_choose_many_holds_its_bounds_also_when_they_change(play):
    most = [2, 1, 1]

    @interactive
    async def pick(flow: Flow):
        return await flow.choose_many("rooms", "Which?", ["a", "b", "c"], at_least=1, at_most=most.pop(0))

    await play.start(pick)
    assert (await play.answer(["a", "b", "c"])).questions and len(most) == 2
    assert (await play.answer(["a", "b"])).questions
    assert (await play.answer(["a"])).text == "['a']"


@pytest.mark.parametrize(("bounds", "error"), [({"at_least": 2}, Declined), ({"at_most": 0}, TypeError)])
async def test_bounds_that_no_answer_can_meet_ask_nothing(bounds, error):
    @interactive
    async def pick(flow: Flow):
        return await flow.choose_many("rooms", "Which?", ["a"], **bounds)

    with pytest.raises(error):
        await run(pick, {})


class Receipt(BaseModel):
    number: int


def charge(cents: int) -> Receipt: ...


@pytest.mark.parametrize("make", [Mock, AsyncMock, lambda **options: create_autospec(charge, **options)])
@pytest.mark.parametrize("options", [{}, {"return_value": Receipt(number=7)}])
async def test_a_test_may_stub_a_step_with_a_mock(make, options):
    stub = make(**options)

    @interactive
    async def pay(flow: Flow):
        receipt = await flow.step("charge", stub, 5)
        await flow.confirm("mail", "Mail it?")
        return receipt

    assert await run(pay, {"mail": True}) is stub.return_value
    stub.assert_called_once_with(5)


async def test_a_default_is_not_put_in_place_of_what_was_refused(play):
    def not_taken(room):
        raise ValueError("It is taken.")

    await play.start(asking(Annotated[str, AfterValidator(not_taken)], Field("cinder")))
    assert (await play.answer(accept(size="cinder"))).questions
    await play.start(asking(list[Literal["logs", "db"]], Field(["logs", "db"], min_length=1)))
    assert (await play.answer(accept(size=[]))).questions
