"""`on_failure` and `keep`."""

import asyncio
import contextlib

import pytest

from mrtr_state import Flow, NoEffect, Policy, Refused
from tests.desk import says
from tests.unit.flow.order import DIES_AFTER, DIES_BEFORE, answers
from tests.unit.gate.calls import YES

BOOKED = ["hold", "book"]
UNDONE = ["hold", "book", "void", "release"]
ALL_UNDONE = "What it had done has been undone."


@pytest.fixture
def declined(order):
    order.goes_wrong(pay=NoEffect("The card was declined."))


@pytest.fixture
def asks(order):
    async def asks(flow: Flow):
        if order.mishaps["top"]:
            raise order.mishaps["top"].pop()
        await flow.step("hold", order.act, "hold")
        flow.on_failure(flow.ensure, "release", order.act, "release")
        await flow.confirm("sure", "Sure?")
        return await flow.step("pay", order.act, "pay")

    order.use(asks)
    return asks


class TestWhenTheyRun:
    async def test_they_run_newest_first(self, order, declined):
        await order.send()
        assert (order.effects, await order.is_stuck()) == (UNDONE, False)

    async def test_the_caller_hears_what_ran(self, order, declined):
        steps = "Steps that ran: 'hold', 'book', 'void', 'release'."
        assert (await order.send()).text == f"The card was declined. {steps} {ALL_UNDONE}"

    async def test_a_retry_runs_nothing(self, order, declined):
        first, again = await order.send(), await order.send()
        assert (again.text, order.effects) == (first.text, UNDONE)

    async def test_they_run_in_a_first_leg_without_a_key(self, order, declined):
        order.use(order.checkout, resume=False, key=None)
        await order.send()
        assert order.effects == UNDONE

    async def test_none_runs_in_a_flow_that_ends_well(self, order):
        await order.send()
        assert order.effects == [*BOOKED, "pay", "mail"]

    async def test_none_runs_at_a_question(self, order, asks):
        await order.answer(await order.send())
        assert order.effects == ["hold", "pay"]

    async def test_a_no_runs_them(self, order, asks):
        assert ((await order.answer(await order.send(), False)).reason, order.effects) == (
            "declined",
            ["hold", "release"],
        )

    async def test_keep_drops_them(self, order):
        order.goes_wrong(mail=NoEffect())
        await order.send()
        assert (order.effects, await order.is_stuck()) == ([*BOOKED, "pay"], False)

    async def test_without_keep_a_later_step_stands_with_nothing_undone(self, order):
        async def forgets(flow: Flow):
            await flow.step("book", order.act, "book")
            flow.on_failure(flow.step, "void", order.act, "void")
            await flow.ensure("pay", order.act, "pay")
            raise ValueError

        order.use(forgets)
        assert "has not all been undone" in (await order.send()).text
        assert (order.effects, await order.is_stuck()) == (["book", "pay"], True)

    async def test_only_those_since_keep_run(self, order):
        async def twice(flow: Flow):
            for name in "ab":
                flow.keep()
                await flow.step(name, order.act, name)
                flow.on_failure(flow.step, f"undo {name}", order.act, f"undo {name}")
            raise ValueError("No")

        order.use(twice)
        assert ((await order.send()).text.startswith("Failed: No."), order.effects) == (True, ["a", "b", "undo b"])

    async def test_none_runs_beside_an_earlier_doubt_that_was_caught(self, order):
        async def goes_on(flow: Flow):
            with contextlib.suppress(TimeoutError):
                await flow.ensure("pay", order.act, "pay")
            await flow.step("book", order.act, "book")
            flow.on_failure(flow.step, "void", order.act, "void")
            raise NoEffect

        order.use(goes_on)
        order.goes_wrong(pay=TimeoutError())
        await order.send()
        assert (order.effects, await order.is_stuck()) == (["pay", "book"], True)

    async def test_none_runs_when_the_handler_says_that_an_outcome_is_unknown(self, order):
        async def pays_once(flow: Flow):
            await flow.step("book", order.act, "book")
            flow.on_failure(flow.step, "void", order.act, "void")
            raise Refused("outcome_unknown")  # as `Guard.once` does for a payment in doubt

        order.use(pays_once)
        await order.send()
        assert (order.effects, await order.is_stuck()) == (["book"], True)

    async def test_none_runs_when_a_leg_is_past_its_time(self, desk, order):
        desk.configure(ttl=5)
        order.goes_wrong(pay=DIES_BEFORE)
        assert ((await order.send()).reason, order.effects) == ("outcome_unknown", BOOKED)

    async def test_none_runs_before_the_store_knows_that_the_flow_is_failing(self, desk, order):
        async def cut_off(flow: Flow):
            await flow.step("hold", order.act, "hold")
            flow.on_failure(order.act, "release")
            desk.a.link.down = True
            raise NoEffect

        order.use(cut_off)
        assert ((await order.send()).reason, order.effects) == ("in_progress", ["hold"])


