import datetime
import enum
from collections.abc import Callable
from decimal import Decimal
from typing import Literal

import pytest
from mcp_types import ElicitRequestFormParams
from pydantic import BaseModel, Field, RootModel, SecretStr, create_model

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


async def test_a_model_becomes_a_flat_form_and_its_other_rules_still_hold(play):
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
    await play.answer(accept(size="l", day="2027-01-02", promoCode="abc"))
    assert "promoCode: String should match pattern" in play.params["message"]
    await play.answer(accept(size="l", day="2027-01-02", price=19.99, extras=["ice"], gift=None))
    right = repr(Order(size=Size.LARGE, day=datetime.date(2027, 1, 2), price=Decimal("19.99"), extras=["ice"]))
    assert ((await play.answer(True)).text, play.effects) == (right, [right])


@pytest.mark.parametrize(
    "annotation", [Order, dict[str, int], list[str], list[int], int | bool, Literal[1, 2], object, SecretStr, Callable]
)
async def test_a_field_that_a_form_cannot_express_is_named(play, annotation):
    with pytest.raises(TypeError, match="awkward"):
        await play.start(asking(create_model("Form", awkward=(annotation, ...)), play))


async def test_a_model_needs_fields(play):
    with pytest.raises(TypeError, match="no named fields"):
        await play.start(asking(RootModel[int], play))
