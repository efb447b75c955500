import importlib
import inspect
import sys

import pytest
from mcp.server import MCPServer
from mcp_types import SamplingMessage, TextContent
from pydantic import BaseModel

from mrtr_state import Declined, Flow, NoEffect, Refused, interactive
from mrtr_state.testing import run
from tests.desk import CINDER, says


class Guest(BaseModel):
    name: str


class Hotel:
    @interactive
    async def book(self, flow: Flow, nights: int = 1) -> str:
        room = await flow.choose("room", "Which room?", ["basalt", "cinder"])
        return f"{room} for {nights}"


async def test_the_flow_parameter_is_hidden_wherever_it_stands():
    @interactive
    async def last(nights: int, *, flow: "Flow") -> str:
        return await Hotel().book(flow, nights)

    assert str(inspect.signature(Hotel().book)) == "(nights: int = 1) -> str"
    assert (last.__annotations__, hasattr(last, "__wrapped__")) == ({"nights": int, "return": str}, False)
    assert await run(Hotel().book, {"room": "cinder"}, nights=2) == "cinder for 2"
    assert await run(last, {"room": "basalt"}, nights=3) == "basalt for 3"


def test_only_an_async_def_with_one_flow_can_be_decorated():
    def plain(flow: Flow): ...
    async def none(flow): ...
    async def two(a: Flow, b: Flow): ...

    for fn in (plain, none, two):
        with pytest.raises(TypeError, match="@interactive needs"):
            interactive(fn)


def test_a_flow_parameter_that_a_framework_can_see_names_the_decorator():
    async def book(flow: Flow): ...

    with pytest.raises(Exception, match="needs @interactive, below"):
        MCPServer("desk").tool()(book)


async def test_it_runs_only_behind_a_guard():
    with pytest.raises(RuntimeError, match="protect"):
        await Hotel().book()


async def test_a_request_has_one_flow():
    @interactive
    async def outer(flow: Flow):
        await Hotel().book()

    with pytest.raises(RuntimeError, match="one flow"):
        await run(outer, {})


async def test_a_flow_that_began_by_hand_is_not_continued(desk):
    async def deployed_since(call):
        return says(await Hotel().book())

    assert "Start the call again" in (await desk.leg(await desk.token(), CINDER, handler=deployed_since)).text


async def test_run_answers_every_kind_of_question():
    @interactive
    async def everything(flow: Flow):
        await flow.confirm("sure", "Sure?")
        await flow.visit("pay", "Pay.", "https://bank.example.com", done=lambda: True)
        guests = [await flow.ask(key, "Who?", Guest) for key in ("dict", "model", "wire")]
        many = await flow.choose_many("many", "a or b?", ["a", "b"])
        messages = {"text": "Hi", "result": [SamplingMessage(role="user", content=TextContent(text="Hi"))]}
        texts = [(await flow.sample(key, each, max_tokens=1)).text for key, each in messages.items()]
        return [guest.name for guest in guests], many, texts, (await flow.roots("roots")).roots[0].uri

    answers = {
        "sure": iter(["yes", True]),
        "pay": True,
        "dict": {"name": "a"},
        "model": Guest(name="b"),
        "wire": {"action": "accept", "content": {"name": "c"}},
        "many": lambda message: [message[0]],
        "text": "Hello",
        "result": {"role": "assistant", "model": "m", "content": {"type": "text", "text": "Hey"}},
        "roots": ["file:///a"],
    }
    assert await run(everything, answers) == (["a", "b", "c"], ["a"], ["Hello", "Hey"], "file:///a")


async def test_run_raises_what_ends_the_flow():
    @interactive
    async def sold_out(flow: Flow):
        raise NoEffect("Sold out.")

    @interactive
    async def wordless(flow: Flow):
        await flow.confirm("sure", None)

    with pytest.raises(Declined) as declined:
        await run(Hotel().book, {"room": None})
    assert (declined.value.key, declined.value.reason) == ("room", "decline")
    with pytest.raises(Refused, match="room: ") as refused:
        await run(Hotel().book, {"room": "atlantis"})
    assert refused.value.reason == "invalid_answer"
    with pytest.raises(AssertionError, match="asked 'room'"):
        await run(Hotel().book, {})
    with pytest.raises(NoEffect):
        await run(sold_out, {})
    with pytest.raises(RuntimeError, match="could not send"):
        await run(wordless, {})


def test_resume_without_its_keyword_names_the_fix():
    with pytest.raises(TypeError, match="resume=True"):
        interactive(True)


def test_a_missing_sql_extra_names_the_fix(monkeypatch):
    for name in ("transactions", "binds"):
        monkeypatch.delitem(sys.modules, f"mrtr_state.flow.{name}", raising=False)
        monkeypatch.delattr(f"mrtr_state.flow.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "sqlalchemy", None)
    with pytest.raises(ImportError, match=r"mrtr-state\[sql\]"):
        importlib.import_module("mrtr_state.flow.transactions")
