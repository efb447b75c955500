"""Only mypy reads this. Under --strict, an `ignore` that silences nothing is an error."""

from typing import Literal, assert_type

from pydantic import BaseModel
from sqlalchemy import Connection, Engine
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_sessionmaker
from sqlalchemy.orm import Session, sessionmaker

from mrtr_state import Call, Flow, Guard, Policy, Sealer, interactive, validate_responses
from mrtr_state.stores import MemoryStore, RedisStore, SQLiteStore, Store
from mrtr_state.testing import run


class Guest(BaseModel):
    name: str


def book(room: str, *, nights: int) -> int:
    return nights


async def charge(cents: int) -> str:
    return "receipt"


async def allowed(call: Call) -> bool:
    return call.principal is not None


@interactive
async def right(flow: Flow, nights: int) -> str:
    assert_type(await flow.ask("guest", "Who?", Guest, check=lambda guest: print(guest.name)), Guest)
    assert_type(await flow.choose("room", "Which?", {"a": "A"}), str)
    assert_type(await flow.choose_many("extras", "Which?", ("a", "b")), list[str])
    assert_type((await flow.sample("idea", "Hi", max_tokens=9)).text, str)
    assert_type(await flow.remember("nights", book, "a", nights=nights), int)
    return assert_type(await flow.step("charge", charge, 100), str)


@interactive
async def wrong(flow: Flow) -> None:
    await flow.step("book", book, 7, nights=1)  # type: ignore[arg-type]
    await flow.step("charge", charge)  # type: ignore[call-overload]
    await flow.choose("room", "Which?", "basalt")  # type: ignore[arg-type]
    flow.confirm("sure", "Sure?")  # type: ignore[unused-coroutine]
    book(flow.choose("other", "Which?", ["a"]), nights=1)  # type: ignore[arg-type]


Speed = Literal["post", "courier"]


async def answers(flow: Flow, speeds: list[Speed], labelled: dict[Speed, str]) -> None:
    assert_type(await flow.choose("speed", "How fast?", speeds), Speed)
    assert_type(await flow.choose("speed", "How fast?", labelled), Speed)
    assert_type(await flow.choose_many("speeds", "How fast?", speeds), list[Speed])
    assert_type(await flow.confirm("sure", "Sure?"), Literal[True])
    room = await flow.choose("room", "Which?", ["a", "b"])
    assert_type(room, str)


def write(connection: Connection, cents: int) -> int:
    return cents


def add(session: Session, cents: int) -> int:
    return cents


async def write_async(connection: AsyncConnection, cents: int) -> int:
    return cents


async def add_async(session: AsyncSession, cents: int) -> int:
    return cents


async def sync_binds(flow: Flow, engine: Engine, sessions: sessionmaker[Session]) -> None:
    assert_type(await flow.transact("k", engine, write, 1), int)
    assert_type(await flow.transact("k", sessions, add, cents=1), int)
    await flow.transact("k", engine, add, 1)  # type: ignore[call-overload]
    await flow.transact("k", sessions, write, 1)  # type: ignore[call-overload]
    await flow.transact("k", engine, write_async, 1)  # type: ignore[call-overload]
    await flow.transact("k", engine, write, "1")  # type: ignore[call-overload]


async def async_binds(flow: Flow, engine: AsyncEngine, sessions: async_sessionmaker[AsyncSession]) -> None:
    assert_type(await flow.transact("k", engine, write_async, 1), int)
    assert_type(await flow.transact("k", sessions, add_async, 1), int)
    await flow.transact("k", engine, write, 1)  # type: ignore[call-overload]
    await flow.transact("k", sessions, write_async, 1)  # type: ignore[call-overload]


def undos(flow: Flow, engine: Engine, async_engine: AsyncEngine, sessions: sessionmaker[Session]) -> None:
    flow.on_failure(flow.ensure, "k", charge, 1)
    flow.on_failure(flow.ensure, "k", book, "a", nights=1)
    flow.on_failure(flow.step, "k", book, "a", nights=1)
    flow.on_failure(flow.transact, "k", engine, write, 1)
    flow.on_failure(flow.transact, "k", sessions, add, 1)
    flow.on_failure(flow.transact, "k", async_engine, write_async, 1)
    flow.on_failure(charge, 1)
    flow.on_failure(charge, "1")  # type: ignore[arg-type]


async def the_rest() -> None:
    assert_type(await run(right, {}, nights=1), str)
    assert_type(Sealer("key").open("token", Call("tools/call", "book", {})), str)
    assert_type(validate_responses({}, None).reasons, dict[str, str])
    stores: list[Store] = [MemoryStore(), SQLiteStore("state.db"), RedisStore("redis://localhost")]
    Guard(store=stores[0], authorize=allowed, policy=lambda call: Policy(require_key=True))
    Guard(backend="signed")  # type: ignore[arg-type]