class TestAFlowThatEndsWithoutThem:
    async def test_a_handler_that_raises_early_leaves_it_stuck(self, order, asks):
        question = await order.send()
        order.goes_wrong(top=NoEffect("Closed."))
        await order.answer(question)
        assert (order.effects, await order.is_stuck()) == (["hold"], True)

    async def test_three_bad_answers_leave_it_stuck(self, order, asks):
        reply = await order.send()
        for _ in range(3):
            reply = await order.answer(reply, "maybe")
        shown = await order.show()
        assert (reply.reason, shown["stuck"], shown["undos"]) == ("invalid_answer", True, 1)

    async def test_a_handler_of_another_kind_leaves_it_stuck(self, order, asks):
        async def plain(call):
            return says("No such tool.", isError=True)

        question = await order.send()
        await order.send(question.token, answers(question, True), handler=plain)
        assert await order.is_stuck()

    async def test_a_question_that_cannot_be_sent_leaves_it_stuck(self, order):
        async def too_long(flow: Flow):
            await flow.step("hold", order.act, "hold")
            flow.on_failure(flow.step, "release", order.act, "release")
            await flow.confirm("sure", "?" * 2**20)

        order.use(too_long)
        assert ((await order.send()).reason, await order.is_stuck()) == ("too_large", True)


