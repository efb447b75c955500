"""What a framework adds to a `Call`."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

from ..protocol import Call, Json, LegEnded, NotRun

Identity = Literal["verified", "shared", "chosen"]


class Host:
    """An adapter's view of one request. These defaults serve `Guard.handle`."""

    identity: Identity = "verified"
    """Where `Call.principal` is from. A shared one may stand for many users, as a token without a subject does."""

    send: Callable[[Json], Awaitable[object]] | None = None
    """Asks by a server request, on an older session. Returns the result, or `None` if the client gave none.

    Raises `CannotAsk` if the client does not know the method.
    """

    judges_in_worker = False
    """Whether the guard also stands where a task runs, and judges its answers there."""

    resumes = False
    """Whether the handler is known to have `resume=True`. `admit` may find that out."""

    async def admit(self, call: Call) -> None:
        """Run the framework's own authorization, which a replay would never reach. Raises `Refused`."""

    async def tool(self, call: Call) -> Mapping[str, Any] | None:
        return call.tool

    async def request(self, method: str, params: Json) -> Json:
        """Send the server a request of the guard's own, as this caller, and return its reply."""
        raise NotRun

    async def of(self, call: Call) -> "Host":
        """The view of the call that made a task, during a later request about that task."""
        return self

    def shield(self) -> AbstractContextManager[object]:
        """Keeps off a framework that cancels again at every await."""
        return nullcontext()

    def leave(self, reply: Json, cause: Exception | None) -> object:
        """Return or raise whatever takes an `@interactive` handler quietly out through the framework."""
        raise LegEnded from cause
