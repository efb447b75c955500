"""The guard in FastMCP. Its public middleware cannot edit a request, so this joins the SDK's list underneath."""

import logging
import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from fastmcp import Context as FastMCPContext
from fastmcp.exceptions import AuthorizationError, FastMCPError, InsufficientScopeError
from fastmcp.resources.template import forward_uri
from fastmcp.server.dependencies import extract_version_spec, get_access_token
from fastmcp.server.middleware import AuthMiddleware, MiddlewareContext
from fastmcp.server.middleware.rate_limiting import RateLimitError
from fastmcp.server.providers import Provider
from fastmcp.server.providers import fastmcp_provider as mounts
from fastmcp.server.providers.addressing import parse_hashed_backend_name
from fastmcp.server.transforms import PromptsAsTools, ResourcesAsTools
from fastmcp.server.transforms.catalog import CatalogTransform
from fastmcp.tools import Tool
from fastmcp.tools.tool_transform import TransformedTool
from fastmcp.utilities.versions import VersionSpec
from mcp.server.auth.provider import AccessToken
from mcp.shared.exceptions import MCPError
from mcp_types import CallToolRequestParams, GetPromptRequestParams, ReadResourceRequestParams

from ...core.protocol import Call, Json, Refused, replace
from ...core.telemetry import log
from ...flow.decorator import resumes
from ...guard import Guard
from ..params import name_field
from .middleware import Middleware
from .no_effect import noticing
from .transport import Context, SdkTransport, as_reply, definition

_PARAMS: dict[str, Any] = {
    "tools/call": CallToolRequestParams,
    "prompts/get": GetPromptRequestParams,
    "resources/read": ReadResourceRequestParams,
}

_INNER_CALLS = (
    "%s lets one tool call others, and the guard sees only the outer call. "
    "The policies, idempotency keys and `authorize` rules of the inner ones do not apply to it."
)


class FastMCPMiddleware(Middleware):
    def low_level(self) -> Any:
        low = getattr(self.server, "_mcp_server", None)
        if not isinstance(getattr(low, "middleware", None), list):
            raise RuntimeError("This FastMCP has no `_mcp_server.middleware`. Install mrtr-state[fastmcp].")
        return low

    def install(self) -> Guard:
        guard = super().install()
        self.server.call_tool = noticing(self.server.call_tool)
        if self.endpoint.guards_tasks:
            self.server.get_tasks = partial(self._task_components, self.server.get_tasks)
        return guard

    async def _task_components(self, get_tasks: Callable[[], Awaitable[Any]]) -> Any:
        """The queue runs the functions of these, and no middleware."""
        components = await get_tasks()
        if not (components and find_spec("fastmcp_tasks")):
            return components
        from .fastmcp_worker import guarded

        return [guarded(self, each) if isinstance(each, Tool) else each for each in components]

    def stable_name(self) -> str | None:
        generated = re.fullmatch(rf"{type(self.server).__name__}-[0-9a-f]{{4}}", self.low.name)
        return None if generated else str(self.low.name)

    def access_token(self) -> AccessToken | None:
        return get_access_token()

    def never_ran(self, call: Call, error: MCPError) -> bool:
        return call.method == "tools/call" and isinstance(error, RateLimitError)  # A tool's own becomes a result.

    async def names(self) -> Collection[str]:
        for transform in self.server.transforms:
            if isinstance(transform, (CatalogTransform, PromptsAsTools, ResourcesAsTools)):
                log.warning(_INNER_CALLS, type(transform).__name__)
        # The server's own listings leave out what the current caller may not use, and there is no caller yet.
        return {
            each.name for each in (*await Provider.list_tools(self.server), *await Provider.list_prompts(self.server))
        }

    async def call_for(self, ctx: Context, call: Call) -> tuple[Call, SdkTransport]:
        target = _Target(self.server, call.method, call.name, extract_version_spec(dict(call.meta)))
        name, variant = call.name, f"version {target.version}" if target.version else ""
        if call.method == "tools/call" and parse_hashed_backend_name(name) and (tool := await target.find()):
            name, variant = tool.name, f"alias {call.name} {variant}"  # The tool's policy holds under any alias.
        return replace(call, name=name, variant=call.variant + variant), _FastMCPTransport(self, ctx, target)