class TestACrashInAnUndo:
    async def test_a_retry_finishes_them(self, order, declined):
        order.goes_wrong(release=DIES_BEFORE)
        await order.crash()
        reply = await order.send()
        assert reply.text.startswith("The card was declined.") and reply.text.endswith(ALL_UNDONE)
        assert (order.effects, await order.is_stuck()) == (UNDONE, False)

    async def test_a_plain_step_waits_for_the_operator(self, order, declined):
        order.goes_wrong(void=DIES_AFTER)
        await order.crash()
        assert ((await order.send()).reason, order.effects) == ("outcome_unknown", UNDONE[:3])

    @pytest.mark.parametrize(("death", "result"), [(DIES_AFTER, b'"void"'), (DIES_BEFORE, None)])
    @pytest.mark.parametrize("resume", [False, True])
    async def test_once_it_is_settled_the_rest_run(self, order, declined, death, result, resume):
        order.use(order.checkout, resume=resume)
        order.goes_wrong(void=death)
        await order.crash()
        await order.settle("void", result)
        await order.send()
        assert (order.effects, await order.is_stuck()) == (UNDONE, False)

    @pytest.mark.parametrize("reruns", [False, True])
    async def test_the_flow_does_not_go_forward_when_its_cause_has_passed(self, desk, order, reruns):
        async def checks(flow: Flow):
            await flow.step("hold", order.act, "hold")
            flow.on_failure(flow.ensure, "release", order.act, "release")
            if order.mishaps["check"]:
                raise order.mishaps["check"].pop()
            flow.keep()
            flow.on_failure(flow.step, "refund", order.act, "refund")
            await flow.step("pay", order.act, "pay")

        desk.configure(policy=Policy(rerun_after_crash=reruns))
        order.use(checks, resume=not reruns)
        order.goes_wrong(check=ValueError("SECRET"), release=DIES_BEFORE)
        await order.crash()
        assert ((await order.send()).text.startswith("The call failed."), order.effects) == (True, ["hold", "release"])

    @pytest.mark.parametrize("then", ["asks", "reads", "returns"])
    async def test_whatever_the_handler_does_next_the_flow_has_failed(self, order, then):
        async def checks(flow: Flow):
            await flow.step("hold", order.act, "hold")
            flow.on_failure(flow.ensure, "release", order.act, "release")
            if order.mishaps["check"]:
                raise order.mishaps["check"].pop()
            if then != "returns":
                await (flow.confirm("sure", "Sure?") if then == "asks" else flow.remember("read", order.act, "read"))

        order.use(checks)
        order.goes_wrong(check=NoEffect("Closed."), release=DIES_BEFORE)
        await order.crash()
        assert ((await order.send()).text.startswith("Closed."), order.effects) == (True, ["hold", "release"])

    async def test_a_no_is_still_the_reason(self, order, asks):
        question = await order.send()
        order.goes_wrong(release=DIES_BEFORE)
        await order.crash(question.token, answers(question, False))
        assert ((await order.send()).reason, order.effects) == ("declined", ["hold", "release"])

    async def test_a_retry_that_raises_before_it_has_its_undos_leaves_them(self, order, asks):
        question = await order.send()
        order.goes_wrong(release=DIES_BEFORE)
        await order.crash(question.token, answers(question, False))
        order.goes_wrong(top=ValueError())
        assert ("unfinished" in (await order.send()).text, await order.is_stuck()) == (True, True)
        await order.send()
        assert order.effects == ["hold", "release"]

    async def test_an_undo_that_skips_its_step_in_doubt_does_not_count(self, order):
        async def checks(flow: Flow):
            async def void():
                if "void" not in order.effects:
                    await flow.ensure("void", order.act, "void")

            await flow.step("hold", order.act, "hold")
            flow.on_failure(flow.step, "release", order.act, "release")
            await flow.step("book", order.act, "book")
            flow.on_failure(void)
            raise NoEffect

        order.use(checks)
        order.goes_wrong(void=DIES_AFTER)
        await order.crash()
        assert ALL_UNDONE not in (await order.send()).text
        assert (order.effects, await order.is_stuck()) == (UNDONE[:3], True)

    async def test_the_only_undo_does_not_count_either(self, order):
        async def checks(flow: Flow):
            await flow.step("book", order.act, "book")
            flow.on_failure(lambda: "void" in order.effects or flow.ensure("void", order.act, "void"))
            raise NoEffect

        order.use(checks)
        order.goes_wrong(void=DIES_AFTER)
        await order.crash()
        assert (ALL_UNDONE in (await order.send()).text, await order.is_stuck()) == (False, True)


class TestAnUndoThatFails:
    async def test_one_that_is_safe_to_repeat_is_retried(self, order, declined):
        order.goes_wrong(release=TimeoutError())
        assert ((await order.send()).reason, await order.is_stuck()) == ("retry_later", True)
        await order.send()
        assert (order.effects, await order.is_stuck()) == ([*UNDONE, "release"], False)

    async def test_those_after_it_wait(self, order, declined):
        order.goes_wrong(void=TimeoutError())
        assert "Step 'void' may have acted." in (await order.send()).text
        assert ((await order.send()).reason, order.effects) == ("outcome_unknown", UNDONE[:3])

    async def test_they_wait_also_if_it_catches_its_doubt(self, order):
        async def careless(flow: Flow):
            async def void():
                with contextlib.suppress(TimeoutError):
                    await flow.step("void", order.act, "void")

            await flow.step("hold", order.act, "hold")
            flow.on_failure(order.act, "release")
            flow.on_failure(void)
            raise NoEffect

        order.use(careless)
        order.goes_wrong(void=TimeoutError())
        await order.send()
        assert (order.effects, await order.is_stuck()) == (["hold", "void"], True)

    async def test_one_that_was_refused_runs_on_a_retry(self, order, declined):
        order.goes_wrong(void=NoEffect("The books are closed."))
        assert ("may have acted" in (await order.send()).text, await order.is_stuck()) == (False, True)
        await order.send()
        assert order.effects == UNDONE

    async def test_one_that_was_refused_can_be_done_by_hand(self, order, declined):
        order.goes_wrong(void=NoEffect())
        await order.send()
        await order.settle("void", b'"by hand"')
        await order.send()
        assert (order.effects, await order.is_stuck()) == ([*BOOKED, "release"], False)

    @pytest.mark.parametrize("mistake", ["asks", "on_failure", "keep", "no await", "raises"])
    async def test_a_mistake_in_one_leaves_the_flow_stuck(self, order, mistake):
        async def mistaken(flow: Flow):
            async def forgets():
                flow.step("release", order.act, "release").close()

            undos = {
                "asks": lambda: flow.confirm("sure", "Undo it?"),
                "on_failure": lambda: flow.on_failure(print),
                "keep": flow.keep,
                "no await": forgets,
                "raises": lambda: 1 / 0,
            }
            await flow.step("hold", order.act, "hold")
            flow.on_failure(undos[mistake])
            raise NoEffect

        order.use(mistaken)
        assert ("has not all been undone" in (await order.send()).text, await order.is_stuck()) == (True, True)

    async def test_a_later_refusal_of_one_in_doubt_cannot_be_caught(self, order):
        async def lenient(flow: Flow):
            async def void():
                with contextlib.suppress(BaseException):
                    await flow.ensure("void", order.act, "void")

            await flow.step("hold", order.act, "hold")
            flow.on_failure(void)
            raise NoEffect

        order.use(lenient)
        order.mishaps["void"] = [TimeoutError(), NoEffect()]
        assert [(await order.send()).reason for _ in range(2)] == ["retry_later", "outcome_unknown"]


