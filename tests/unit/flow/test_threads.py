"""Steps on real threads, in real time, and under cancellation."""

import asyncio
import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from examples.rig.wire import Reply
from mrtr_state import Call, Flow, Guard, interactive
from mrtr_state.core import callbacks
from mrtr_state.core.ledger import operator
from mrtr_state.guard import endpoints_of
from tests.desk import says
from tests.tellers import until


class Blocking:
    """A sync step that lasts until it is let go."""

    def __init__(self):
        self.began, self.effects, self.go = [], [], threading.Event()

    def __call__(self, what: str = "charge") -> None:
        self.began.append(what)
        self.go.wait(60)
        self.effects.append(what)


@pytest.fixture
def slow():
    yield (slow := Blocking())
    slow.go.set()


async def call(guard, fn, key=None):
    async def handler(call):
        return says(str(await fn()))

    return Reply(await guard.handle(Call("tools/call", "pay", {"idempotency_key": key}), handler))


def paying(step):
    @interactive
    async def pay(flow: Flow):
        await flow.step("charge", step)

    return pay


@contextlib.asynccontextmanager
async def a_hundred_in_their_steps(slow):
    guard = Guard()
    calls = asyncio.gather(*(call(guard, paying(slow), str(key)) for key in range(100)))
    await until(lambda: len(slow.began) == 100)
    yield calls
    slow.go.set()
    await calls


async def test_many_slow_steps_run_together(slow):
    async with a_hundred_in_their_steps(slow) as calls:
        assert slow.effects == []
    assert {reply.reason for reply in await calls} == {None}


async def test_slow_steps_leave_the_loops_own_pool_free(slow):
    async with a_hundred_in_their_steps(slow):
        assert await asyncio.get_running_loop().getaddrinfo("127.0.0.1", 1)


async def test_a_step_that_never_got_a_thread_did_not_begin(slow, monkeypatch):
    monkeypatch.setattr(callbacks, "_threads", lambda process, one=ThreadPoolExecutor(1): one)  # noqa: B008
    guard = Guard(ttl=1)
    first = asyncio.create_task(call(guard, paying(slow)))
    await until(lambda: slow.began)
    assert "never started" in (await call(guard, paying(slow), "k")).text
    slow.go.set()
    await first
    assert ((await call(guard, paying(slow), "k")).text, slow.effects) == ("None", ["charge"] * 2)


async def test_a_claim_lives_as_long_as_its_thread(slow):
    guard = Guard(ttl=0.2, lease=0.6, wait=0)
    records = endpoints_of(guard).config.ledger.records
    reply = await call(guard, paying(slow), "k")
    record = bytes.fromhex(re.search("record (\\w+)", reply.text)[1])
    with pytest.raises(ValueError, match="still running"):
        await operator.free(records, record, now=0)
    assert (reply.reason, (await call(guard, paying(slow), "k")).reason) == ("outcome_unknown", "in_progress")
    slow.go.set()
    await guard.aclose()
    assert ((await call(guard, paying(slow), "k")).reason, slow.effects) == ("outcome_unknown", ["charge"])


async def test_an_undo_after_a_timeout_comes_after_the_effect(slow):
    async def undo() -> None:
        slow.effects.append("undo")

    @interactive
    async def pay(flow: Flow):
        try:
            async with asyncio.timeout(0.1):
                await flow.step("charge", slow)
        except TimeoutError:
            await flow.step("undo", undo)

    asyncio.get_running_loop().call_later(0.3, slow.go.set)
    await call(Guard(), pay, "k")
    assert slow.effects == ["charge", "undo"]


async def test_an_unclaimed_leg_runs_to_its_end_once_a_step_has_begun(slow):
    @interactive
    async def pay(flow: Flow):
        await flow.step("hold", slow, "hold")
        await flow.step("book", slow, "book")

    request = asyncio.create_task(call(Guard(), pay))
    await until(lambda: slow.began)
    request.cancel()
    await asyncio.sleep(0.01)
    slow.go.set()
    with pytest.raises(asyncio.CancelledError):
        await request
    assert slow.effects == ["hold", "book"]


async def test_an_unclaimed_leg_stops_before_its_first_step(play):
    @interactive
    async def pay(flow: Flow):
        await asyncio.sleep(2)
        await flow.step("book", play.act, "book")

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(play.start(pay), 1)
    await asyncio.sleep(5)
    assert play.effects == []


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit, StopIteration])
@pytest.mark.parametrize("where", ["sync step", "async step", "handler"])
async def test_an_odd_exception_ends_a_leg_like_any_failure(error, where):
    def fail() -> None:
        raise error if where == "sync step" else asyncio.CancelledError

    async def fail_later() -> None:
        fail()

    guard, fn = Guard(wait=0), {"sync step": paying(fail), "async step": paying(fail_later)}.get(where, fail_later)
    with pytest.raises(RuntimeError):
        await call(guard, fn, "k")
    assert (await call(guard, fn, "k"))["error"]["code"] == -32603


@pytest.mark.parametrize("delays", [(0, 0), (0.1, 0), (0, 0.1), (0.1, 0.3)])
@pytest.mark.parametrize("step_seconds", [0, 0.2])
async def test_helpers_side_by_side_each_run_to_their_end(play, delays, step_seconds):
    async def act(what: str) -> None:
        await asyncio.sleep(step_seconds)
        play.effects.append(what)

    async def reserve(flow, name, delay):
        if delay:
            await asyncio.sleep(delay)
        await flow.step(f"hold {name}", act, f"hold {name}")
        await flow.confirm(name, f"Book {name}?")
        await flow.step(f"book {name}", act, f"book {name}")

    @interactive
    async def trip(flow: Flow):
        await asyncio.gather(reserve(flow, "hotel", delays[0]), reserve(flow, "car", delays[1]))

    await play.start(trip)
    while play.reply.questions:
        await play.answer(True)
    assert (play.reply.text, sorted(play.effects)) == ("None", ["book car", "book hotel", "hold car", "hold hotel"])


async def test_a_helper_that_does_skip_an_answer_is_still_stopped(play):
    legs = []

    async def helper(flow):
        with contextlib.suppress(IndexError):
            await flow.step("book", play.act, legs[1])
        await flow.confirm("sure", "Sure?")

    @interactive
    async def trip(flow: Flow):
        legs.append("book")
        await asyncio.gather(helper(flow))

    await play.start(trip)
    assert ("skipped 'sure'" in (await play.answer(True)).text, play.effects) == (True, [])


@pytest.mark.parametrize("shape", ["nested gather", "helper"])
@pytest.mark.parametrize(("answer", "effects"), [(True, ["delete"]), (False, [])])
async def test_a_step_beside_a_question_does_not_run_after_a_no(play, shape, answer, effects):
    async def both(flow):
        await asyncio.gather(flow.confirm("sure", "Sure?"), flow.step("d", play.act, "delete"), return_exceptions=True)

    async def helper(flow):
        await flow.step("d", play.act, "delete")

    @interactive
    async def delete(flow: Flow):
        calls = [both(flow)] if shape == "nested gather" else [flow.confirm("sure", "Sure?"), helper(flow)]
        await asyncio.gather(*calls, return_exceptions=True)

    await play.start(delete)
    await play.answer(answer)
    assert play.effects == effects
