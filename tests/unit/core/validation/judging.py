"""Requests of each kind, and what validation makes of one answer."""

from examples.rig.wire import accept
from mrtr_state import validate_responses
from tests.desk import form

AGAIN, ABSENT = object(), object()
TITLED = [{"const": "b", "title": "Basalt"}, {"const": "c", "title": "Cinder"}]
SAMPLE = {"method": "sampling/createMessage", "params": {"messages": [], "maxTokens": 1}}
ROOTS = {"method": "roots/list"}
LINK = {"method": "elicitation/create", "params": {"mode": "url", "message": "Go", "url": "https://example.com"}}


def clean(request, response, **options):
    answers, reasons = validate_responses({"q": request}, {"q": response, "other": accept()}, **options)
    assert [*answers, *reasons] == ["q"]
    return answers.get("q")


def field(schema, value, argument=None, **root):
    input_schema = argument and {"type": "object", "properties": {"x": argument, "y": {}}, "required": ["y"], **root}
    answer = clean(form({"type": "object", "properties": {"x": schema}}), accept(x=value), input_schema=input_schema)
    return answer["content"].get("x", ABSENT) if answer else AGAIN
