"""The one way into a guard for an adapter. Each protected server has its own."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from ..gate import codes
from ..gate.selection import Selection
from ..policy import is_gated
from ..protocol import Call, Handler, InvalidState, Json, Refused, outcomes, replace
from ..telemetry import OTHER, Observation, log, method_label
from ..tokens import digest, text_digest
from .admission import WrongCode
from .bridge import Bridge
from .config import Config, Site
from .host import Host
from .leg import Leg
from .shaping import for_caller

Refresh = Callable[[Call, bytes, str, Host], Awaitable[Json | None]]
"""The reply to give in place of a task's old handle, by its flow and its id. `None` if that record has changed."""


class Entrance:
    def __init__(self, site: Site) -> None:
        self.site = site
        site.names.update(site.config.policies)
        fixed = site.config.fixed_policies
        self._selections = [policy.confirm for policy in fixed if isinstance(policy.confirm, Selection)]
        self.wants_names = bool(site.config.policies) or any(each.patterns for each in self._selections)
        """Whether `compare_names` is still to be called."""
        self.amends_tools = callable(site.config.policy) or any(map(is_gated, fixed))
        """Whether a reply to `tools/list` must go through `amended`."""

    async def serve(self, call: Call, handler: Handler, host: Host, refresh: Refresh | None = None) -> Json:
        """Take one leg through the guard. What the handler raises is raised here."""
        observation = Observation()
        bridge = Bridge(host.send, self.site.config.ttl) if host.send else None
        try:
            reply, observation.replayed = await self._reply(Leg(self.site, handler, host, bridge), call, refresh)
            observation.outcome = outcomes.label(reply)
            return reply
        except asyncio.CancelledError:
            observation.outcome = "cancelled"
            if bridge:
                bridge.hang_up()
            raise
        finally:
            observation.end(call.method, self._label(call), call.protocol_version)

    def compare_names(self, names: Collection[str]) -> None:
        """Take note of the server's tools and prompts, and report each policy that matches none."""
        self.wants_names = False
        for name in names:
            self.site.learn(name)
        for name in self.site.config.policies:
            if name not in names:
                log.error("The policy for %r applies to nothing: no tool or prompt has that name. Correct it.", name)
        for pattern in (pattern for each in self._selections for pattern in each.unmatched(names)):
            known = ", ".join(map(repr, sorted(names)[:50]))
            log.error("--confirm %r matches no tool, so it protects nothing. The server has: %s.", pattern, known)

    def amended(self, listing: Call, reply: Json) -> Json:
        """A reply to `tools/list`, with the argument for a code on each tool that can get one."""

        def shown(tool: Any) -> Any:
            with contextlib.suppress(Exception):  # A policy's function may expect arguments, and a listing has none.
                call = replace(listing, method="tools/call", name=tool["name"], tool=tool)
                return codes.listed(call, self.site.config.policy_for(call))
            return tool

        if not isinstance(tools := reply.get("result", {}).get("tools"), list):
            return reply
        return {"result": {**reply["result"], "tools": list(map(shown, tools))}}

    async def _reply(self, leg: Leg, sent: Call, refresh: Refresh | None) -> tuple[Json, bool]:
        call = sent
        try:
            for _ in range(2):
                admitted, ending = await leg.serve(sent)
                call = admitted.call
                if isinstance(ending.error, Refused):
                    raise ending.error
                if not (refresh and ending.replayed and ending.reply and outcomes.is_task(ending.reply)):
                    break
                assert admitted.attempt
                if now := await refresh(call, admitted.attempt.flow, ending.reply["result"]["taskId"], leg.host):
                    ending = replace(ending, reply=now)
                    break
            else:
                raise Refused("in_progress")
        except InvalidState as invalid:
            method = method_label(call.method)
            log.warning("Refused a requestState for %s %s: %s.", method, self._label(call), invalid.cause)
            if isinstance(invalid, WrongCode):
                return for_caller(call, outcomes.failure(call, codes.WRONG, reason="invalid_request_state")), False
            return outcomes.invalid_state(invalid), False
        except Refused as refused:
            return for_caller(call, outcomes.refusal(call, refused)), False
        if ending.error:
            raise ending.error
        assert ending.reply
        return ending.reply if ending.untouched else for_caller(call, ending.reply, ending.replayed), ending.replayed

    def _label(self, call: Call) -> str:
        return call.name if call.name in self.site.names else OTHER


class Doors:
    """Makes a guard's entrances, and gives each its audience."""

    def __init__(self, config: Config, audience: str | None, *, own_key: bool) -> None:
        self.config, self._own_key, self._named = config, own_key, audience is not None
        self._own = None if audience is None else self._first(audience)
        self._first_server: str | None = None

    def own(self) -> Entrance:
        """For what has no name of its own: `Guard.handle`, `Guard.once` and the wire."""
        self._own = self._own or self._first("")
        return self._own

    def for_server(self, name: str | None) -> Entrance:
        """`None` is a name that cannot be relied on."""
        name = (name or "").strip()
        self._own = self._own or self._first(name)
        self._first_server = name if self._first_server is None else self._first_server
        audience, bound_to = self._own.site.audience, self._own.site.bound_to
        if not self._named and name != self._first_server:
            # Its keyed flows have their ids under the first server's name, and must not be forgotten.
            log.warning("One Guard protects two servers, so they share idempotency keys. Give each a Guard of its own.")
            bound_to = digest(audience, name)
        return Entrance(Site(self.config, audience, bound_to))

    def serving_http(self) -> None:
        if self._own_key:
            self._own_key = False
            log.warning(
                "mrtr-state made its own key, so its tokens and idempotency keys hold for this process only. "
                "For several workers, or to survive a restart, set MRTR_STATE_KEYS and MRTR_STATE_STORE."
            )

    def _first(self, audience: str) -> Entrance:
        if self.config.shared and not audience:
            raise ValueError(
                "A shared store needs an audience that is this service's own, and the same on every worker. "
                'Give the server a name, or pass Guard(audience="...").'
            )
        return Entrance(Site(self.config, audience.strip(), text_digest(audience.strip())))
