"""The one router. It says which messages are guarded, and serves those. Each protected server has its own."""

import contextlib
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from .core import leg
from .core.config import Config
from .core.protocol import ASKING_METHODS, Call, Json, Refused, outcomes, replace
from .core.replies import in_place_of_a_task
from .core.request import Extension
from .core.telemetry import log
from .core.transport import Transport
from .gate.extension import Gate
from .tasks.extension import Tasks
from .tasks.wire import OLDER_TASK_METHODS, TASK_METHODS, UNDECLARED, listens_undeclared, without_task_ids

if TYPE_CHECKING:
    from .approvals.approvals import Page

LISTEN = "subscriptions/listen"


class Endpoint:
    def __init__(self, config: Config, tasks: Tasks | None = None, page: "Page | None" = None) -> None:
        self.config, self.tasks = config, tasks
        self._gate = Gate(config)
        # The gate is always there: a worker whose policy has none must still know its tokens.
        self._extensions: list[Extension] = [self._gate]
        if page:
            from .approvals.extension import RequireApproval, SpendApproval

            self._extensions = [RequireApproval(page), self._gate, SpendApproval(page)]
        if tasks:
            self._extensions.insert(0, tasks)
        self._wants_names = bool(config.policies or self._gate.patterns)

    @property
    def guards_tasks(self) -> bool:
        return self.tasks is not None and self.tasks.guarded

    def guards(self, method: object) -> bool:
        """Whether a request of this method must go through `serve`."""
        if method in ASKING_METHODS:
            return True
        if method == "tools/list":
            return self._gate.may_amend_tools
        return self.guards_tasks and method in (*TASK_METHODS, *OLDER_TASK_METHODS)

    def rejection(self, method: object, params: Any) -> Json | None:
        """The error for any other request that must not pass. The server cannot judge what `passing` takes out."""
        if method == LISTEN and self.guards_tasks and listens_undeclared(params):
            return UNDECLARED
        return None

    def passing(self, method: object, params: Any) -> Any:
        """The params with which any other message may pass."""
        return without_task_ids(params) if method == LISTEN and self.guards_tasks else params

    async def serve(self, call: Call, transport: Transport) -> Json:
        """The reply. What the handler or the transport raises is raised here."""
        if self._wants_names:
            self._wants_names = False
            await transport.list_names(self.compare_names)
        if call.method in ASKING_METHODS:
            reply = await leg.serve(self.config, self._extensions, call, transport)
            return in_place_of_a_task(call, reply)
        if call.method == "tools/list":
            return await self._list_tools(call, transport)
        assert self.tasks
        return await self.tasks.serve(call, transport)

    def compare_names(self, names: Collection[str] | None) -> None:
        """Take note of the server's tools and prompts, and report each policy that matches none."""
        self._wants_names = names is None
        if names is None:
            return
        for name in names:
            self.config.learn(name)
        for name in self.config.policies:
            if name not in names:
                log.error("The policy for %r applies to nothing: no tool or prompt has that name. Correct it.", name)
        for option, pattern in self._gate.unmatched(names):
            known = ", ".join(map(repr, sorted(names)[:50]))
            text = "--%s %r matches no tool, so it protects nothing. The server has: %s."
            log.error(text, option, pattern, known)

    async def _list_tools(self, listing: Call, transport: Transport) -> Json:
        try:
            reply = await transport.forward(listing)
        except Refused as broken:
            return outcomes.error(outcomes.INTERNAL_ERROR, broken.detail)
        tools = reply.get("result", {}).get("tools")
        if not isinstance(tools, list):
            return reply
        return {"result": {**reply["result"], "tools": [self._as_listed(listing, tool) for tool in tools]}}

    def _as_listed(self, listing: Call, tool: Any) -> Any:
        with contextlib.suppress(Exception):  # A policy's function may expect arguments, and a listing has none.
            call = replace(listing, method="tools/call", name=tool["name"], tool=tool)
            policy = self.config.policy_for(call)
            for extension in self._extensions:
                call = replace(call, tool=extension.list_tools(call, policy))
            return call.tool
        return tool