class _Target(NamedTuple):
    """What a request names, as one server sees it."""

    server: Any
    method: str
    name: str
    version: str | None

    async def find(self) -> Any:
        """FastMCP applies a component's `auth=` here, by not finding it."""
        server, name, version = self.server, self.name, VersionSpec(eq=self.version) if self.version else None
        async with FastMCPContext(fastmcp=server):
            if self.method == "prompts/get":
                return await server.get_prompt(name, version)
            if self.method == "resources/read":
                return await server.get_resource(name, version) or await server.get_resource_template(name, version)
            tool = await server.get_tool(name, version)
            if tool is None and (alias := parse_hashed_backend_name(name)):
                return await server.get_tool_by_hash(*alias, **{"version": version} if version else {})
            return tool

    async def authorize(self) -> Any:
        """Pass `auth=` and each `AuthMiddleware`, down through mounted servers, and return what would run."""

        async def arrive(context: Any) -> None:
            """Getting here is the whole test."""

        if (component := await self.find()) is None:
            raise AuthorizationError
        meta = {"fastmcp": {"version": self.version}} if self.version else {}
        for middleware in self.server.middleware:
            if isinstance(middleware, AuthMiddleware):
                message = _PARAMS[self.method].model_validate({name_field(self.method): self.name, "_meta": meta})
                async with FastMCPContext(fastmcp=self.server) as context:
                    passing = MiddlewareContext(message=message, method=self.method, fastmcp_context=context)
                    await middleware(passing, arrive)
        found = component
        while isinstance(component, TransformedTool):
            component = component.parent_tool
        if name := self._name_in_mounted_server(component):
            inner = await _Target(component._server, self.method, name, component.version).authorize()
            return inner if found is component else found  # A transform may act by itself.
        return found

    def _name_in_mounted_server(self, component: object) -> str | None:
        if isinstance(component, (mounts.FastMCPProviderTool, mounts.FastMCPProviderPrompt)):
            return component._original_name
        if isinstance(component, mounts.FastMCPProviderResource):
            return component._original_uri
        if isinstance(component, mounts.FastMCPProviderResourceTemplate):
            return forward_uri(component._original_uri_template or "", component.matches(self.name) or {}, self.name)
        return None


class _FastMCPTransport(SdkTransport):
    def __init__(self, middleware: FastMCPMiddleware, ctx: Context, target: _Target) -> None:
        super().__init__(middleware, ctx)
        self._target = target

    async def authorize(self, call: Call) -> None:
        try:
            self.resumes = resumes(getattr(await self._target.authorize(), "fn", None))
        except InsufficientScopeError as error:  # The client can ask its user for exactly these.
            raise Refused("forbidden", f"That is, not without more scopes. {error}") from None
        except AuthorizationError:
            raise Refused("forbidden", "It is not permitted, or there is nothing of that name.") from None

    async def tool(self, call: Call) -> Mapping[str, Any] | None:
        tool = await self._target.find()
        return definition(tool) if tool else None

    @property
    def has_guarded_worker(self) -> bool:  # type: ignore[override]
        return getattr(self.middleware.server, "_docket", None) is not None

    async def request(self, method: str, params: Json) -> Json:
        if not find_spec("fastmcp_tasks"):
            return await super().request(method, params)
        from fastmcp_tasks import handlers  # The extension's own entry would judge this request by another's headers.

        arguments = [params["inputResponses"]] if method == "tasks/update" else []
        return await as_reply(
            getattr(handlers, method.replace("/", "_"))(self.middleware.server, params["taskId"], *arguments)
        )

    def words_of(self, error: Exception) -> str:
        return str(error) if isinstance(error, FastMCPError) else ""

    def leave(self, reply: Json, cause: Exception | None) -> object:
        if cause is None:
            return super().leave(reply, cause)
        raise FastMCPError("The flow ended without a result.", log_level=logging.DEBUG) from None
