import json
from pathlib import Path

import pytest

from examples.rig.wire import accept
from mrtr_state import validate_responses
from mrtr_state.core.protocol.call import missing_capabilities
from mrtr_state.core.validation.answers import with_reason
from tests.desk import form, nested
from tests.unit.core.validation.judging import ABSENT, AGAIN, LINK, ROOTS, SAMPLE, TITLED, clean, field

CASES = json.loads(Path(__file__).with_name("answers.json").read_text())["cases"]
TEXT = {"type": "text", "text": "hi"}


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


def test_a_required_field_cannot_be_skipped():
    assert clean(form(), accept(room=None)) is None
    assert clean(form(), accept(room="")) is None


def test_a_whole_float_is_an_integer_in_any_spelling():
    assert repr(field({"type": ["integer", "null"]}, 6.0)) == "6"
    assert repr(field({"enum": [6]}, 6.0)) == "6"


def test_a_reason_names_the_broken_rule_without_quoting_the_answer():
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


def test_the_answer_to_a_link_loses_its_content():
    assert clean(LINK, accept(paid=True)) == {"action": "accept"}


def test_the_answer_to_a_link_needs_a_known_action():
    assert clean(LINK, {"action": "paid"}) is None


def test_a_sampling_result_is_checked_for_its_shape():
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": None}}
    for content in (TEXT, [TEXT, use], {"type": "image", "data": "", "mimeType": "image/png"}):
        result = {"role": "assistant", "model": "m", "content": content}
        assert clean(SAMPLE, result | {"admin": True}) == result
    for bad in ({"role": "system"}, {"model": 1}, {"content": "hi"}, {"content": TEXT | {"text": "\ud800"}}):
        assert clean(SAMPLE, {"role": "assistant", "model": "m", "content": TEXT} | bad) is None


def test_a_roots_result_is_checked_for_its_shape():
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


@pytest.mark.parametrize("request_", [{"method": "roots/list"}, {"method": "sampling/createMessage", "params": {}}])
def test_only_a_person_is_told_why_a_question_comes_again(request_):
    assert with_reason(request_, "No answer came.") == request_


def test_a_form_takes_back_the_default_that_it_offered():
    local = {"type": "string", "format": "date-time", "default": "2027-01-05T09:00:00"}
    values = ["2027-01-05T09:00:00", "2027-01-06T10:00:00", "2027-01-06T10:00:00Z"]
    assert [field(local, value) for value in (*values, "soon")] == [*values, AGAIN]
    assert [field({"type": "integer", "minimum": 5, "default": 1}, n) for n in (1, 2, True)] == [1, AGAIN, AGAIN]
    assert field({"type": "integer", "default": 9}, 9, {"maximum": 8}) is AGAIN


def test_an_empty_list_is_not_given_unless_the_field_takes_it():
    assert (field({"type": "array", "minItems": 1}, []), field({"type": "array"}, [])) == (ABSENT, [])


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


def test_a_skipped_field_is_dropped_beside_a_choice_with_nothing_ticked():
    ticks = {"type": "array", "items": {"enum": ["tea"]}, "default": ["tea"]}
    schema = {"type": "object", "properties": {"drinks": ticks, "guests": {"type": "integer"}}}
    assert clean(form(schema), accept(drinks=[], guests=None))["content"] == {"drinks": []}


def test_a_default_is_trusted_after_a_field_that_has_none():
    schema = {"type": "object", "properties": {"name": {"type": "string"}, "size": {"minimum": 1, "default": 0}}}
    assert clean(form(schema), accept(name="Ann", size=0))["content"] == {"name": "Ann", "size": 0}


def test_an_argument_keeps_each_rule_that_it_refers_to_beside_one_that_it_names_twice():
    rules = {"small": {"maximum": 9}, "whole": {"type": "integer"}}
    argument = {"allOf": [{"$ref": f"#/$defs/{name}"} for name in ("whole", "whole", "small", "whole", "whole")]}
    assert [field({"type": "integer"}, value, argument, **{"$defs": rules}) for value in (9, 10)] == [9, AGAIN]
