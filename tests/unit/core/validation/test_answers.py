import json
from pathlib import Path

import pytest

from examples.rig.wire import accept
from mrtr_state import validate_responses
from mrtr_state.protocol.capabilities import missing_capabilities
from mrtr_state.validation import schemas
from mrtr_state.validation.answers import with_reason
from tests.desk import form, nested

CASES = json.loads(Path(__file__).with_name("answers.json").read_text())["cases"]
AGAIN, ABSENT = object(), object()
TITLED = [{"const": "b", "title": "Basalt"}, {"const": "c", "title": "Cinder"}]
SAMPLE = {"method": "sampling/createMessage", "params": {"messages": [], "maxTokens": 1}}
ROOTS = {"method": "roots/list"}
LINK = {"method": "elicitation/create", "params": {"mode": "url", "message": "Go", "url": "https://example.com"}}
TEXT = {"type": "text", "text": "hi"}


def clean(request, response, **options):
    answers, reasons = validate_responses({"q": request}, {"q": response, "other": accept()}, **options)
    assert [*answers, *reasons] == ["q"]
    return answers.get("q")


def field(schema, value, argument=None, **root):
    input_schema = argument and {"type": "object", "properties": {"x": argument, "y": {}}, "required": ["y"], **root}
    answer = clean(form({"type": "object", "properties": {"x": schema}}), accept(x=value), input_schema=input_schema)
    return answer["content"].get("x", ABSENT) if answer else AGAIN


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["case"])
def test_answers_that_real_clients_send(case):
    answer = clean(form(case["requestedSchema"]), case["response"], input_schema=case.get("inputSchema"))
    assert json.dumps(answer) == json.dumps(case["clean"])


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "boolean"}, [True, False], [1, 0, "true", [True]]),
        ({"type": "integer", "minimum": 1}, [1, 10**30], [0, "3", True, 1.5, float("inf"), float("nan")]),
        ({"type": "number"}, [1, 1.5, 6.0], ["1", False, float("nan"), {}]),
        ({"type": "string", "maxLength": 2}, ["", "é😀"], ["abc", 1, "\ud800", ["a"]]),
        ({"type": "string", "format": "email"}, ["a@example.com"], ["a", "a@example.com\n"]),
        ({"type": "string", "format": "uri"}, ["https://example.com/"], ["example.com", "http://a b"]),
        ({"type": "string", "format": "date"}, ["2028-02-29"], ["2027-02-29", "2027-1-1", " 2027-01-01"]),
        ({"type": "string", "format": "date-time"}, ["2027-03-04T10:00:00+01:00"], ["2027-03-04T10:00:00"]),
        ({"type": "string", "enum": ["b"]}, ["b"], ["B", " b", ["b"]]),
        ({"type": "string", "enum": ["b"], "enumNames": ["Basalt"]}, ["b"], ["Basalt"]),
        ({"type": "string", "oneOf": TITLED}, ["c"], ["Cinder"]),
        ({"type": "array", "items": {"type": "string", "enum": ["b", "c"]}}, [[], ["c", "b"]], ["b", ["d"], [["b"]]]),
        ({"type": "array", "minItems": 2, "items": {"anyOf": TITLED}}, [["b", "c"]], [["b", "b"], ["Basalt", "c"]]),
        ({"type": "array", "items": {"type": "string"}}, [["a", "a"]], [["\ud800"], [None]]),
        (True, ["a", ["a"]], [{"a": 1}, nested(5000)]),
    ],
)
def test_each_kind_of_field_is_strict(schema, good, bad):
    assert [repr(field(schema, value)) for value in good] == [repr(value) for value in good]
    assert [field(schema, value) for value in bad] == [AGAIN] * len(bad)


@pytest.mark.parametrize(
    ("schema", "null", "empty"),
    [
        ({"type": "boolean"}, ABSENT, ABSENT),
        ({"type": "string"}, ABSENT, ""),
        ({"type": "string", "minLength": 1}, ABSENT, ABSENT),
        ({"type": "string", "enum": ["a"]}, ABSENT, ABSENT),
        ({"type": "array"}, ABSENT, ABSENT),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, None, ABSENT),
    ],
)
def test_a_skipped_field_is_absent_unless_its_schema_takes_the_value(schema, null, empty):
    assert (field(schema, None), field(schema, "")) == (null, empty)


