"""Answers checked against their questions, and the questions to ask again."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..protocol import InvalidAnswer, Json
from .forms import clean_form
from .schemas import BadQuestion, compiled

ELICIT = "elicitation/create"
SAMPLE = "sampling/createMessage"
ROOTS = "roots/list"


class Validated(NamedTuple):
    answers: Json
    """Clean answers, by key."""
    reasons: dict[str, str]
    """Why each other question must be asked again. A reason never repeats the answer."""


def validate_responses(
    requests: Mapping[str, Any], responses: object, *, input_schema: Mapping[str, Any] | None = None
) -> Validated:
    """Check `inputResponses` against `inputRequests`, both as wire dicts.

    A form field with the name and type of an argument in `input_schema` must meet that argument's rules too.
    `responses` can be anything. Raises `ValueError` if a request or a schema is malformed.
    """
    check_questions(requests)
    return validate(requests, responses, input_schema, ())


def check_questions(requests: object) -> None:
    """Raise `BadQuestion` unless answers to these can be judged."""
    if not isinstance(requests, Mapping):
        raise BadQuestion("inputRequests must be an object.")
    for request in requests.values():
        match request:
            case {"method": "elicitation/create", "params": {"message": str(), "mode": "url"}}:
                pass
            case {"method": "elicitation/create", "params": {"message": str(), "requestedSchema": dict(schema)}}:
                compiled(schema)
            case {"method": "sampling/createMessage", "params": dict()}:
                pass
            case {"method": "roots/list"} if isinstance(request.get("params") or {}, dict):
                pass
            case _:
                raise BadQuestion("Each of inputRequests must be a complete elicitation, sampling or roots request.")


def validate(
    requests: Mapping[str, Any], responses: object, input_schema: Mapping[str, Any] | None, given: Collection[str]
) -> Validated:
    judged = Validated({}, {})
    for key, request in requests.items():
        response = responses.get(key) if isinstance(responses, Mapping) else None
        try:
            if not isinstance(response, Mapping):
                raise InvalidAnswer("No answer came." if response is None else "The answer must be an object.")
            if request["method"] == ELICIT:
                judged.answers[key] = _elicited(request["params"], response, input_schema, given)
            else:
                judged.answers[key] = _shaped(request["method"], response)
        except InvalidAnswer as invalid:
            judged.reasons[key] = str(invalid)
    return judged


def with_reason(request: Json, reason: str) -> Json:
    """The request to send again. Only a person can use the reason."""
    if request["method"] != ELICIT:
        return request
    message = f"{request['params']['message']}\n\nPlease answer again. {reason}"
    return {**request, "params": {**request["params"], "message": message}}


def is_refusal(answer: Json) -> bool:
    return answer.get("action") in ("decline", "cancel")


def _elicited(
    params: Json, response: Mapping[str, Any], input_schema: Mapping[str, Any] | None, given: Collection[str]
) -> Json:
    action = response.get("action")
    if action not in ("accept", "decline", "cancel"):
        raise InvalidAnswer("The action must be accept, decline or cancel.")
    if action != "accept" or params.get("mode") == "url":
        return {"action": action}
    content = clean_form(params["requestedSchema"], response.get("content"), input_schema, given)
    return {"action": action, "content": content}


def _shaped(method: str, response: Mapping[str, Any]) -> Json:
    from .results import Roots, Sample  # pydantic is slow to import, and `wrap` seldom needs it.

    shape = Sample if method == SAMPLE else Roots
    try:
        # The way through JSON text rejects lone surrogates, NaN and deep nesting, wherever they are.
        result = shape.model_validate_json(json.dumps(response, allow_nan=False))
    except (ValueError, TypeError, RecursionError):
        raise InvalidAnswer(f"The answer is not a result of {method}.") from None
    return result.model_dump(by_alias=True, exclude_none=True)
