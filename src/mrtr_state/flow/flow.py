"""`Flow`: the questions and steps of an `@interactive` handler."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Literal, NoReturn, ParamSpec, TypeVar, cast, overload

from pydantic import BaseModel
from pydantic.alias_generators import to_camel
from pydantic_core import to_jsonable_python

from ..core.callbacks import awaited, off_loop
from ..core.policy import check_seconds
from ..core.protocol import Call, InvalidAnswer, Json
from ..core.tokens import digest
from ..core.validation.answers import ROOTS, SAMPLE
from ..core.validation.results import Roots, Sample
from . import answers, requests, values
from .journal import FlowError, FlowTypeError, How, JournalEntry, Kind
from .replayer import Replayer
from .requests import Options

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_sessionmaker
    from sqlalchemy.orm import Session, sessionmaker

A = TypeVar("A", bound="AsyncSession")
S = TypeVar("S", bound="Session")
C = TypeVar("C", bound=str)
F = TypeVar("F", bound=Callable[..., Any])
M = TypeVar("M", bound=BaseModel)
P = ParamSpec("P")
T = TypeVar("T")

_GONE = "What you chose is no longer available."


def _in_order(method: F, *, acts: bool = False) -> F:
    asks = not acts and method.__name__ != "remember"

    @functools.wraps(method)
    def enlist(self: "Flow", /, *args: Any, **kwargs: Any) -> Any:
        ready = functools.partial(self._replayer.may_begin, args[0]) if acts and args else None
        return self._replayer.sequencer.enlist(lambda: method(self, *args, **kwargs), asks=asks, ready=ready)

    return cast(F, enlist)


def _step_in_order(method: F) -> F:
    return _in_order(method, acts=True)


class Flow:
    """The handler runs from the top on every leg. A question that has an answer returns it; one that has none ends
    the leg. Each call takes a `key` of its own, by which the next leg finds its answer or result.

    A question returns an accepted answer or raises `Declined`.
    """

    def __init__(self, replayer: Replayer) -> None:
        self._replayer = replayer

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> NoReturn:
        """A framework gets here only if it can see the parameter."""
        raise RuntimeError("A handler with a Flow parameter needs @interactive, below the server's own decorator.")

    @property
    def call(self) -> Call:
        """The request, with its principal. It has no token, state or answers."""
        return self._replayer.leg.request.call

    @_in_order
    async def ask(
        self, key: str, message: str, model: type[M], *, check: Callable[[M], Awaitable[None] | None] | None = None
    ) -> M:
        """Ask for a flat pydantic model. Its validators and `check` judge the answer until a step settles it."""

        schema = requests.schema_of(model)

        async def judge(note: JournalEntry, content: Json) -> M:
            if note.settled and note.value:
                return answers.thawed(model, note.value)
            answer = answers.validated(model, content, schema)
            if check:
                await awaited(check(answer))
            note.value = answers.frozen(answer)
            return answer

        return await self._replayer.answer(key, "ask", requests.form(message, schema), judge)

    @_in_order
    async def choose(
        self, key: str, message: str, options: Options[C], *, fallback: str | None = None, ask_if_one: bool = True
    ) -> C:
        """Ask for one of `options`, and never put another value in its place.

        `fallback` is what the model passed as an argument. It is the default, and stands only for a client that
        cannot be asked. With `ask_if_one=False`, a single option is taken unless this was asked before.
        """
        field = requests.choices(options, "oneOf") | ({"default": fallback} if fallback in options else {})
        request = requests.one_field(message, key, field)

        async def judge(note: JournalEntry, content: Json) -> C:
            if not note.settled and content[key] not in options:
                raise InvalidAnswer(_GONE)
            return cast(C, content[key])

        def stand_in(earlier: JournalEntry | None) -> Json | None:
            offered = self._offer(key, options)
            if not ask_if_one and earlier is None and len(offered) == 1 and (fallback or offered[0]) == offered[0]:
                return {key: offered[0]}
            return {key: fallback} if fallback in offered and not self._replayer.can_ask(request) else None

        return await self._replayer.answer(key, "choose", request, judge, meaning=message, stand_in=stand_in)

    @_in_order
    async def choose_many(
        self, key: str, message: str, options: Options[C], *, at_least: int = 0, at_most: int | None = None
    ) -> list[C]:
        """Ask for some of `options`. Each comes back at most once."""
        request = requests.one_field(message, key, requests.several(options, at_least, at_most))

        async def judge(note: JournalEntry, content: Json) -> list[C]:
            if not note.settled and not set(content[key]) <= set(options):
                raise InvalidAnswer(_GONE)
            if not note.settled and not at_least <= len(content[key]) <= (at_most or len(options)):
                raise InvalidAnswer("The number that you may choose has changed.")
            return list(content[key])

        def stand_in(earlier: JournalEntry | None) -> None:
            if len(self._offer(key, options)) < at_least:
                self._replayer.decline(key, "no_options")

        return await self._replayer.answer(key, "choose_many", request, judge, meaning=message, stand_in=stand_in)

    @_in_order
    async def confirm(self, key: str, message: str) -> Literal[True]:
        """Return `True`, only after an explicit yes to exactly this message. A no raises `Declined`."""

        async def judge(note: JournalEntry, content: Json) -> None:
            if content[key] is not True:
                self._replayer.decline(key, "decline")

        field = {"type": "boolean", "title": "Confirm"}
        request = requests.one_field(message, key, field | {"default": False})  # A host may otherwise preselect true.
        await self._replayer.answer(key, "confirm", request, judge, meaning=requests.one_field(message, key, field))
        return True

    @_in_order
    async def visit(
        self, key: str, message: str, url: str, *, done: Callable[[], Awaitable[bool] | bool], wait: float = 20
    ) -> None:
        """Send the user to `url`. An accept only says that it was opened, so `done` is polled for `wait` seconds."""
        check_seconds("wait", wait, zero=True)

        async def judge(note: JournalEntry, content: Json) -> None:
            loop = asyncio.get_running_loop()
            deadline = loop.time() + wait
            while not (note.value or await off_loop(done)):
                if loop.time() >= deadline:
                    raise InvalidAnswer("It is not finished yet.")
                await asyncio.sleep(min(0.25, deadline - loop.time()))
            note.value = True

        await self._replayer.answer(key, "visit", requests.link(key, message, url), judge)

    @_in_order
    async def sample(
        self, key: str, messages: str | Sequence[Mapping[str, Any] | BaseModel], *, max_tokens: int, **options: Any
    ) -> Sample:
        """Ask the client's model. `options` are the protocol's other parameters, such as `system_prompt`."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": {"type": "text", "text": messages}}]
        given = {"messages": messages, "max_tokens": max_tokens, **options}
        params = {to_camel(name): value for name, value in given.items() if value is not None}
        request = {"method": SAMPLE, "params": to_jsonable_python(params, by_alias=True, exclude_none=True)}
        return await self._typed(key, "sample", request, Sample)

    @_in_order
    async def roots(self, key: str) -> Roots:
        """Ask for the client's roots."""
        return await self._typed(key, "roots", {"method": ROOTS, "params": {}}, Roots)

    @overload
    async def step(self, key: str, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def step(self, key: str, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @_step_in_order
    async def step(self, key: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run an effect once, and give its result to every later leg. `fn` needs a return annotation."""
        return await self._step(key, "step", fn, args, kwargs)

    @overload
    async def ensure(self, key: str, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def ensure(self, key: str, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @_step_in_order
    async def ensure(self, key: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Like `step`, for an effect that is safe to repeat. After a crash it runs again, rather than stay in doubt."""
        return await self._step(key, "ensure", fn, args, kwargs)

    @overload
    async def transact(
        self,
        key: str,
        bind: "Engine",
        fn: Callable[Concatenate["Connection", P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def transact(
        self,
        key: str,
        bind: "sessionmaker[S]",
        fn: Callable[Concatenate[S, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def transact(
        self,
        key: str,
        bind: "AsyncEngine",
        fn: Callable[Concatenate["AsyncConnection", P], Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def transact(
        self,
        key: str,
        bind: "async_sessionmaker[A]",
        fn: Callable[Concatenate[A, P], Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @_step_in_order
    async def transact(self, key: str, bind: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `fn(connection_or_session, ...)` exactly once, in a transaction that also holds its receipt.

        `bind` is a SQLAlchemy `Engine` or `sessionmaker`, sync or async. `fn` must not commit.
        """
        from .transactions import TransactStep

        codec = values.result_codec(key, fn)
        step = TransactStep(self._replayer.leg, self._replayer.steps, key, bind, codec, fn)
        return await self._replayer.step(
            key, "transact", codec, functools.partial(step.run, args, kwargs), (args, kwargs)
        )

    @overload
    async def remember(self, key: str, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def remember(self, key: str, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @_in_order
    async def remember(self, key: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Like `step`, for a read such as a clock. It settles nothing, and does not count as an effect."""
        return await self._replayer.read(key, values.result_codec(key, fn), lambda: self._call(fn, args, kwargs))

    def on_failure(self, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Have `fn` called if the flow fails, to undo the steps so far. It makes steps of its own, and cannot ask.

        Undos run newest first, and only if no step is in doubt and one of them follows the last step that was done.
        """
        self._check_not_undoing("on_failure")
        if not callable(fn):
            raise FlowTypeError("on_failure needs a function, and then its arguments: write `flow.step, key, fn, x`.")
        self._replayer.undos.add(functools.partial(fn, *args, **kwargs))

    def keep(self) -> None:
        """What has run so far stands, whatever fails later. This drops the undos."""
        self._check_not_undoing("keep")
        self._replayer.undos.drop()

    def idempotency_key(self, name: str) -> str:
        """A key for a downstream API: the same on every leg of this flow and after a crash, and in no other flow."""
        return digest(self._replayer.leg.seed.hex(), name)[:16].hex()

    def _check_not_undoing(self, method: str) -> None:
        if self._replayer.is_undoing:
            raise FlowError(f"An undo cannot call {method}.")

    async def _step(self, key: str, how: How, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        async def action(follows_doubt: bool) -> str:
            return values.stored(key, codec, await self._call(fn, args, kwargs))

        codec = values.result_codec(key, fn)
        return await self._replayer.step(key, how, codec, action, (args, kwargs))

    def _call(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Awaitable[Any]:
        return off_loop(functools.partial(fn, *args, **kwargs), self._replayer.leg.deadline)

    def _offer(self, key: str, options: Options[C]) -> list[str]:
        offered = self._replayer.offered[key] = list[str](dict.fromkeys(options))
        return offered or self._replayer.decline(key, "no_options")

    async def _typed(self, key: str, kind: Kind, request: Json, model: type[M]) -> M:
        async def judge(note: JournalEntry, content: object) -> M:
            return model.model_validate(note.answer)

        return await self._replayer.answer(key, kind, request, judge)