def test_a_required_field_cannot_be_skipped_and_a_whole_float_is_an_integer_in_any_spelling():
    assert clean(form(), accept(room=None)) is clean(form(), accept(room="")) is None
    assert repr(field({"type": ["integer", "null"]}, 6.0)) == repr(field({"enum": [6]}, 6.0)) == "6"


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


def test_a_reason_names_the_field_and_the_rule_but_not_the_answer():
    def reason(schema):
        return validate_responses({"q": form({"properties": {"x": schema}})}, {"q": accept(x="SECRET")}).reasons["q"]

    assert reason({"maxLength": 2}) == "x: the value is longer than 2 characters."
    assert reason({"anyOf": [{"maxLength": 2}, {"type": "null"}]}) == reason({"maxLength": 2})
    assert reason({"oneOf": TITLED}) == "x: the value is not one of the options."
    assert reason({"anyOf": [False, False]}).startswith("x: ")


@pytest.mark.parametrize(
    "response", [None, "accept", [], {}, {"action": ["accept"]}, {"action": "accept", "content": []}]
)
def test_what_is_no_answer_is_asked_again(response):
    assert clean(form({"properties": {}}), response) is clean(SAMPLE, response) is clean(ROOTS, response) is None


def test_a_link_has_an_action_and_no_content():
    assert clean(LINK, accept(paid=True)) == {"action": "accept"}
    assert clean(LINK, {"action": "paid"}) is None


def test_sampling_and_roots_results_are_checked_for_their_shape():
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": None}}
    for content in (TEXT, [TEXT, use], {"type": "image", "data": "", "mimeType": "image/png"}):
        result = {"role": "assistant", "model": "m", "content": content}
        assert clean(SAMPLE, result | {"admin": True}) == result
    for bad in ({"role": "system"}, {"model": 1}, {"content": "hi"}, {"content": TEXT | {"text": "\ud800"}}):
        assert clean(SAMPLE, {"role": "assistant", "model": "m", "content": TEXT} | bad) is None
    assert clean(ROOTS, {"roots": [{"uri": "file:///a", "x": 1}]}) == {"roots": [{"uri": "file:///a"}]}
    for roots in (None, ["file:///a"], [{"uri": "https://example.com"}], nested(5000)):
        assert clean(ROOTS, {"roots": roots}) is None


@pytest.mark.parametrize(
    ("request_", "declared", "missing"),
    [
        (form(), {"elicitation": {}}, {}),
        (form(), {"elicitation": {"form": {}, "url": {}}}, {}),
        (form(), {"elicitation": {"url": {}}}, {"elicitation": {"form": {}}}),
        (form(), {"elicitation": True}, {"elicitation": {"form": {}}}),
        (LINK, {"elicitation": {}}, {"elicitation": {"url": {}}}),
        (LINK, {"elicitation": {"url": {}}}, {}),
        (SAMPLE, {"sampling": {}}, {}),
        (SAMPLE, {}, {"sampling": {}}),
        (SAMPLE | {"params": {"tools": [{}]}}, {"sampling": {}}, {"sampling": {"tools": {}}}),
        (SAMPLE | {"params": {"toolChoice": {"mode": "auto"}}}, {"sampling": {}}, {"sampling": {"tools": {}}}),
        (ROOTS, {"sampling": {}}, {"roots": {}}),
        (ROOTS, None, {}),
    ],
)
def test_what_a_question_needs_of_the_client(request_, declared, missing):
    assert missing_capabilities({"q": request_}, declared) == missing


@pytest.mark.parametrize("argument", [{"anyOf": 8}, {"$ref": 1}, {"type": [[]]}, {"enum": 1}, {"$ref": "#/nowhere"}])
def test_a_malformed_input_schema_is_a_value_error(argument):
    with pytest.raises(ValueError, match="not valid JSON Schema"):
        clean(form({"properties": {"n": {}}}), accept(n=1), input_schema={"properties": {"n": argument}})