async def test_on_failure_refuses_what_is_no_function(order):
    async def mistaken(flow: Flow):
        flow.on_failure("release")

    order.use(mistaken)
    assert "on_failure needs a function" in (await order.send()).text


class TestInGather:
    async def test_a_step_that_is_running_when_another_helper_fails_is_undone(self, order):
        async def slow() -> None:
            await asyncio.sleep(5)
            order.effects.append("a")

        async def both(flow: Flow):
            async def reserve():
                await flow.step("a", slow)
                flow.on_failure(flow.step, "undo a", order.act, "undo a")
                await flow.step("b", order.act, "b")

            async def fail():
                await asyncio.sleep(1)
                raise NoEffect

            await asyncio.gather(reserve(), fail())

        order.use(both)
        await order.send()
        assert (order.effects, await order.is_stuck()) == (["a", "undo a"], False)

    async def test_none_is_skipped_when_a_replay_adds_them_in_another_order(self, order):
        """The worker dies between two undos."""
        pauses = [0, 0.1]

        async def both(flow: Flow):
            async def undo(name):
                await order.act(f"pause before {name}")
                await flow.ensure(f"undo {name}", order.act, f"undo {name}")

            async def reserve(name, pause):
                await flow.step(name, order.act, name)
                await asyncio.sleep(pause)
                flow.on_failure(undo, name)

            await asyncio.gather(reserve("a", pauses.pop()), reserve("b", 0))
            raise NoEffect

        order.use(both)
        order.goes_wrong(**{"pause before b": DIES_BEFORE})
        await order.crash()
        await order.send()
        assert [effect for effect in order.effects if "undo" in effect] == ["undo a", "undo b"]

    async def test_a_helper_that_was_left_behind_makes_no_step_during_the_undos(self, order):
        async def slowly() -> None:
            await asyncio.sleep(5)
            order.effects.append("release")

        async def both(flow: Flow):
            async def late():
                await asyncio.sleep(2)
                await flow.step("pay", order.act, "pay")

            await flow.step("hold", order.act, "hold")
            flow.on_failure(flow.step, "release", slowly)
            await asyncio.gather(late(), flow.step("book", order.act, "book"))

        order.use(both)
        order.goes_wrong(book=NoEffect())
        await order.send()
        assert order.effects == ["hold", "release"]


