"""Plays the client for an `@interactive` handler."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar, cast
from unittest.mock import Mock

from pydantic_core import to_jsonable_python

from ..core.policy import key_argument
from ..core.protocol import Call, Json, LegEnded, Refused, outcomes
from ..core.transport import FunctionTransport
from ..core.validation.answers import ROOTS, SAMPLE
from ..flow.decorator import resumes
from ..flow.values import Codec, stub_codec
from ..guard import Guard, endpoints_of

T = TypeVar("T")


class _Kept(Codec):
    """Gives a mock's result back as the object that it was."""

    masks = False

    def __init__(self) -> None:
        self._values: list[object] = []

    def for_mock(self, fn: object) -> Codec | None:
        return self if isinstance(fn, Mock) or isinstance(getattr(fn, "mock", None), Mock) else None

    def dump(self, value: object) -> str:
        self._values.append(value)
        return str(len(self._values) - 1)

    def load(self, text: str) -> Any:
        return self._values[int(text)]


async def run(fn: Callable[..., Awaitable[T]], answers: Mapping[str, Any], /, **arguments: Any) -> T:
    """Take `fn` through its real legs, and return its result. What it does not catch is raised here.

    `answers` has, by each question's key, what the user gives: a value, a dict or model for `ask`, `True` for
    `confirm` and `visit`, text for `sample`, URIs for `roots`, `None` to decline, or a wire dict with an `action`.
    An iterator gives one answer for each time that the key is asked. A function is called with the message.
    """
    return await Player(fn, answers, arguments).play(Guard(store="memory://"), {})


class Replies:
    """What each call's handler returned or raised, so that a replay can give the same object."""

    def __init__(self) -> None:
        self.kept = _Kept()
        self.results: list[Any] = []
        self.failures: dict[object, Exception] = {}
        """The latest, by the handler's name and the idempotency key."""


class Player(Generic[T]):
    """One flow's client."""

    def __init__(
        self,
        fn: Callable[..., Awaitable[T]],
        answers: Mapping[str, Any],
        arguments: Json,
        principal: str | None = None,
        replies: Replies | None = None,
    ) -> None:
        self._fn, self._answers, self._arguments = fn, answers, arguments
        self._principal, self._replies = principal, replies or Replies()

    async def play(self, guard: Guard, sent: Json) -> T:
        token = responses = None
        transport = FunctionTransport(self._handler)
        transport.resumes = resumes(self._fn)
        name = getattr(self._fn, "__name__", "test")
        while True:
            call = Call("tools/call", name, sent, principal=self._principal, token=token, answers=responses)
            self._raised: Exception | None = None
            reply = await endpoints_of(guard).for_functions.serve(call, transport)
            if outcomes.is_failure(reply):
                raise self._failure(call, reply)
            result = reply["result"]
            if not outcomes.is_question(reply):
                return cast(T, self._replies.results[result["number"]])
            token = result["requestState"]
            responses = {key: _response(key, each, self._answers) for key, each in result["inputRequests"].items()}

    def _failure(self, call: Call, reply: Json) -> Exception:
        reason, is_replay = outcomes.notes(reply).get(outcomes.REASON), outcomes.REPLAYED in outcomes.notes(reply)
        if earlier := self._replies.failures.get(_name_of(call)) if is_replay or "error" in reply else None:
            return earlier
        if self._raised:
            return self._raised
        if reason:
            return Refused(reason, reply["result"]["content"][0]["text"].removeprefix(str(Refused(reason))).strip())
        return RuntimeError("The guard could not send the handler's question. Its log says why.")

    async def _handler(self, call: Call) -> Json:
        reset = stub_codec.set(self._replies.kept.for_mock)
        try:
            self._replies.results.append(await self._fn(**self._arguments))
        except Exception as error:
            cause = error.__cause__ if isinstance(error, LegEnded) else error
            if isinstance(cause, Exception):
                self._raised = self._replies.failures[_name_of(call)] = cause
            raise
        finally:
            stub_codec.reset(reset)
        return {"result": {"number": len(self._replies.results) - 1}}


def _name_of(call: Call) -> object:
    return call.name, key_argument(call)


def _response(key: str, request: Json, answers: Mapping[str, Any]) -> Any:
    params, unanswered = request["params"], object()
    message = params.get("message", "")
    answer = answers.get(key, unanswered)
    answer = next(answer, unanswered) if isinstance(answer, Iterator) else answer
    answer = answer(message) if callable(answer) else answer
    if answer is unanswered:
        raise AssertionError(f"The handler asked {key!r}, and the test has no answer for it: {message}")
    answer = to_jsonable_python(answer, by_alias=True)

    if request["method"] == SAMPLE and isinstance(answer, str):
        return {"role": "assistant", "model": "test", "content": {"type": "text", "text": answer}}
    if request["method"] == ROOTS and isinstance(answer, list):
        return {"roots": [{"uri": uri} for uri in answer]}
    if request["method"] in (SAMPLE, ROOTS):
        return answer
    fields = params.get("requestedSchema", {}).get("properties", {})
    if isinstance(answer, Mapping):
        return answer if "action" in answer and "action" not in fields else {"action": "accept", "content": answer}
    if answer is None or (params["mode"] == "url" and not answer):
        return {"action": "decline"}
    return {"action": "accept", "content": {key: answer}}
