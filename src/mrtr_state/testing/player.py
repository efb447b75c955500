"""Plays the client for an `@interactive` handler."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar
from unittest.mock import Mock

from pydantic_core import to_jsonable_python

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


class Player(Generic[T]):
    """One flow's client. It can play on from one guard to the next."""

    def __init__(self, fn: Callable[..., Awaitable[T]], answers: Mapping[str, Any], arguments: Json) -> None:
        self._fn, self._answers, self._arguments, self._kept = fn, answers, arguments, _Kept()
        self._returned: list[T] = []
        self._failures: list[BaseException] = []

    async def play(self, guard: Guard, sent: Json) -> T:
        token = responses = None
        transport = FunctionTransport(self._handler)
        transport.resumes = resumes(self._fn)
        while True:
            call = Call("tools/call", "test", sent, token=token, answers=responses)
            reply = await endpoints_of(guard).for_functions.serve(call, transport)
            result = reply.get("result")
            reason = result and result.get("_meta", {}).get(outcomes.REASON)
            if self._failures:
                raise self._failures[-1]
            if result is None:
                raise RuntimeError("The guard could not send the handler's question. Its log says why.")
            if reason:
                raise Refused(reason, result["content"][0]["text"].removeprefix(str(Refused(reason))).strip())
            if not outcomes.is_question(reply):
                return self._returned[-1]
            token = result["requestState"]
            responses = {key: _response(key, each, self._answers) for key, each in result["inputRequests"].items()}

    async def _handler(self, call: Call) -> Json:
        reset = stub_codec.set(self._kept.for_mock)
        try:
            self._returned.append(await self._fn(**self._arguments))
        except LegEnded as ended:
            self._failures += [ended.__cause__] if ended.__cause__ else []
        finally:
            stub_codec.reset(reset)
        return {"result": {}}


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