class TestAtTheGate:
    async def test_a_takeover_undoes_without_asking_again(self, desk, order, declined):
        desk.configure(policy=Policy(confirm=True))
        order.goes_wrong(release=DIES_BEFORE)
        await order.crash((await order.send()).token, YES)
        assert ((await order.send()).text.endswith(ALL_UNDONE), order.effects) == (True, UNDONE)

    async def test_a_repeat_of_an_undone_call_needs_a_yes(self, desk, order, declined):
        desk.configure(policy=Policy(repeat_window=60))
        order.use(order.checkout, key=None)
        await order.send()
        assert (list((await order.send()).questions), order.effects) == (["confirm"], UNDONE)

    async def test_a_flow_that_gives_way_to_its_repeat_is_stuck(self, desk, order, asks):
        desk.configure(policy=Policy(repeat_window=60))
        order.use(asks, key=None)
        first = await order.send()
        await order.answer(await order.send())
        reply = await order.answer(first)
        stuck = [seen for id in desk.snapshot() if (seen := await order.ledger.records.read(bytes.fromhex(id)))]
        assert (reply.reason, sum(seen.record.is_stuck for seen in stuck)) == ("repeated", 1)


async def test_a_transact_that_rolls_back_after_a_takeover_runs_the_undos(desk, order):
    async def books(flow: Flow):
        await flow.step("hold", order.act, "hold")
        flow.on_failure(flow.step, "release", order.act, "release")
        await flow.transact("book", order.books, refuse)

    def refuse(connection) -> None:
        desk.a.link.down = True  # The store never hears how the first try ended.
        raise NoEffect

    order.use(books)
    await order.send()
    await asyncio.sleep(700)
    await order.send(on=desk.b)
    assert order.effects == ["hold", "release"]


async def test_a_flow_that_dies_before_its_first_undo_step_does_not_go_forward(order):
    first_run = [True]

    async def checks(flow: Flow):
        async def release():
            await asyncio.sleep(100 * bool(first_run and first_run.pop()))
            await flow.step("release", order.act, "release")

        await flow.step("hold", order.act, "hold")
        flow.on_failure(release)
        if first_run:
            raise NoEffect
        await flow.step("pay", order.act, "pay")

    order.use(checks)
    await order.crash()
    await order.send()
    assert order.effects == ["hold", "release"]


async def test_a_step_that_is_done_when_its_timeout_strikes_stands_with_nothing_undone(desk, order):
    async def slow_trail(event):
        await asyncio.sleep(10 * (event.key == "pay"))

    async def pays(flow: Flow):
        await flow.step("book", order.act, "book")
        flow.on_failure(flow.step, "void", order.act, "void")
        async with asyncio.timeout(5):
            await flow.step("pay", order.act, "pay")
        flow.keep()

    desk.configure(audit=slow_trail)
    order.use(pays)
    await order.send()
    assert (order.effects, await order.is_stuck()) == (["book", "pay"], True)


class TestAHelperBetweenItsStepAndItsUndo:
    @pytest.fixture(autouse=True)
    def trip(self, order):
        async def trip(flow: Flow):
            async def reserve(name, pause):
                await flow.step(name, order.act, name)
                await asyncio.sleep(pause)
                flow.on_failure(flow.step, f"undo {name}", order.act, f"undo {name}")

            async def fail():
                await asyncio.sleep(1)
                raise NoEffect

            await flow.step("log", order.act, "log")
            await asyncio.gather(reserve("a", order.pause), reserve("b", 0), fail())

        order.use(trip)

    async def test_the_undo_of_another_does_not_cover_it(self, order):
        order.pause = 2
        text = (await order.send()).text
        assert (ALL_UNDONE in text, await order.is_stuck(), order.effects) == (False, True, ["log", "a", "b"])

    async def test_its_own_undo_covers_it(self, order):
        order.pause = 0.5
        await order.send()
        assert (await order.is_stuck(), order.effects[3:]) == (False, ["undo a", "undo b"])


async def test_one_undo_covers_the_steps_of_a_gather_that_is_over(order):
    async def both(flow: Flow):
        await asyncio.gather(flow.step("a", order.act, "a"), flow.step("b", order.act, "b"))
        flow.on_failure(flow.step, "undo", order.act, "undo")
        raise NoEffect

    order.use(both)
    await order.send()
    assert order.effects == ["a", "b", "undo"]


async def test_the_undo_of_one_helper_does_not_cover_another_that_has_failed(order):
    async def slow() -> None:
        await asyncio.sleep(5)
        order.effects.append("b")

    async def both(flow: Flow):
        async def fails_too_early():
            await flow.step("a", order.act, "a")
            await asyncio.sleep(1)
            raise NoEffect

        async def reserve():
            await flow.step("b", slow)
            flow.on_failure(flow.step, "undo b", order.act, "undo b")

        await asyncio.gather(fails_too_early(), reserve())

    order.use(both)
    await order.send()
    assert (order.effects, await order.is_stuck()) == (["a", "b"], True)


