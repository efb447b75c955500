import json
from decimal import Decimal
from itertools import combinations
from types import MappingProxyType

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mrtr_state import Refused
from mrtr_state.core.protocol import jsontext
from mrtr_state.core.tokens.canonical import canonical
from tests.desk import nested

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=4),
)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, "b": {"c": 2, "d": 3}}, {"b": {"d": 3, "c": 2}, "a": 1}),
        (6, 6.0),
        (0, -0.0),
        (10**21, 1e21),
        ((1,), [1]),
        (MappingProxyType({"a": 1}), {"a": 1}),
        (jsontext.number("19.90"), 19.9),
        (jsontext.number("6.00"), 6),
    ],
)
def test_spellings_of_one_value_are_equal(one, other):
    assert canonical(one) == canonical(other)


def test_different_values_differ():
    values = [
        1,
        True,
        "1",
        1.5,
        [1],
        {"1": 1},
        None,
        float("nan"),
        float("inf"),
        0,
        False,
        "",
        [],
        {},
        "\ud800",
        "\ud801",
    ]
    values += ["\ufffd", "?", 2**53, 2**53 + 1, 2**63, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1, -(2**64), 10**5000]
    values += [["a", "b"], ["ab"], {"a": None}, 0.1]
    values += map(jsontext.number, ["0.10000000000000000001", "9007199254740993.0", "1e-99999999999999999999999"])
    assert all(canonical(one) != canonical(other) for one, other in combinations(values, 2))


@given(VALUES)
def test_a_trip_through_json_changes_nothing(value):
    assert canonical(json.loads(json.dumps(value, sort_keys=True))) == canonical(value)
    assert jsontext.loads(jsontext.dumps(value)) == value


def test_nesting_stops_at_128_levels():
    assert canonical(nested(128))
    with pytest.raises(Refused, match="128 levels"):
        canonical(nested(129))
    with pytest.raises(Refused):
        canonical({"a": {"b": nested(127)}})


@pytest.mark.parametrize("value", [b"bytes", Decimal(1), {1: 1}, {1, 2}])
def test_what_is_not_json_is_a_type_error(value):
    with pytest.raises(TypeError):
        canonical(value)


def test_numbers_survive_a_record():
    text = b"[19.90,1E+2,0.12345678901234567890123,123456789012345678901234567890,1.5]"
    assert jsontext.dumps(jsontext.loads(text)) == text


def test_a_lone_surrogate_survives_a_record():
    assert jsontext.loads(jsontext.dumps(["\ud800"])) == ["\ud800"]


def test_the_edges_of_a_plain_integer():
    assert canonical(-(2**63), 2**64 - 1).hex() == "92" + "d38000000000000000" + "cfffffffffffffffff"
