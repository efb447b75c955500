"""The answer to `Flow.ask`: from a form's content into its model, and into the journal and back."""

import contextlib
import copy
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from ..core.protocol import SCALARS, InvalidAnswer, Json, jsontext
from .journal import FlowTypeError
from .values import codec_for

M = TypeVar("M", bound=BaseModel)


def validated(model: type[M], content: Json, form: Json) -> M:
    try:
        return model.model_validate_json(jsontext.dumps(content))
    except ValidationError as error:
        errors = error.errors(include_input=False)
    # A field that was skipped or left at its default, under a rule that the form could not state.
    failed = {str(each["loc"][0]): each["type"] for each in errors if each["loc"] and each["loc"][0] in content}
    if untouched := {
        name for name, rule in failed.items() if _untouched(content[name], form["properties"][name], rule)
    }:
        return validated(model, {name: value for name, value in content.items() if name not in untouched}, form)
    field = f"{errors[0]['loc'][0]}: " if errors[0]["loc"] else ""
    raise InvalidAnswer(field + errors[0]["msg"].removeprefix("Value error, "))


def _untouched(value: object, field: Json, rule: str) -> bool:
    """The default stands in for such a value. But a validator's no is a no to the default too."""
    default = field.get("default")
    return (
        value == ""
        or (value == [] and not default)
        or (value == default and rule not in ("value_error", "assertion_error"))
    )


def frozen(answer: BaseModel) -> Json:
    """Raises unless `thawed` gives the same answer back."""
    model, plain, typed, exact = type(answer), {}, {}, {}
    with contextlib.suppress(ValueError):
        for name, field in model.model_fields.items():
            value = getattr(answer, name)
            if all(type(each) in SCALARS for each in (value if type(value) is list else [value])):
                plain[name] = copy.copy(value)
            else:
                typed[name], _, exact[name] = codec_for(field.annotation).dump(value).partition("\n")
        kept: Json = {"plain": plain, "typed": typed, "set": sorted(answer.model_fields_set)}
        if any(exact.values()):
            kept["exact"] = exact
        if thawed(model, kept) == answer:
            return kept
    raise FlowTypeError(
        f"An answer to {model.__name__} would change when it is stored. Let its validators only check, "
        "and convert values or set private attributes in the handler."
    )


def thawed(model: type[M], kept: Json) -> M:
    """The model as it was judged, without running its validators again."""
    typed, exact = {}, kept.get("exact", {})
    for name, text in kept["typed"].items():
        typed[name] = codec_for(model.model_fields[name].annotation).load(f"{text}\n{exact.get(name, '')}")
    return model.model_construct(set(kept["set"]), **copy.deepcopy(kept["plain"]), **typed)
