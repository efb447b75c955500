import datetime
import enum
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from mcp_types import ElicitRequestFormParams
from pydantic import AfterValidator, BaseModel, Field, RootModel, SecretStr, create_model, model_validator

from examples.rig.wire import accept
from mrtr_state import Flow, interactive


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Order(BaseModel):
    """A root title or description would make some clients reject the form."""

    size: Size
    day: datetime.date
    price: Decimal = Decimal("1.50")
    count: int = Field(1, ge=1, le=9, multiple_of=1, description="How many")
    code: str | None = Field(None, pattern="^[A-Z]+$", max_length=4, alias="promoCode")
    extras: list[Literal["ice", "lemon"]] = []
    gift: bool = False


def asking(model, play):
    @interactive
    async def order(flow: Flow):
        answer = await flow.ask("order", "What?", model)
        await flow.step("place", play.act, repr(answer))
        await flow.confirm("again", "Same again?")
        return repr(answer)

    return order


async def test_a_model_becomes_a_flat_form(play):
    await play.start(asking(Order, play))
    schema = play.params["requestedSchema"]
    ElicitRequestFormParams.model_validate(play.params)
    assert (list(schema), schema["required"]) == (["type", "properties", "required"], ["size", "day"])
    assert {name: {k: v for k, v in each.items() if k != "title"} for name, each in schema["properties"].items()} == {
        "size": {"type": "string", "enum": ["s", "l"]},
        "day": {"type": "string", "format": "date"},
        "price": {"type": "number", "default": 1.5},
        "count": {"type": "integer", "minimum": 1, "maximum": 9, "description": "How many", "default": 1},
        "promoCode": {"type": "string", "maxLength": 4},
        "extras": {"type": "array", "items": {"type": "string", "enum": ["ice", "lemon"]}, "default": []},
        "gift": {"type": "boolean", "default": False},
    }


async def test_a_rule_that_the_form_cannot_show_still_holds(play):
    await play.start(asking(Order, play))
    await play.answer(accept(size="l", day="2027-01-02", promoCode="abc"))
    assert "promoCode: String should match pattern" in play.params["message"]
    await play.answer(accept(size="l", day="2027-01-02", price=19.99, extras=["ice"], gift=None))
    right = repr(Order(size=Size.LARGE, day=datetime.date(2027, 1, 2), price=Decimal("19.99"), extras=["ice"]))
    assert ((await play.answer(True)).text, play.effects) == (right, [right])


@pytest.mark.parametrize(
    "annotation", [Order, dict[str, int], list[str], list[int], int | bool, Literal[1, 2], object, SecretStr, Callable]
)
async def test_a_field_that_a_form_cannot_express_is_named(play, annotation):
    assert "awkward" in (await play.start(asking(create_model("Form", awkward=(annotation, ...)), play))).text


@pytest.mark.parametrize(("model", "fix"), [(RootModel[int], "no named fields"), (str, "pydantic model")])
async def test_a_form_needs_a_model_with_fields(play, model, fix):
    assert fix in (await play.start(asking(model, play))).text


class Tip(BaseModel, use_enum_values=True):
    cents: Annotated[float, AfterValidator(lambda dollars: dollars * 100)] | None = None
    size: Size | None = None
    zip: str | None = Field(None, pattern="^[0-9]{5}$")
    at: datetime.time | None = None
    note: str = "none"


@pytest.mark.parametrize(
    ("content", "fields"),
    [
        ({"cents": 5, "size": "s"}, {"cents": 5, "size": "s"}),
        ({"cents": 5e-7}, {"cents": 5e-7}),
        ({"cents": 1e16}, {"cents": 1e16}),
        ({"zip": "", "at": "", "note": ""}, {"note": ""}),
    ],
)
async def test_a_step_does_not_change_an_answer(play, content, fields):
    await play.start(asking(Tip, play))
    await play.answer(accept(**content))
    assert [(await play.answer(True)).text] == play.effects == [repr(Tip(**fields))]


class Private(BaseModel):
    day: datetime.date
    _weekday: int = -1

    @model_validator(mode="after")
    def _note(self):
        self._weekday = self.day.weekday()
        return self


class Shifted(BaseModel):
    day: Annotated[datetime.date, AfterValidator(lambda day: day + datetime.timedelta(1))] | None


class Retyped(BaseModel):
    day: Annotated[datetime.date, AfterValidator(lambda day: {day})]


@pytest.mark.parametrize("model", [Private, Retyped])
async def test_an_answer_that_would_change_in_storage_stops_the_flow_before_any_step(play, model):
    await play.start(asking(model, play))
    assert ("would change" in (await play.answer(accept(day="2027-01-02"))).text, play.effects) == (True, [])


async def test_a_confirmation_starts_at_no(play):
    @interactive
    async def book(flow: Flow):
        await flow.confirm("sure", "Sure?")

    await play.start(book)
    assert play.params["requestedSchema"]["properties"]["sure"]["default"] is False
