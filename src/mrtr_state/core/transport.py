"""What an adapter does for the guard during one request. It forwards and looks things up, and decides nothing."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

from .protocol import Call, Handler, Json, LegEnded, NotRun

Identity = Literal["verified", "shared", "chosen"]


class Transport:
    identity: Identity = "verified"
    """Where `Call.principal` is from. A shared one may stand for many users, as a token without a subject does."""

    send: Callable[[Json], Awaitable[object]] | None = None
    """Asks by a server request, on an older session. Returns the result, or `None` if the client gave none.

    Raises `CannotAsk` if the client does not know the method.
    """

    has_guarded_worker = False
    """Whether the guard also stands where a task runs, and judges its answers there."""

    raises = False
    """Whether whoever called the guard always gets the handler's exception, to make a reply of it."""

    resumes = False
    """Whether the handler is known to have `resume=True`. `authorize` may find that out."""

    def forward(self, call: Call) -> Awaitable[Json]:
        """Send the request on, as `call` now has it. Raises `NotRun` if it certainly did not reach the handler."""
        raise NotImplementedError

    async def request(self, method: str, params: Json) -> Json:
        """Send the server a request of the guard's own, as this caller, and return its reply."""
        raise NotRun

    async def authorize(self, call: Call) -> None:
        """Run the framework's own authorization, which a replay would never reach. Raises `Refused`."""

    async def tool(self, call: Call) -> Mapping[str, Any] | None:
        return call.tool

    async def list_names(self, report: Callable[[Collection[str] | None], None]) -> None:
        """Report the names of the server's tools and prompts, now or later. `None` asks for another try."""

    async def for_call(self, call: Call) -> "Transport":
        """The view of the call that made a task, during a later request about that task."""
        return self

    async def notify(self, method: str, params: Json) -> None:
        """Send the client a notification about this request, if there is a way."""

    def watching_for_hang_up(self) -> AbstractContextManager[object]:
        """Around a long wait, for a transport whose requests are not cancelled when their client leaves."""
        return nullcontext()

    def has_hung_up(self) -> bool:
        return False

    def shield(self) -> AbstractContextManager[object]:
        """Keeps off a framework that cancels again at every await."""
        return nullcontext()

    def words_of(self, error: Exception) -> str:
        """As much of a handler's exception as the framework is sure to show a caller."""
        return ""

    def leave(self, reply: Json, cause: Exception | None) -> object:
        """Return or raise whatever takes an `@interactive` handler quietly out through the framework."""
        raise LegEnded from cause


class FunctionTransport(Transport):
    """For `Guard.handle`, where the server is one function."""

    raises = True

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    def forward(self, call: Call) -> Awaitable[Json]:
        return self._handler(call)
