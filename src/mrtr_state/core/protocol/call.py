"""A request as the guard sees it, free of any framework, and what its client can be asked."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from .jsontext import Json

ASKING_METHODS = ("tools/call", "prompts/get", "resources/read")
VERSION = "io.modelcontextprotocol/protocolVersion"  # These two are in a request's `_meta`.
CAPABILITIES = "io.modelcontextprotocol/clientCapabilities"
MODERN = "2026-07-28"  # Versions are dates, so they compare as text.
KEY_ARGUMENT = "idempotency_key"


@dataclass(frozen=True, repr=False)
class Call:
    """One request. Only the handler and `Policy.check` see `answers`, and no callback sees `token`."""

    method: str
    name: str
    """The name of the tool or prompt, or the URI of the resource."""
    arguments: Mapping[str, Any]
    _: KW_ONLY
    principal: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    token: object = None
    """The `requestState` that the client sent."""
    answers: Any = None
    """`inputResponses`: as the client sent them on the way in, validated for the handler."""
    state: str | None = None
    """The `requestState` that the handler wrote on the last leg. The guard sets it."""
    meta: Mapping[str, Any] = field(default_factory=dict)
    tool: Mapping[str, Any] | None = None
    """The tool's entry in `tools/list`."""
    capabilities: Mapping[str, Any] | None = None
    """What the client declared. With `None`, any question may be sent."""
    protocol_version: str = MODERN
    variant: str = ""
    """Whatever else selects the handler, such as a tool's version. Tokens are bound to it."""
    wants_task: bool = False
    """Whether `params.task` asks for a task of 2025-11-25."""

    def __post_init__(self) -> None:
        fields = self.__dict__
        fields["headers"] = {name.lower(): value for name, value in self.headers.items()}
        if fields["arguments"] is None:
            fields["arguments"] = {}

    @property
    def destructive(self) -> bool:
        """By the tool's annotations. As the specification says, a tool is destructive unless they deny it."""
        return hint(self, "readOnlyHint") is not True and hint(self, "destructiveHint") is not False

    def __repr__(self) -> str:
        return f"<Call {self.method!r}>"


Handler = Callable[[Call], Awaitable[dict[str, Any]]]


def hint(call: Call, name: str) -> object:
    annotations = (call.tool or {}).get("annotations")
    return annotations.get(name) if isinstance(annotations, Mapping) else None


def is_modern(call: Call) -> bool:
    return call.protocol_version >= MODERN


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