async def test_the_undo_of_a_helper_does_not_cover_a_step_of_the_handler_beside_it(order):
    async def trip(flow: Flow):
        async def reserve():
            await flow.step("room", order.act, "room")
            flow.on_failure(flow.step, "undo room", order.act, "undo room")

        reserving = asyncio.create_task(reserve())
        await flow.step("pay", order.act, "pay")
        await reserving
        raise NoEffect

    order.use(trip)
    text = (await order.send()).text
    assert (ALL_UNDONE in text, await order.is_stuck(), order.effects) == (False, True, ["pay", "room"])


class TestAStepThatRunsInATaskOfItsOwn:
    """As it does in `gather`, in `shield`, and before Python 3.12 in `wait_for`."""

    async def reserve(self, order, flow):
        await asyncio.sleep(1)
        await asyncio.shield(flow.step("room", order.act, "room"))
        flow.on_failure(flow.step, "undo room", order.act, "undo room")

    async def test_that_of_the_handler_is_not_covered_by_a_helper_beside_it(self, order):
        async def trip(flow: Flow):
            await asyncio.gather(flow.step("pay", order.act, "pay"), self.reserve(order, flow))
            raise NoEffect

        order.use(trip)
        text = (await order.send()).text
        assert (ALL_UNDONE in text, await order.is_stuck(), order.effects) == (False, True, ["pay", "room"])

    async def test_that_of_a_failed_helper_is_not_covered_by_another(self, order):
        async def trip(flow: Flow):
            async def fails_too_early():
                await asyncio.shield(flow.step("pay", order.act, "pay"))
                await asyncio.sleep(2)
                raise NoEffect

            await asyncio.gather(fails_too_early(), self.reserve(order, flow))

        order.use(trip)
        text = (await order.send()).text
        assert (ALL_UNDONE in text, await order.is_stuck(), order.effects) == (False, True, ["pay", "room"])

    async def test_that_of_a_helper_is_covered_by_its_own_undo(self, order):
        async def trip(flow: Flow):
            await asyncio.gather(self.reserve(order, flow))
            raise NoEffect

        order.use(trip)
        await order.send()
        assert (await order.is_stuck(), order.effects) == (False, ["room", "undo room"])


class TestAStepThatTheHandlerPassesToAHelper:
    async def with_undo(self, order, flow, step, name, pause):
        await step
        await asyncio.sleep(pause)
        flow.on_failure(flow.step, f"undo {name}", order.act, f"undo {name}")

    async def test_the_undo_of_another_helper_does_not_cover_it(self, order):
        async def trip(flow: Flow):
            slow = self.with_undo(order, flow, flow.step("a", order.act, "a"), "a", 5)
            fast = self.with_undo(order, flow, flow.step("b", order.act, "b"), "b", 0)
            await asyncio.wait([asyncio.create_task(slow), asyncio.create_task(fast)], timeout=1)
            raise NoEffect

        order.use(trip)
        text = (await order.send()).text
        assert (ALL_UNDONE in text, await order.is_stuck(), order.effects) == (False, True, ["a", "b"])

    async def test_its_undo_does_not_cover_a_step_of_the_handler_beside_it(self, order):
        async def trip(flow: Flow):
            pay = flow.step("pay", order.act, "pay")
            await asyncio.gather(pay, self.with_undo(order, flow, flow.step("a", order.act, "a"), "a", 0))
            raise NoEffect

        order.use(trip)
        text = (await order.send()).text
        assert (ALL_UNDONE in text, await order.is_stuck(), order.effects) == (False, True, ["pay", "a"])

    async def test_the_undo_of_that_helper_covers_it(self, order):
        async def trip(flow: Flow):
            await asyncio.gather(self.with_undo(order, flow, flow.step("a", order.act, "a"), "a", 0))
            raise NoEffect

        order.use(trip)
        await order.send()
        assert (await order.is_stuck(), order.effects) == (False, ["a", "undo a"])
