"""Results that JSON alone would change."""

import dataclasses
import enum
import ipaddress
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
from pydantic import AfterValidator, BaseModel, Field, RootModel, create_model, field_serializer, model_validator
from typing_extensions import TypedDict

T = TypeVar("T")
BERLIN = ZoneInfo("Europe/Berlin")
NOON = datetime(2027, 3, 27, 12, tzinfo=BERLIN)  # The clocks change that night.
RAW = b"\xff\x00raw"
Cents = Annotated[int, AfterValidator(lambda dollars: dollars * 100)]


class Price(BaseModel, frozen=True):
    cents: Cents


class Capped(BaseModel):
    cents: Annotated[int, Field(le=10), AfterValidator(lambda dollars: dollars * 100)]


class Taxed(BaseModel):
    cents: int

    @model_validator(mode="after")
    def _add_tax(self):
        self.cents += 19
        return self


class Small(BaseModel):
    cents: int

    @model_validator(mode="after")
    def _convert(self):
        assert self.cents < 100
        self.cents *= 100
        return self


class Pupil(BaseModel):
    born: datetime
    cls: str


class Stamped(BaseModel):
    stamps: list[str]

    def model_post_init(self, context):
        self.stamps.append("seen")


class Rounded(BaseModel):
    share: float

    @field_serializer("share")
    def _round(self, share):
        return round(share, 1)


class Charged(BaseModel):
    cents: int


class Refunded(BaseModel):
    cents: int


class Blob(BaseModel):
    data: bytes


class Open(BaseModel, extra="allow"):
    code: str = Field(alias="promoCode")


class Page(BaseModel, Generic[T]):
    item: T
    cents: Cents


class Node(BaseModel):
    price: Price
    children: list["Node"] = []


class Colour(enum.Enum):
    RED = "red"


class Right(enum.Flag):
    READ = 1
    WRITE = 2


class Tagged(BaseModel):
    colour: Literal[Colour.RED]
    at: datetime


@dataclasses.dataclass
class Fee:
    cents: int

    def __post_init__(self):
        self.cents *= 100


@dataclasses.dataclass(frozen=True, slots=True)
class Slot:
    at: datetime


@dataclasses.dataclass
class Total:
    at: datetime
    cents: int = dataclasses.field(init=False, default=0)

    def __post_init__(self):
        self.cents = self.at.day


@pydantic.dataclasses.dataclass
class Tip:
    cents: Cents


class Point(NamedTuple):
    x: Any
    y: int


class Size(NamedTuple):
    x: Any
    y: int


class Visit(TypedDict):
    at: datetime
    cents: Cents


class Owed(TypedDict):
    cents: int


Prices = RootModel[list[Cents]]
Twin, OtherTwin = create_model("Twin", cents=int), create_model("Twin", cents=int)

EXACT = {
    "a field's validator": (Price, Price(cents=5)),
    "a validator that refuses its own output": (Capped, Capped(cents=5)),
    "a model's validator": (Taxed, Taxed(cents=100)),
    "a model's validator that refuses its own output": (Small | None, Small(cents=5)),
    "a field named cls": (Pupil, Pupil(born=NOON, cls="4b")),
    "model_post_init": (Stamped, Stamped(stamps=[])),
    "a serializer": (Rounded, Rounded(share=0.123)),
    "an annotated int": (Cents, 500),
    "a dataclass": (Fee, Fee(5)),
    "a frozen dataclass": (Slot, Slot(NOON)),
    "a field that is no argument": (Total, Total(NOON)),
    "a pydantic dataclass": (Tip, Tip(5)),
    "a root model": (Prices, Prices([5])),
    "a typed dict": (Visit, {"cents": 500, "at": NOON}),
    "a named tuple": (Point, Point(NOON, 1)),
    "a generic model": (Page[bytes], Page[bytes](item=RAW, cents=5)),
    "a generic model with no parameter": (Page[int], Page(item=1, cents=5)),
    "a recursive model": (Node, Node(price=Price(cents=1), children=[Node(price=Price(cents=2))])),
    "extra fields": (Open, Open(promoCode="a", at=NOON)),
    "models alike": (Charged | Refunded, Refunded(cents=700)),
    "models alike in a list": (list[Charged | Refunded], [Refunded(cents=1), Charged(cents=1)]),
    "models of one name": (Twin | OtherTwin, OtherTwin(cents=1)),
    "named tuples alike": (Point | Size, Size(1, 2)),
    "a dict like a model": (Charged | dict[str, int], {"cents": 1}),
    "a typed dict like a model": (Charged | Owed, {"cents": 1}),
    "a tuple like a named one": (Point | tuple[int, int], (1, 2)),
    "a tuple like a list": (list[int] | tuple[int, ...], (1, 2)),
    "a text like a date": (date | str, "2027-01-02"),
    "a date like a text": (str | date, date(2027, 1, 2)),
    "an enum like a text": (str | Colour, Colour.RED),
    "a network like a text": (str | ipaddress.IPv4Network, ipaddress.IPv4Network("10.0.0.0/8")),
    "a literal enum": (Tagged, Tagged(colour=Colour.RED, at=NOON)),
    "flags": (int | Right, Right.READ | Right.WRITE),
    "an int under float": (float, 5),
    "bytes in a dict": (dict[str, Any], {"data": RAW}),
    "bytes in a union": (str | bytes, b"text"),
    "bytes in a model": (Blob, Blob(data=RAW)),
    "bytes as a key": (dict, {RAW: bytearray(RAW)}),
    "other keys": (dict, {1: "a", "1": "b", (1, 2): "c", None: "d"}),
    "sets": (Any, [{1}, frozenset({(1, 2)})]),
    "a set of models": (set[Price], {Price(cents=5)}),
    "a sequence": (Sequence[int], (1, 2)),
    "an iterable": (Iterable[Price], [Price(cents=5)]),
    "a deque": (deque[Price], deque([Price(cents=5)], 3)),
    "other mappings": (Any, [OrderedDict(b=1, a=2), Counter("aab")]),
    "odd floats": (tuple[Rounded, Any], (Rounded(share=float("nan")), [float("-inf"), -0.0])),
    "odd floats beside bytes": (Any, [float("nan"), float("inf"), -0.0, RAW]),
    "decimals": (Any, [Decimal("1.50"), Decimal("NaN"), Decimal("1E+3")]),
    "other numbers": (Any, [Fraction(1, 3), 1 + 2j, 10**30]),
    "other plain types": (Any, [UUID(int=7), Path("a/b"), timedelta(-1, 2, 3), pydantic.HttpUrl("https://a.example")]),
    "a lone surrogate": (str, "\ud800\n"),
    "a zone": (datetime, NOON),
    "an hour that comes twice": (datetime, datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=BERLIN)),
    "a time in a zone": (time, time(12, tzinfo=BERLIN)),
    "times under Any": (Any, [datetime(2027, 1, 2, tzinfo=UTC), datetime(2027, 1, 2, fold=1), time(1, 2)]),
}


def returning(annotation, value):
    def make(*handle):
        return value

    make.__annotations__["return"] = annotation
    return make


def described(value):
    """`==` tells neither a zone from its offset nor 1 from 1.0, and a NaN is not equal to itself."""
    return type(value), repr(value)
