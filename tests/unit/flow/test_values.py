"""A handler gets the value that was made: on every leg, after a crash, and from the operator."""

import dataclasses
import enum
import json
import re
import threading
from collections import defaultdict, deque
from collections.abc import Iterable
from datetime import date, datetime, timedelta, tzinfo
from decimal import Decimal
from typing import Annotated, Any

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, Field, SecretStr, create_model, model_validator
from pydantic_core import core_schema
from typing_extensions import TypedDict

from examples.rig.wire import accept
from mrtr_state import Flow, interactive
from mrtr_state.flow import values
from mrtr_state.flow.values import codec_for
from mrtr_state.testing import crashes, run
from tests.unit.flow.refund import Refund
from tests.unit.flow.results import (
    BERLIN,
    EXACT,
    NOON,
    RAW,
    Blob,
    Cents,
    Charged,
    Colour,
    Fee,
    Open,
    Point,
    Price,
    Refunded,
    Size,
    Taxed,
    described,
    returning,
)


def each_of(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


@pytest.fixture(autouse=True)
def no_warning_yet():
    values._warn.cache_clear()


async def on_each_leg(annotation, value, how="step"):
    seen = []

    @interactive
    async def handler(flow: Flow):
        seen.append(await getattr(flow, how)("make", returning(annotation, value)))
        await flow.confirm("sure", "Sure?")

    await run(handler, {"sure": True})
    return seen


@each_of(EXACT)
@pytest.mark.parametrize("how", ["step", "ensure", "remember"])
async def test_every_leg_gets_the_value_that_was_made(case, how, caplog):
    made = described(case[1])
    assert ([described(each) for each in await on_each_leg(*case, how)], caplog.messages) == ([made] * 2, [])


@each_of(EXACT)
async def test_a_retry_after_a_crash_gets_the_value_that_was_made(case):
    @interactive(resume=True)
    async def handler(flow: Flow):
        value = await flow.ensure("make", returning(*case))
        await flow.ensure("next", returning(None, None))
        return value

    assert {described(result) async for _, result in crashes(handler, {})} == {described(case[1])}


_KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.dates() | st.uuids()
_LEAVES = st.one_of(
    _KEYS,
    st.floats(),
    st.decimals(),
    st.timedeltas(),
    st.times(),
    st.datetimes(timezones=st.none() | st.just(BERLIN)).map(lambda at: at.replace(fold=0)),
    st.sets(_KEYS, max_size=1),
    st.builds(Price, cents=st.integers()),
    st.builds(Charged) | st.builds(Refunded) | st.builds(Blob) | st.builds(Taxed) | st.builds(Fee),
)
_VALUES = st.recursive(
    _LEAVES,
    lambda parts: st.lists(parts) | st.tuples(parts) | st.dictionaries(_KEYS, parts) | st.builds(Size, parts),
    max_leaves=8,
)


@given(_VALUES)
def test_any_value_of_known_classes_comes_back_as_it_was(value):
    codec = codec_for(tuple[Any, Price | Charged | Refunded | Blob | Taxed | Fee | Point | Size | None])
    assert described(codec.load(codec.dump((value, None)))[0]) == described(value)


def test_a_value_that_json_keeps_has_no_exact_form():
    assert codec_for(dict[str, Charged]).dump({"a": Charged(cents=1)}) == '[{"a":{"cents":1}}]'


def test_an_exact_form_follows_the_json_that_older_workers_read():
    assert codec_for(datetime).dump(NOON).splitlines()[0] == '["2027-03-27T12:00:00+01:00"]'


def test_a_union_is_read_alike_by_a_worker_that_met_it_in_another_order():
    codec_for(Refunded | Charged | bool)
    text = codec_for(Charged | Refunded | bool).dump(Refunded(cents=1))
    assert values.Codec(Charged | Refunded | bool).load(text) == Refunded(cents=1)


class Patch(BaseModel):
    name: str | None = None
    floor: int = 0


async def test_a_model_still_knows_which_fields_were_set():
    assert [each.model_dump(exclude_unset=True) for each in await on_each_leg(Patch, Patch(floor=0))] == [
        {"floor": 0}
    ] * 2


class Dated(BaseModel):
    at: datetime
    _day: int = 0

    @model_validator(mode="after")
    def _note(self):
        self._day = self.at.day
        return self


@dataclasses.dataclass
class Stay:
    at: datetime

    def __post_init__(self):
        self._day = self.at.day


@pytest.mark.parametrize("kind", [Dated, Stay])
async def test_an_exact_form_keeps_what_a_class_derived_from_its_fields(kind):
    assert [each._day for each in await on_each_leg(kind, kind(at=NOON))] == [27, 27]


class Account(BaseModel):
    name: str
    password: str = Field("", exclude=True)


@pydantic.dataclasses.dataclass
class Session:
    at: datetime
    lock: Any = Field(None, exclude=True)


@pydantic.dataclasses.dataclass
class Pin:
    digits: str = Field(exclude=True)


class Queue(deque):
    pass


class Cached(BaseModel):
    at: datetime | None
    _cache: Any = None

    def holding(self, cache):
        self._cache = cache
        return self


class Premium(Price):
    perks: str


class Moment(datetime):
    pass


class Name(str):
    pass


class Level(enum.IntEnum):
    HIGH = 2


LOSSES = {
    "an excluded field": (Account, Account(name="a", password="hunter2"), Account(name="a"), "Account"),
    "an excluded field of a dataclass": (Session, Session(NOON, threading.Lock()), Session(NOON), "Session"),
    "an excluded field under Any": (Any, Account(name="a", password="hunter2"), {"name": "a"}, "Account"),
    "an alias under Any": (Any, Open(promoCode="a"), {"promoCode": "a"}, "Open"),
    "a subclass of deque": (Any, Queue([1]), deque([1]), "Queue"),
    "a private attribute": (Cached, Cached(at=None).holding("hunter2"), Cached(at=None), "Cached"),
    "a pattern beside a zone": (Cached, Cached(at=NOON).holding(re.compile("a")), Cached(at=NOON), "Cached"),
    "a subclass": (Price, Premium(cents=5, perks="hunter2"), Price(cents=5), "Premium"),
    "a subclass of datetime": (datetime, Moment(2027, 1, 2), datetime(2027, 1, 2), "Moment"),
    "a subclass of str": (str, Name("a"), "a", "Name"),
    "an enum under int": (int, Level.HIGH, 2, "Level"),
    "a defaultdict": (dict, defaultdict(list, a=RAW), {"a": RAW}, "defaultdict"),
    "a model under Any": (Any, Blob(data=RAW), {"data": RAW}, "Blob"),
    "a dataclass under Any": (Any, Fee(5), {"cents": 500}, "Fee"),
    "a named tuple under Any": (Any, Point(1, 2), (1, 2), "Point"),
    "an enum under Any": (Any, Colour.RED, "red", "Colour"),
}


@each_of(LOSSES)
async def test_a_loss_goes_on_with_one_warning_that_names_the_type(case, caplog):
    annotation, value, left, name = case
    seen = await on_each_leg(annotation, value) + await on_each_leg(annotation, value)
    assert [described(each) for each in seen] == [described(left)] * 4
    assert caplog.messages == [f"A result loses a part of {name}, which its annotation does not hold."]


@dataclasses.dataclass
class Row:
    day: date


CONVERSIONS = {
    "a dict under a model": (Price, {"cents": 5}, Price(cents=5)),
    "a dict among models": (list[Price], [Price(cents=1), {"cents": 5}], [Price(cents=1), Price(cents=5)]),
    "a dict with a zone": (Dated, {"at": NOON}, Dated(at=NOON)),
    "another model": (Charged, Refunded(cents=1), Charged(cents=1)),
    "models in a tuple": (list[Price], (Price(cents=5),), [Price(cents=5)]),
    "a tuple under a named tuple": (Point, (1, 2), Point(1, 2)),
    "a text in a dataclass": (Row, Row("2027-01-02"), Row(date(2027, 1, 2))),
    "a text under int": (int, "7", 7),
    "a date under str": (str, date(2027, 1, 2), "2027-01-02"),
    "a Decimal under float": (float, Decimal("1.5"), 1.5),
    "a float under Decimal": (Decimal, 1.5, Decimal("1.5")),
}


@each_of(CONVERSIONS)
async def test_a_value_of_another_type_is_converted_once_with_a_warning(case, caplog):
    annotation, value, converted = case
    assert [described(each) for each in await on_each_leg(annotation, value)] == [described(converted)] * 2
    assert ["is converted" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("part", [Taxed(cents=100), Fee(5)])
async def test_no_conversion_runs_a_validator_a_second_time(part):
    made = repr((part,))
    assert list(map(repr, await on_each_leg(list[type(part)], (part,)))) == [made] * 2


async def test_a_generator_becomes_a_list():
    assert await on_each_leg(list[Price], (Price(cents=n) for n in [5])) == [[Price(cents=5)]] * 2


@pytest.mark.parametrize("inner", [list[int], Iterable[int]])
async def test_an_iterator_inside_a_result_is_read_once(inner):
    assert [list(each["a"]) for each in await on_each_leg(dict[str, inner], {"a": iter([1, 2])})] == [[1, 2]] * 2


class Id:
    """A class that only its own schema can store, as a database's id often is."""

    def __init__(self, number):
        self.number = number

    def __eq__(self, other):
        return self.number == other.number

    @classmethod
    def __get_pydantic_core_schema__(cls, *_):
        return core_schema.json_or_python_schema(
            core_schema.no_info_after_validator_function(cls, core_schema.int_schema()),
            core_schema.is_instance_schema(cls),
            serialization=core_schema.plain_serializer_function_ser_schema(lambda id: id.number),
        )


class Matrix(Id):
    def __eq__(self, other):
        raise ValueError("The truth of a matrix is ambiguous.")


class Document(TypedDict):
    id: Id
    score: float


async def test_a_class_with_a_schema_of_its_own_comes_back_through_that(caplog):
    made = {"score": 1, "id": Id(7)}
    assert (await on_each_leg(Document, made), caplog.messages) == ([made] * 2, [])


async def test_a_class_that_cannot_be_compared_is_taken_at_its_word():
    assert [each.number for each in await on_each_leg(Matrix, Matrix(7))] == [7, 7]


class Summer(tzinfo):
    def utcoffset(self, at):
        return at and timedelta(hours=2)


class Misnamed(Summer):
    key = "Europe/Berlin"


class Login(BaseModel):
    password: str = Field(exclude=True)


(LOOP := []).append(LOOP)
REFUSALS = {
    "another type": (int, "hunter2", "does not match"),
    "a secret": (Any, [SecretStr("hunter2")], "pydantic secret"),
    "a zone with no name": (datetime, datetime(2027, 1, 2, tzinfo=Summer()), "Use zoneinfo"),
    "a zone that is not what it says": (datetime, datetime(2027, 1, 2, tzinfo=Misnamed()), "come back different"),
    "an object under Any": (dict[str, Any], {"id": Id(7)}, "of type Id,"),
    "a lock under Any": (Any, threading.Lock(), "of type lock,"),
    "a zone beside a class of its own": (tuple[Id, datetime], (Id(7), NOON), "of type Id,"),
    "a class that its validator changes": (Annotated[Id, AfterValidator(lambda id: Id(0))], Id(7), "of type Id,"),
    "an excluded field with no default": (Login, Login(password="hunter2"), "Login whose field password"),
    "the same in a dataclass": (Pin, Pin("hunter2"), "Pin whose field digits"),
    "a list that holds itself": (list, LOOP, "holds itself"),
}


@each_of(REFUSALS)
async def test_what_cannot_be_kept_is_an_error_that_names_the_cause(case, caplog):
    annotation, value, cause = case
    with pytest.raises(RuntimeError, match=f"'make' ran, but .*{cause}") as error:
        await on_each_leg(annotation, value)
    assert "hunter2" not in f"{error.value} {caplog.text}"


@pytest.mark.parametrize("later", [Charged, create_model("Price", cents=int, currency=str)])
def test_an_exact_form_is_not_read_as_a_class_that_it_does_not_fit(later):
    with pytest.raises(ValueError, match=r"no longer has|field currency"):
        codec_for(later).load(codec_for(Price).dump(Price(cents=5)))


@pytest.mark.parametrize("indent", [None, 2])
async def test_an_operators_result_passes_its_validators_once(desk, indent):
    refund = Refund(desk)

    async def pay() -> Price:
        await refund.pause("pay")

    @interactive(resume=True)
    async def handler(flow: Flow):
        price = await flow.step("pay", pay)
        await flow.confirm("sure", f"Paid {price.cents}?")
        return f"paid {price.cents}"

    refund.use(handler)
    await refund.crash()
    await refund.settle(result=json.dumps({"cents": 5}, indent=indent).encode())
    assert (await refund.retry((await refund.retry()).token, {"sure": accept(sure=True)})).text == "paid 500"


ANSWERS = {
    "cents": (Cents, 5),
    "a zone": (Annotated[datetime, AfterValidator(lambda at: at.astimezone(BERLIN))], "2027-03-27T11:00:00Z"),
    "a shifted day": (Annotated[date, AfterValidator(lambda day: day + timedelta(1))] | None, "2027-01-02"),
    "a decimal": (Annotated[Decimal, AfterValidator(lambda dollars: dollars * 100)] | None, 1.5),
    "bytes": (bytes, "text"),
    "an enum": (Colour, "red"),
    "a set": (set[Colour], ["red"]),
}


@each_of(ANSWERS)
async def test_an_answer_is_the_same_after_a_step_has_settled_it(case):
    model, seen = create_model("Form", field=(case[0], ...)), []

    @interactive
    async def handler(flow: Flow):
        seen.append(described((await flow.ask("form", "What?", model)).field))
        await flow.step("act", returning(None, None))
        await flow.confirm("sure", "Sure?")

    await run(handler, {"form": {"field": case[1]}, "sure": True})
    assert seen == [described(model(field=case[1]).field)] * 2
