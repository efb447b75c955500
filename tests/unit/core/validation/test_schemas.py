"""The schemas of forms and tools, however they are spelled."""

import pytest

from examples.rig.wire import accept
from mrtr_state import validate_responses
from mrtr_state.core.validation import schemas
from tests.desk import form
from tests.unit.core.validation.judging import ABSENT, AGAIN, TITLED, clean, field


@pytest.mark.parametrize(
    ("argument", "root"),
    [
        ({"type": "number", "maximum": 8}, {}),
        ({"anyOf": [{"type": "integer", "maximum": 8}, {"type": "null"}]}, {}),
        ({"enum": [8]}, {}),
        ({"maximum": 8}, {}),
        (
            {"$ref": "#/$defs/a~1b"},
            {"$defs": {"a/b": {"type": "integer", "maximum": 8}}, "additionalProperties": False},
        ),
        (
            {"$ref": "#/definitions/n"},
            {"definitions": {"n": {"const": 8}}, "$schema": "http://json-schema.org/draft-07/schema#"},
        ),
    ],
)
def test_a_field_meets_the_rules_of_the_argument_that_it_stands_in_for(argument, root):
    assert (field({"type": "integer"}, 8, argument, **root), field({"type": "integer"}, 9, argument, **root)) == (
        8,
        AGAIN,
    )


def test_a_field_of_another_type_does_not_stand_in():
    assert field({"type": "boolean"}, True, {"type": ["string", "null"]}) is True
    assert field({"type": "string"}, "", {"type": "string", "minLength": 1}) is ABSENT


@pytest.mark.parametrize("name", ["a/b~c", "~1", "é %41#", "0"])
def test_a_fields_name_stays_text(name):
    input_schema = {"properties": {name: {"maximum": 8}}}
    request = form({"properties": {name: {"type": "integer"}}})
    assert clean(request, accept(**{name: 9}), input_schema=input_schema) is None
    assert clean(request, accept(**{name: None}), input_schema=input_schema) == accept()


def test_a_schema_that_refers_to_itself_ends():
    schema = {
        "properties": {"x": {"$ref": "#/$defs/a"}},
        "$defs": {"a": {"anyOf": [{"type": "integer"}, {"$ref": "#/$defs/a"}]}},
    }
    assert clean(form(schema), accept(x=1.0)) == accept(x=1)


def test_a_reference_to_a_file_is_not_followed(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with pytest.raises(ValueError, match="another document"):
        validate_responses({"q": form({"$ref": (tmp_path / "schema.json").as_uri()})}, {})


@pytest.mark.parametrize("argument", [{"anyOf": 8}, {"$ref": 1}, {"type": [[]]}, {"enum": 1}, {"$ref": "#/nowhere"}])
def test_a_malformed_input_schema_is_a_value_error(argument):
    with pytest.raises(ValueError, match="not valid JSON Schema"):
        clean(form({"properties": {"n": {}}}), accept(n=1), input_schema={"properties": {"n": argument}})


ODD = [{"pattern": "("}, {"$ref": "https://example.com/a"}, {"items": [{}]}, {"minimum": 0, "exclusiveMinimum": True}]
ROOTS_OF_TOOLS = [{}, {"$id": "#tool"}, {"$schema": "https://example.com/own"}, {"$defs": {"unused": {"type": 1}}}]


@pytest.mark.parametrize("odd", ODD)
@pytest.mark.parametrize("root", ROOTS_OF_TOOLS)
def test_an_odd_schema_of_another_argument_does_not_matter(odd, root):
    input_schema = {"properties": {"odd": odd, "n": {"maximum": 8}}, **root}
    answers = [clean(form({"properties": {"n": {}}}), accept(n=n), input_schema=input_schema) for n in (8, 9)]
    assert answers == [accept(n=8), None]


@pytest.mark.parametrize("odd", ODD[:2])
def test_an_argument_whose_own_rules_cannot_be_read_names_the_fix(odd):
    with pytest.raises(ValueError, match="input_schema=False"):
        field({"type": "string"}, "a", odd)


@pytest.mark.parametrize(
    ("argument", "good", "bad"),
    [
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"format": "time"}, "14:30:00", "25:00:00"),
        ({"format": "time"}, "23:59:60Z", "noon"),
        ({"format": "date-time"}, "2027-01-05 09:00", "2027-13-05T09:00:00"),
        ({"format": "duration"}, "PT1.5S", "long"),
        ({"format": "uuid"}, "0123456789abcdef" * 2, "0123"),
        ({"format": "uri"}, "https://example.com/caf\u00e9", "example.com"),
        ({"format": "email"}, "zo\u00eb@example.com", "zoe"),
        ({"format": "regex", "maxLength": 9}, r"(?P<a>.)", "x" * 10),
        ({"pattern": r"^\w+$"}, "Zo\u00eb", "a b"),
        ({"pattern": r"^\d+\Z"}, "12", "a"),
        ({"$ref": "#/properties/y"}, 1, None),
    ],
)
def test_an_answer_may_be_whatever_the_tool_takes_as_that_argument(argument, good, bad):
    assert (field({}, good, argument), field({}, bad, argument)) == (good, bad if bad is None else AGAIN)


