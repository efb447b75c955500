"""The points at which a fault can strike: each call to the store, a database or a server, and each effect."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from mrtr_state.stores import StoreError

from .loop import current_process

if TYPE_CHECKING:
    from .world import World

_OF_THE_WORKER = ("dies before", "dies after", "pauses before", "pauses after")
KINDS = {
    "read": ("dies before", "pauses after", "request lost"),
    "write": (*_OF_THE_WORKER, "request lost", "answer lost", "lands late", "answer lost in an outage"),
    "server": (*_OF_THE_WORKER, "request lost", "answer lost"),
    "effect": (*_OF_THE_WORKER, "raises", "raises after"),
    "effect behind the guard": ("raises", "raises after"),
    "step": ("is refused",),
    "database": ("no connection",),
}
"""The faults that each kind of point can have."""


class Faults:
    def __init__(self, world: "World") -> None:
        self._world = world
        self._armed: list[tuple[str, str, int]] = []
        self._cut_off: dict[object, float] = {}
        self.points: list[str] = []
        """The kind of each point that was passed."""

    def arm(self, fault: str, point: str, after: int) -> None:
        """It strikes at a point of that kind, once `after` others have been passed."""
        self._armed.append((fault, point, self.points.count(point) + after))

    def stop(self) -> None:
        self._armed.clear()

    def draw(self, point: str, label: str) -> str | None:
        self.points.append(point)
        for armed in self._armed:
            fault, kind, due = armed
            if kind == point and due < self.points.count(point):
                self._armed.remove(armed)
                self._world.trouble(f"{current_process().name}: {fault} ({label})")
                return fault
        return None

    def strike(self, fault: str | None, moment: str) -> bool:
        """Stop the current process if the fault says so. It stops at its next await."""
        if fault == f"dies {moment}":
            self._world.kill(current_process())
        elif fault == f"pauses {moment}":
            current_process().freeze(self._world.lease * 1.5)
        else:
            return False
        return True

    async def around(self, fault: str | None, act: Callable[[], Awaitable[Any]]) -> Any:
        if self.strike(fault, "before"):
            await asyncio.sleep(0)
        result = await act()
        if self.strike(fault, "after"):
            await asyncio.sleep(0)
        return result

    async def trip(self, point: str, label: str, act: Callable[[], Awaitable[Any]]) -> Any:
        """A call to another process. Raises `StoreError` if it, or its answer, is lost."""
        loop, caller = asyncio.get_running_loop(), current_process()
        await asyncio.sleep(0.001)
        in_outage = point != "server" and loop.time() < self._cut_off.get(caller, 0)
        if in_outage or self._world.over:
            raise StoreError("no connection")
        fault = self.draw(point, label)
        if fault == "request lost":
            raise StoreError(fault)
        if fault == "lands late":
            loop.call_later(self._world.lease / 4, lambda: loop.create_task(act()), context=contextvars.Context())
            await asyncio.sleep(3600)
        result = await self.around(fault, act)
        if fault == "answer lost in an outage":
            self._cut_off[caller] = loop.time() + 2 * self._world.lease
        if fault and fault.startswith("answer lost"):
            raise StoreError(fault)
        return result