@pytest.mark.parametrize("request_", [{"method": "roots/list"}, {"method": "sampling/createMessage", "params": {}}])
def test_only_a_person_is_told_why_a_question_comes_again(request_):
    assert with_reason(request_, "No answer came.") == request_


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


def test_references_by_the_tools_own_id_and_in_a_circle_hold():
    root = {"$id": "https://example.com/t", "$defs": {"n": {"maximum": 8, "items": {"$ref": "#/$defs/n"}}}}
    assert [field(INTEGER, n, {"$ref": "https://example.com/t#/$defs/n"}, **root) for n in (8, 9)] == [8, AGAIN]


def test_a_form_takes_back_the_default_that_it_offered():
    local = {"type": "string", "format": "date-time", "default": "2027-01-05T09:00:00"}
    values = ["2027-01-05T09:00:00", "2027-01-06T10:00:00", "2027-01-06T10:00:00Z"]
    assert [field(local, value) for value in (*values, "soon")] == [*values, AGAIN]
    assert [field({"type": "integer", "minimum": 5, "default": 1}, n) for n in (1, 2, True)] == [1, AGAIN, AGAIN]
    assert field({"type": "integer", "default": 9}, 9, {"maximum": 8}) is AGAIN


def test_an_empty_list_is_not_given_unless_the_field_takes_it():
    assert (field({"type": "array", "minItems": 1}, []), field({"type": "array"}, [])) == (ABSENT, [])


def test_the_schemas_that_stay_compiled_are_bounded_in_bytes():
    for number in range(30):
        clean(form({"properties": {"x": {"enum": [f"{number} {each}" for each in range(2000)]}}}), accept())
    assert schemas._large.cache_info().currsize == 4


def test_a_huge_wrong_choice_among_many_gets_a_reason_without_details():
    options = form({"properties": {"c": {"oneOf": [{"const": str(number)} for number in range(1000)]}}})
    assert validate_responses({"q": options}, {"q": accept(c="x" * 9999)}).reasons == {
        "q": "The answer does not fit the form."
    }


def test_a_sampling_result_keeps_every_field_of_the_protocol():
    link = {"type": "resource_link", "uri": "file:///a", "name": "a"}
    blocks = [
        {"type": "text", "text": "t", "annotations": {"priority": 1}, "_meta": {"a": 1}},
        {"type": "tool_result", "toolUseId": "1", "content": [link], "structuredContent": {"a": 1}},
    ]
    result = {"role": "user", "model": "m", "content": blocks, "_meta": {"b": 2}}
    assert clean({"method": "sampling/createMessage", "params": {}}, result) == result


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


def test_a_reference_that_leads_through_a_list_has_no_known_type_and_still_holds():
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


def test_nan_is_no_part_of_a_sampling_result():
    block = {"type": "tool_use", "id": "1", "name": "n", "input": {"x": float("nan")}}
    assert clean(SAMPLE, {"role": "user", "model": "m", "content": block}) is None


@pytest.mark.parametrize(
    ("request_", "response", "reason"),
    [
        (form(), None, "No answer came."),
        (form(), [], "The answer must be an object."),
        (form(), {"action": "Accept"}, "The action must be accept, decline or cancel."),
        (form(), {"action": "accept", "content": 1}, "The content must be an object."),
        (form(), accept(), '"room" is a required property.'),
        (form(), accept(room={}), "room: a form holds only valid text, finite numbers, booleans and lists of text."),
        (ROOTS, {}, "The answer is not a result of roots/list."),
    ],
)
def test_what_the_user_is_told(request_, response, reason):
    assert validate_responses({"q": request_}, {"q": response}).reasons == {"q": reason}


@pytest.mark.parametrize("title", ["\ud800", 5])
def test_a_malformed_label_makes_a_malformed_question(title):
    with pytest.raises(ValueError, match="not valid JSON Schema"):
        field({"oneOf": [{"const": "a", "title": title}]}, "a")


def test_a_reference_into_a_list_of_options_holds():
    request = form({"properties": {"x": {"oneOf": TITLED}, "y": {"$ref": "#/properties/x/oneOf/0"}}})
    assert [clean(request, accept(y=value)) for value in "bc"] == [accept(y="b"), None]