def test_a_circular_reference_by_the_tools_own_id_holds():
    root = {"$id": "https://example.com/t", "$defs": {"n": {"maximum": 8, "items": {"$ref": "#/$defs/n"}}}}
    assert [field(INTEGER, n, {"$ref": "https://example.com/t#/$defs/n"}, **root) for n in (8, 9)] == [8, AGAIN]


def test_the_schemas_that_stay_compiled_are_bounded_in_bytes():
    for number in range(30):
        clean(form({"properties": {"x": {"enum": [f"{number} {each}" for each in range(2000)]}}}), accept())
    assert schemas._large.cache_info().currsize == 4


INTEGER = {"type": "integer"}
NAMED = {"$defs": {"a/b~c d": INTEGER, "option": {"enum": ["a"]}, "list": {"anyOf": [INTEGER]}}}
SPELLINGS = [{word: [INTEGER]} for word in ("anyOf", "oneOf", "allOf")]
SPELLINGS += [{"const": 6}, {"anyOf": [INTEGER, False]}, {"$ref": "#/$defs/a~1b~0c%20d"}]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_type_is_found_however_the_schema_spells_it(spelling):
    integer, text = (form({"properties": {"x": schema}, **NAMED}) for schema in (spelling, {"type": "string"}))
    assert repr(clean(integer, accept(x=6.0))) == repr(accept(x=6))
    assert clean(integer, accept(x=6), input_schema={"properties": {"x": {"type": "string"}}}) == accept(x=6)
    assert clean(text, accept(x="a"), input_schema={"properties": {"x": spelling}, **NAMED}) == accept(x="a")


def test_a_reference_that_leads_through_a_list_holds_without_a_known_type():
    request = form({"properties": {"x": {"$ref": "#/$defs/list/anyOf/0"}}, **NAMED})
    assert [clean(request, accept(x=value)) for value in (6.0, "6")] == [accept(x=6), None]


@pytest.mark.parametrize("items", [{"enum": ["a"]}, {"$ref": "#/$defs/option"}])
def test_an_option_counts_once_however_the_schema_spells_it(items):
    request = form({"properties": {"x": {"type": "array", "items": items}}, **NAMED})
    assert clean(request, accept(x=["a", "a"])) == accept(x=["a"])


@pytest.mark.parametrize("nullable", [{"type": ["string", "null"]}, {"enum": ["a", None]}])
def test_that_both_may_be_null_does_not_make_two_types_the_same(nullable):
    assert field(nullable, "a", {"type": ["integer", "null"]}) == field(nullable, "a", {"enum": [1, None]}) == "a"


def test_an_argument_whose_type_is_behind_an_anchor_keeps_its_rules():
    assert field(INTEGER, 9, {"$ref": "#few"}, **{"$defs": {"n": {"$anchor": "few", "maximum": 8}}}) is AGAIN


def test_a_form_or_a_tool_without_properties():
    assert clean(form({"type": "object"}), accept(x=1), input_schema={"type": "object"}) == accept()


@pytest.mark.parametrize("title", ["\ud800", 5])
def test_a_malformed_label_makes_a_malformed_question(title):
    with pytest.raises(ValueError, match="not valid JSON Schema"):
        field({"oneOf": [{"const": "a", "title": title}]}, "a")


def test_a_reference_into_a_list_of_options_holds():
    request = form({"properties": {"x": {"oneOf": TITLED}, "y": {"$ref": "#/properties/x/oneOf/0"}}})
    assert [clean(request, accept(y=value)) for value in "bc"] == [accept(y="b"), None]
