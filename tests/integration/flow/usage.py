"""Only mypy reads this. Under --strict, an `ignore` that silences nothing is an error."""

from typing import assert_type

from pydantic import BaseModel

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


async def the_rest() -> None:
    assert_type(await run(right, {}, nights=1), str)
    assert_type(Sealer("key").open("token", Call("tools/call", "book", {})), str)
    assert_type(validate_responses({}, None).reasons, dict[str, str])
    stores: list[Store] = [MemoryStore(), SQLiteStore("state.db"), RedisStore("redis://localhost")]
    Guard(store=stores[0], authorize=allowed, policy=lambda call: Policy(require_key=True))
    Guard(backend="signed")  # type: ignore[arg-type]
