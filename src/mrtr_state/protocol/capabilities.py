"""Which questions a client declared that it can answer."""

from collections.abc import Mapping
from typing import Any

from .jsontext import Json


def missing_capabilities(requests: Json, declared: Mapping[str, Any] | None) -> Json:
    """What `requests` need and the client lacks, in the shape of client capabilities."""
    missing: Json = {}
    if declared is None:
        return missing
    for request in requests.values():
        name, features = _needs(request)
        offered = declared.get(name)
        if name == "elicitation" and isinstance(offered, Mapping) and offered.get("url") is None:
            offered = {"form": {}}  # A bare `elicitation: {}` means forms.
        if not isinstance(offered, Mapping) or any(offered.get(feature) is None for feature in features):
            missing.setdefault(name, {}).update({feature: {} for feature in features})
    return missing


def _needs(request: Json) -> tuple[str, list[str]]:
    params = request.get("params") or {}
    if request["method"] == "elicitation/create":
        return "elicitation", ["url" if params.get("mode") == "url" else "form"]
    if request["method"] == "sampling/createMessage":
        return "sampling", ["tools"] if params.get("tools") or params.get("toolChoice") else []
    return "roots", []
