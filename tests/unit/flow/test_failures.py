"""What becomes of a flow whose handler raises, where it has no undo to run."""

import asyncio
import contextlib

import pytest
import sqlalchemy as sa

from mrtr_state import Declined, Flow, NoEffect, Policy, Refused
from mrtr_state.core.protocol import outcomes
from tests.desk import says
from tests.unit.flow.order import DAY, DIES_AFTER, DIES_BEFORE, answers

WHOLE = ["hold", "book", "pay", "mail"]
PAID_AGAIN = ["hold", "book", "pay", "pay", "mail"]


class TestNoStepActed:
    @pytest.mark.parametrize("instead", [None, ValueError("Sorry")])
    async def test_a_refused_first_step_frees_the_key_whatever_the_handler_raises(self, order, instead):
        async def hold(flow: Flow):
            try:
                return await flow.step("hold", order.act, "hold")
            except NoEffect as error:
                raise instead or error from None

        order.use(hold)
        order.goes_wrong(hold=NoEffect("Sold out."))
        await order.send()
        assert ((await order.show())["phase"], (await order.send()).text) == ("freed", "hold")

    @pytest.mark.parametrize("error", [Refused("outcome_unknown"), Refused("in_progress")])
    async def test_a_handlers_own_doubt_after_a_refused_step_keeps_the_key(self, order, error):
        async def hold(flow: Flow):
            with contextlib.suppress(NoEffect):
                return await flow.step("hold", order.act, "hold")
            raise error

        order.use(hold)
        order.goes_wrong(hold=NoEffect())
        await order.send()
        assert ((await order.send()).reason, await order.is_stuck(), order.effects) == ("outcome_unknown", True, [])

    async def test_a_takeover_frees_no_key(self, order):
        order.goes_wrong(hold=DIES_BEFORE)
        await order.crash()
        await order.settle("hold")
        order.goes_wrong(hold=NoEffect("Sold out."))
        await order.send()
        assert ((await order.send()).replayed, order.effects) == (True, [])


class TestADatabaseThatCannotBeReached:
    @pytest.fixture
    def books(self, order):
        async def books(flow: Flow):
            await flow.step("hold", order.act, "hold")
            await flow.confirm("sure", "Sure?")
            return await flow.transact("book", order.no_books, order.write, "book")

        return books

    @pytest.mark.parametrize(("key", "reason"), [("k", "retry_later"), (None, None)])
    async def test_the_same_answer_works_later(self, order, books, tmp_path, key, reason):
        order.use(books, resume=False, key=key)
        question = await order.send()
        assert (await order.answer(question)).reason == reason
        (tmp_path / "later").mkdir()
        assert ((await order.answer(question)).text, order.effects) == ("book", ["hold", "book"])

    async def test_a_leg_that_has_run_a_step_is_not_given_back(self, order):
        async def books(flow: Flow):
            await flow.step("hold", order.act, "hold")
            await flow.transact("book", order.no_books, order.write, "book")

        order.use(books)
        assert ([(await order.send()).reason for _ in range(2)], order.effects) == (["retry_later"] * 2, ["hold"])


class TestARetryThatStopsShort:
    @pytest.fixture
    async def unpaid(self, order):
        """Its first step makes its own check true."""

        async def refund(flow: Flow):
            if "book" in order.effects and order.checks:
                raise order.checks.pop()
            await flow.step("book", order.act, "book")
            return await flow.ensure("pay", order.act, "pay")

        order.use(refund)
        order.checks = [NoEffect("Already refunded.")]
        order.goes_wrong(pay=DIES_BEFORE)
        await order.crash()

    @pytest.mark.parametrize("error", [NoEffect("Already refunded."), ValueError("Already refunded")])
    async def test_the_caller_hears_how_far_it_got(self, order, unpaid, error):
        order.checks = [error]
        text = (await order.send()).text
        assert "Already refunded. Steps that ran: 'book', 'pay'." in text and "The call is unfinished." in text

    async def test_it_stays_listed(self, order, unpaid):
        await order.send()
        assert await order.is_stuck()

    async def test_the_log_names_the_cure(self, order, unpaid, caplog):
        await order.send()
        assert "flow.remember" in caplog.text

    async def test_a_later_retry_goes_on(self, order, unpaid):
        await order.send()
        assert ((await order.send()).text, order.effects) == ("pay", ["book", "pay"])

    @pytest.mark.parametrize("raises", [False, True])
    async def test_a_framework_that_fails_before_the_handler_leaves_the_flow_as_it_was(self, order, raises):
        async def dependency(call):
            return 1 / 0 if raises else says("No database.", isError=True)

        order.goes_wrong(pay=TimeoutError())
        await order.send()
        with contextlib.suppress(ZeroDivisionError):
            assert "Step in doubt: 'pay'." in (await order.send(handler=dependency)).text
        assert (await order.is_stuck(), (await order.send()).text) == (True, "Ordered.")


class TestAStepThatIsSafeToRepeat:
    async def test_the_reply_adds_retry_later_to_the_frameworks_words(self, order):
        order.goes_wrong(pay=TimeoutError("The bank is slow"))
        reply = await order.send()
        assert (reply.reason, reply.text) == ("retry_later", f"Failed: The bank is slow. {Refused('retry_later')}")

    async def test_nothing_is_undone_beside_its_doubt(self, order):
        order.goes_wrong(pay=TimeoutError())
        await order.send()
        assert (order.effects, await order.is_stuck()) == (["hold", "book", "pay"], True)

    async def test_the_same_key_goes_on(self, order):
        order.goes_wrong(pay=TimeoutError())
        await order.send()
        assert ((await order.send()).text, order.effects, await order.is_stuck()) == ("Ordered.", PAID_AGAIN, False)

    @pytest.mark.parametrize("kinder", [ValueError("Sorry"), NoEffect("Sorry."), Refused("forbidden")])
    async def test_kinder_words_change_nothing(self, order, kinder):
        async def pay(flow: Flow):
            try:
                return await flow.ensure("pay", order.act, "pay")
            except TimeoutError:
                raise kinder from None

        order.use(pay)
        order.goes_wrong(pay=TimeoutError())
        reply = await order.send()
        assert (reply.reason, outcomes.says_no_effect(reply)) == ("retry_later", False)
        assert (await order.send()).text == "pay"

    async def test_guard_handle_still_raises_the_handlers_exception(self, order):
        order.goes_wrong(pay=TimeoutError())
        with pytest.raises(TimeoutError):
            await order.send(handler=order.raising)

    async def test_an_error_reply_gets_the_reason_too(self, order):
        async def prompt(call):
            with contextlib.suppress(TimeoutError):
                await order.raising(call)
            return outcomes.error(-32603, "No prompt.")

        order.goes_wrong(pay=TimeoutError())
        assert (await order.send(handler=prompt)).reason == "retry_later"

    async def test_a_failure_without_a_text_gets_one(self, order):
        async def silent(call):
            with contextlib.suppress(TimeoutError):
                await order.raising(call)
            return {"result": {"content": [], "isError": True}}

        order.goes_wrong(pay=TimeoutError())
        assert (await order.send(handler=silent)).text == str(Refused("retry_later"))

    @pytest.mark.parametrize("asks", [False, True])
    async def test_without_a_key_the_reply_invites_nothing(self, order, asks):
        async def pay(flow: Flow):
            if asks:
                await flow.confirm("sure", "Sure?")
            await flow.ensure("pay", order.act, "pay")

        order.use(pay, key=None)
        order.goes_wrong(pay=TimeoutError())
        reply = await order.answer(await order.send()) if asks else await order.send()
        assert (reply.reason, "Step 'pay' may have acted." in reply.text, "again" in reply.text) == (None, True, False)

    async def test_a_first_leg_without_a_key_is_in_the_log(self, order, caplog):
        order.use(order.checkout, key=None)
        order.goes_wrong(pay=TimeoutError())
        await order.send()
        assert "needs a person" in caplog.text

    async def test_without_resume_it_ends_in_doubt(self, order):
        order.use(order.checkout, resume=False)
        order.goes_wrong(pay=TimeoutError())
        assert (await order.send()).reason is None
        assert ((await order.send()).replayed, await order.is_stuck(), order.effects) == (True, True, WHOLE[:3])

    async def test_a_later_refusal_says_nothing_of_the_first_try(self, order):
        order.mishaps["pay"] = [TimeoutError(), NoEffect("Declined.")]
        await order.send()
        assert (await order.send()).reason == "outcome_unknown"
        assert ((await order.show())["steps"]["pay"], order.effects) == ("in doubt", WHOLE[:3])

    async def test_the_handler_cannot_catch_that_refusal(self, order):
        async def pay(flow: Flow):
            try:
                await flow.ensure("pay", order.act, "pay")
            except NoEffect:
                await flow.step("void", order.act, "void")

        order.use(pay)
        order.mishaps["pay"] = [TimeoutError(), NoEffect()]
        assert [(await order.send()).reason for _ in range(2)] == ["retry_later", "outcome_unknown"]
        assert order.effects == ["pay"]


class TestATransactThatRollsBack:
    @pytest.fixture(autouse=True)
    def books(self, order):
        async def books(flow: Flow):
            await flow.step("hold", order.act, "hold")
            return await flow.transact("book", order.books, order.write, "book")

        order.use(books)

    async def test_it_can_be_tried_again(self, order):
        order.goes_wrong(book=ValueError("Deadlock"))
        assert ((await order.send()).reason, await order.is_stuck()) == ("retry_later", True)
        assert ((await order.send()).text, order.effects) == ("book", ["hold", "book"])

    async def test_no_effect_is_final(self, order):
        order.goes_wrong(book=NoEffect("The books are closed."))
        await order.send()
        assert ((await order.send()).text, await order.is_stuck()) == ("The books are closed.", False)


class TestAnyOtherDoubt:
    async def test_the_caller_hears_which_step_may_have_acted(self, order):
        order.goes_wrong(book=TimeoutError())
        text = (await order.send()).text
        assert "Step 'book' may have acted." in text and order.record[1].hex() in text

    async def test_it_ends_listed_with_nothing_undone(self, order):
        order.goes_wrong(book=TimeoutError())
        await order.send()
        assert ((await order.send()).replayed, await order.is_stuck(), order.effects) == (True, True, WHOLE[:2])

    async def test_rerun_after_crash_does_not_repeat_a_step_that_raised(self, desk, order):
        desk.configure(policy=Policy(rerun_after_crash=True))
        order.goes_wrong(book=TimeoutError())
        await order.send()
        assert ((await order.send()).replayed, order.effects) == (True, WHOLE[:2])

    async def test_a_clean_up_in_except_does_not_hide_it(self, order):
        async def pay(flow: Flow):
            try:
                await flow.ensure("pay", order.act, "pay")
            except TimeoutError:
                await flow.step("void", order.act, "void")
                raise

        order.use(pay)
        order.goes_wrong(pay=TimeoutError())
        assert ((await order.send()).reason, await order.is_stuck(), order.effects) == (None, True, ["pay", "void"])

    async def test_a_handler_that_returns_has_dealt_with_it(self, order):
        async def mail(flow: Flow):
            with contextlib.suppress(TimeoutError):
                await flow.step("mail", order.act, "mail")
            return "No mail."

        order.use(mail)
        order.goes_wrong(mail=TimeoutError())
        assert ((await order.send()).text, await order.is_stuck()) == ("No mail.", False)


class TestAQuestionBesideADoubt:
    """The price has changed since the payment timed out, so the retry asks again."""

    @pytest.fixture
    async def question(self, order):
        async def pay(flow: Flow):
            await flow.confirm("sure", order.text)
            return await flow.ensure("pay", order.act, "pay")

        order.use(pay)
        order.text = "Pay $5?"
        order.goes_wrong(pay=TimeoutError())
        await order.answer(await order.send())
        order.text = "Pay $6?"
        return await order.send()

    async def test_it_stays_listed_while_it_waits(self, order, question):
        await asyncio.sleep(29 * DAY)
        assert await order.is_stuck()

    async def test_it_stays_listed_after_a_bad_answer(self, order, question):
        await order.answer(question, "maybe")
        assert await order.is_stuck()

    async def test_three_bad_answers_leave_it_listed(self, order, question):
        for _ in range(3):
            question = await order.answer(question, "maybe")
        assert (question.reason, await order.is_stuck()) == ("invalid_answer", True)

    async def test_a_no_leaves_it_listed(self, order, question):
        assert ((await order.answer(question, False)).reason, await order.is_stuck()) == ("declined", True)

    async def test_a_yes_ends_the_doubt(self, order, question):
        assert ((await order.answer(question)).text, await order.is_stuck()) == ("pay", False)

    async def test_no_yes_counts_once_it_is_resolved(self, order, question):
        await order.resolve()
        assert ((await order.answer(question)).reason, order.effects) == ("already_answered", ["pay"])


class TestCaughtFailures:
    @pytest.fixture(autouse=True)
    def loop(self, order):
        async def loop(flow: Flow):
            refusals = []
            for item in "abcd":
                try:
                    await flow.ensure(item, order.act, item)
                except (NoEffect, ValueError) as error:
                    refusals.append(str(error))
            return refusals

        order.use(loop)

    async def test_a_caught_no_effect_is_raised_again_after_a_crash(self, order):
        order.goes_wrong(b=NoEffect("No b."), c=DIES_BEFORE)
        await order.crash()
        assert ((await order.send()).text, order.effects) == ("['No b.']", ["a", "c", "d"])

    @pytest.mark.parametrize("error", [type("SoldOut", (NoEffect,), {})(), ValueError()])
    async def test_any_other_caught_exception_ends_recovery(self, order, error):
        order.goes_wrong(b=error, c=DIES_AFTER)
        await order.crash()
        assert ((await order.send()).reason, "d" in order.effects) == ("outcome_unknown", False)

    async def test_its_journal_is_where_an_older_worker_does_not_look(self, order):
        order.goes_wrong(b=NoEffect(), c=DIES_BEFORE)
        await order.crash()
        records, flow = order.record
        checkpoint = (await records.read(flow)).record.checkpoint
        assert checkpoint.journal is None and checkpoint.newer_journal

    async def test_nothing_is_asked_after_it(self, order):
        async def asks(flow: Flow):
            with contextlib.suppress(NoEffect):
                await flow.step("a", order.act, "a")
            await flow.confirm("sure", "Sure?")

        order.use(asks)
        order.goes_wrong(a=NoEffect())
        assert "nothing more is asked" in (await order.send()).text


class TestAStuckRecord:
    @pytest.fixture(params=["resumable", "ended", "dead", "in an undo"])
    async def stuck(self, request, order):
        mishaps = {
            "resumable": {"pay": TimeoutError()},
            "ended": {"book": TimeoutError()},
            "dead": {"book": DIES_AFTER},
            "in an undo": {"pay": NoEffect(), "void": DIES_AFTER},
        }
        order.goes_wrong(**mishaps[request.param])
        await order.crash()
        return list(order.effects)

    async def test_its_key_stays_shut_for_thirty_days(self, order, stuck):
        await asyncio.sleep(30 * DAY - 60)
        await order.send()
        assert (await order.is_stuck(), order.effects) == (True, stuck)

    async def test_resolve_takes_it_off_the_list(self, order, stuck):
        await order.resolve()
        shown = await order.show()
        assert (shown["stuck"], shown["phase"], shown["resolved"]) == (False, "resolved", "olga: Paid by hand.")

    @pytest.mark.parametrize("reruns", [False, True])
    async def test_a_retry_hears_only_that_it_was_closed(self, desk, order, stuck, reruns):
        desk.configure(policy=Policy(rerun_after_crash=reruns))
        await order.resolve()
        reply = await order.send()
        assert (reply.reason, "operator has closed" in reply.text, order.effects) == ("already_done", True, stuck)

    async def test_once_resolved_it_lasts_for_retain(self, order, stuck):
        await order.resolve()
        await asyncio.sleep(DAY + 1)
        assert (await order.send()).text == "Ordered."

    async def test_the_command_that_free_names_works(self, order, stuck):
        with pytest.raises(ValueError, match=r"`mrtr-state (settle|resolve)`") as refusal:
            await order.free()
        doubts = [key for key, state in (await order.show())["steps"].items() if state == "in doubt"]
        await (order.settle(*doubts) if "settle`" in str(refusal.value) else order.resolve())
        assert (await order.show())["phase"] in ("settled", "resolved")


async def test_settle_names_resolve_for_a_flow_that_has_ended(order):
    order.goes_wrong(book=TimeoutError())
    await order.send()
    with pytest.raises(ValueError, match="mrtr-state resolve"):
        await order.settle("book")


async def test_resolve_leaves_a_record_that_is_not_stuck(order):
    await order.send()
    with pytest.raises(ValueError, match="not stuck"):
        await order.resolve()


@pytest.mark.parametrize("command", ["resolve", "show"])
async def test_a_command_says_when_there_is_no_such_record(order, command):
    await order.send()
    await asyncio.sleep(DAY + 1)
    with pytest.raises(ValueError, match="no such record"):
        await getattr(order, command)()


async def test_a_longer_retain_keeps_a_stuck_record_longer(desk, order):
    desk.configure(policy=Policy(retain=40 * DAY))
    order.goes_wrong(book=TimeoutError())
    await order.send()
    await asyncio.sleep(39 * DAY)
    assert await order.is_stuck()


@pytest.mark.parametrize(("days", "reason"), [(6, None), (8, "outcome_unknown")])
async def test_a_transact_in_doubt_is_tried_again_for_seven_days(desk, order, days, reason):
    async def books(flow: Flow):
        await flow.transact("book", order.books, dies_once)

    def dies_once(connection) -> None:
        if not order.effects:
            order.effects.append("tried")
            desk.a.link.down = True  # The store never hears how it ended.

    order.use(books)
    await order.send()
    await asyncio.sleep(days * DAY)
    assert (await order.send(on=desk.b)).reason == reason


async def test_a_transact_whose_earlier_try_holds_its_lock_stays_in_doubt(desk, order):
    impatient = sa.create_engine(order.books.url, connect_args={"timeout": 0}, poolclass=sa.NullPool)

    async def books(flow: Flow):
        await flow.transact("book", impatient, cut_off)

    def cut_off(connection) -> None:
        desk.a.link.down = True

    order.use(books)
    await order.send()
    await asyncio.sleep(700)
    desk.a.link.down = False
    with order.books.begin() as frozen:
        frozen.exec_driver_sql("DELETE FROM mrtr_state_receipts")
        reply = await order.send(on=desk.b)
    assert (reply.reason, (await order.show())["steps"]) == ("in_progress", {"book": "in doubt"})


class TestLabels:
    async def test_a_stuck_record_shows_its_label(self, desk, order):
        desk.configure(policy=Policy(label=lambda call: f"order {call.arguments['number']}"))
        order.goes_wrong(book=TimeoutError())
        await order.send(number=7)
        assert (await order.show())["label"] == "order 7"

    async def test_the_store_does_not_show_it(self, desk, order):
        desk.configure(policy=Policy(label=lambda call: "SECRET"))
        await order.send()
        assert not any(b"SECRET" in write.data for write in desk.writes)

    async def test_a_long_one_is_cut(self, desk, order):
        desk.configure(policy=Policy(label=lambda call: "x" * 999))
        await order.send()
        assert (await order.show())["label"] == "x" * 200

    async def test_one_that_raises_does_not_stop_the_call(self, desk, order):
        desk.configure(policy=Policy(label=lambda call: call.arguments["missing"]))
        assert ((await order.send()).text, (await order.show())["label"]) == ("Ordered.", None)


async def test_the_flow_knows_its_call_without_the_token(order):
    async def who(flow: Flow):
        await flow.confirm("sure", "Sure?")
        return flow.call.principal, flow.call.token, flow.call.state

    order.use(who)
    assert (await order.answer(await order.send())).text == "('alice', None, None)"


class TestAFrameworksOwnTimeLimit:
    """It cancels the handler inside the leg, and makes an ordinary error of that."""

    @pytest.fixture
    def impatient(self, order):
        async def impatient(call):
            try:
                async with asyncio.timeout(5):
                    return await order.raising(call)
            except TimeoutError:
                return says("Timed out.", isError=True)

        return impatient

    async def test_a_step_in_doubt_stays_listed(self, order, impatient):
        order.goes_wrong(book=DIES_AFTER)
        reply = await order.send(handler=impatient)
        assert (reply.reason, await order.is_stuck(), order.effects) == ("outcome_unknown", True, WHOLE[:2])

    async def test_the_same_key_goes_on(self, order, impatient):
        order.goes_wrong(pay=DIES_BEFORE)
        await order.send(handler=impatient)
        assert ((await order.send()).text, order.effects) == ("Ordered.", WHOLE)

    async def test_the_same_key_finishes_the_undos(self, order, impatient):
        order.goes_wrong(pay=NoEffect(), release=DIES_BEFORE)
        await order.send(handler=impatient)
        await order.send()
        assert order.effects == ["hold", "book", "void", "release"]

    async def test_before_any_step_it_is_an_ordinary_failure(self, order, impatient):
        async def slow(flow: Flow):
            await asyncio.sleep(10)

        order.use(slow)
        assert ((await order.send(handler=impatient)).text, await order.is_stuck()) == ("Timed out.", False)


class TestATimeLimitThatLeavesTheHandlerRunning:
    @pytest.fixture
    def impatient(self, order):
        async def impatient(call):
            self.left = asyncio.create_task(order.leg["handler"](call))
            await asyncio.wait([self.left], timeout=5)
            return says("Timed out.", isError=True)

        return impatient

    async def test_a_step_in_doubt_stays_listed(self, order, impatient):
        order.goes_wrong(book=DIES_AFTER)
        reply = await order.send(handler=impatient)
        await asyncio.gather(self.left, return_exceptions=True)
        assert (reply.reason, await order.is_stuck(), order.effects) == ("outcome_unknown", True, WHOLE[:2])

    async def test_the_steps_of_an_earlier_leg_stay_listed(self, order, impatient):
        async def slow(flow: Flow):
            await flow.ensure("hold", order.act, "hold")
            flow.on_failure(flow.ensure, "release", order.act, "release")
            await flow.confirm("sure", "Sure?")
            await asyncio.sleep(10)
            await flow.step("pay", order.act, "pay")

        order.use(slow)
        question = await order.send()
        await order.send(question.token, answers(question, True), handler=impatient)
        await asyncio.gather(self.left, return_exceptions=True)
        assert (await order.is_stuck(), order.effects) == (True, ["hold"])

    async def test_a_step_whose_checkpoint_was_under_way_runs_once(self, order, impatient, desk, monkeypatch):
        swap = desk.swap

        async def slowly(*args, **kwargs):
            await asyncio.sleep(2)
            return await swap(*args, **kwargs)

        async def pays(flow: Flow):
            await flow.step("hold", order.act, "hold")
            await asyncio.sleep(1)
            await flow.step("pay", order.act, "pay")

        monkeypatch.setattr(desk, "swap", slowly)
        order.use(pays)
        await order.send(handler=impatient)
        await asyncio.gather(self.left, return_exceptions=True)
        await order.send()
        assert order.effects == ["hold", "pay"]


async def test_a_handler_that_awaits_the_step_that_it_cancelled_stays_listed(order):
    async def gives_up(flow: Flow):
        paying = asyncio.create_task(flow.step("pay", order.act, "pay"))
        await asyncio.sleep(5)
        paying.cancel()
        await paying

    order.use(gives_up)
    order.goes_wrong(pay=DIES_AFTER)
    await order.send()
    assert (await order.is_stuck(), order.effects) == (True, ["pay"])


class TestAWrapperThatMakesAResultOfTheError:
    """A decorator or middleware above `@interactive`, whose reply is not marked as an error."""

    @pytest.fixture
    def lenient(self, order):
        async def lenient(call):
            try:
                return await order.raising(call)
            except TimeoutError:
                return says("Sorry.") if call.method == "tools/call" else {"result": {"messages": []}}

        return lenient

    @pytest.mark.parametrize("method", ["tools/call", "prompts/get"])
    async def test_a_step_in_doubt_stays_listed(self, order, lenient, method):
        order.goes_wrong(book=TimeoutError())
        await order.send(handler=lenient, call={"method": method})
        shown = await order.show()
        assert (shown["stuck"], shown["steps"].get("book"), order.effects) == (True, "in doubt", WHOLE[:2])

    async def test_the_caller_hears_to_keep_its_key(self, order, lenient):
        order.goes_wrong(pay=TimeoutError())
        assert (await order.send(handler=lenient)).text == f"Sorry. {Refused('retry_later')}"


class TestAWrapperThatMakesAResultInPlaceOfTheHandler:
    async def busy(self, call):
        return says("Try later.") if call.method == "tools/call" else {"result": {"messages": []}}

    @pytest.mark.parametrize("method", ["tools/call", "prompts/get"])
    async def test_a_step_in_doubt_stays_listed(self, order, method):
        order.goes_wrong(pay=TimeoutError())
        await order.send(call={"method": method})
        await order.send(handler=self.busy, call={"method": method})
        shown = await order.show()
        assert (shown["stuck"], shown["steps"].get("pay"), order.effects) == (True, "in doubt", WHOLE[:3])

    async def test_the_undos_of_an_earlier_leg_stay_listed(self, order):
        async def holds(flow: Flow):
            await flow.ensure("hold", order.act, "hold")
            flow.on_failure(flow.ensure, "release", order.act, "release")
            await flow.confirm("sure", "Sure?")

        order.use(holds)
        question = await order.send()
        await order.send(question.token, answers(question, True), handler=self.busy)
        assert (await order.is_stuck(), order.effects) == (True, ["hold"])


class TestADeployThatChangesTheKindOfAStepInDoubt:
    @pytest.fixture(params=["step", "transact"])
    async def deployed(self, request, order):
        async def changed(flow: Flow):
            if request.param == "step":
                return await flow.step("hold", order.act, "hold")
            return await flow.transact("hold", order.books, order.write, "hold")

        order.goes_wrong(hold=TimeoutError())
        await order.send()
        order.use(changed)

    async def test_it_is_not_tried_again(self, order, deployed):
        reasons = [(await order.send()).reason for _ in range(2)]
        assert (reasons, await order.is_stuck(), order.effects) == (["outcome_unknown"] * 2, True, ["hold"])

    @pytest.mark.parametrize(("result", "effects"), [(b'"hold"', ["hold"]), (None, ["hold", "hold"])])
    async def test_it_goes_on_once_it_is_settled(self, order, deployed, result, effects):
        await order.send()
        await order.settle("hold", result)
        assert ((await order.send()).text, order.effects) == ("hold", effects)


async def test_a_return_after_a_caught_no_does_not_hide_an_earlier_doubt(order):
    async def pay(flow: Flow):
        try:
            await flow.confirm("sure", order.text)
        except Declined:
            return "Nothing was paid."
        return await flow.ensure("pay", order.act, "pay")

    order.use(pay)
    order.text = "Pay $5?"
    order.goes_wrong(pay=TimeoutError())
    await order.answer(await order.send())
    order.text = "Pay $6?"
    text = (await order.answer(await order.send(), False)).text
    assert ("Step 'pay' may have acted." in text, await order.is_stuck(), order.effects) == (True, True, ["pay"])


class TestRerunAfterCrashWhereNoCrashLeftTheDoubt:
    @pytest.fixture(autouse=True)
    def reruns(self, desk):
        desk.configure(policy=Policy(rerun_after_crash=True))

    async def test_a_plain_undo_that_raised_is_not_repeated(self, order):
        order.goes_wrong(pay=NoEffect(), void=TimeoutError())
        await order.send()
        assert ((await order.send()).reason, order.effects) == ("outcome_unknown", ["hold", "book", "void"])

    async def test_a_plain_undo_that_passed_its_own_timeout_is_not_repeated(self, order):
        async def books(flow: Flow):
            await flow.step("book", order.act, "book")
            flow.on_failure(lambda: asyncio.wait_for(flow.step("void", order.act, "void"), 5))
            raise NoEffect

        order.use(books)
        order.goes_wrong(void=DIES_AFTER)
        await order.send()
        assert ((await order.send()).reason, order.effects) == ("outcome_unknown", ["book", "void"])

    async def test_that_undo_can_be_settled(self, order):
        order.goes_wrong(pay=NoEffect(), void=TimeoutError())
        await order.send()
        await order.settle("void", b'"void"')
        await order.send()
        assert (order.effects, await order.is_stuck()) == (["hold", "book", "void", "release"], False)

    async def test_a_step_that_was_settled_with_a_result_that_does_not_fit_is_not_repeated(self, order):
        order.goes_wrong(book=DIES_AFTER)
        await order.crash()
        await order.settle("book", b"[]")
        assert ([(await order.send()).reason for _ in range(2)], order.effects) == (["outcome_unknown"] * 2, WHOLE[:2])


class TestSeveralDoubts:
    """The payment times out, and so does the alert that the handler sends about it."""

    @pytest.fixture(autouse=True)
    def alerts(self, order):
        async def alerts(flow: Flow):
            try:
                await flow.ensure("pay", order.act, "pay")
            except TimeoutError:
                await flow.step("alert", order.act, "alert")

        order.use(alerts)
        order.goes_wrong(pay=TimeoutError())

    async def test_show_names_each(self, order):
        order.goes_wrong(alert=TimeoutError())
        await order.send()
        assert (await order.show())["steps"] == {"pay": "in doubt", "alert": "in doubt"}

    async def test_a_retry_after_a_crash_hears_of_each(self, order):
        order.goes_wrong(alert=DIES_BEFORE)
        await order.crash()
        assert "Steps in doubt: 'pay', 'alert'." in (await order.send()).text

    async def test_free_refuses_to_forget_the_earlier_one(self, order):
        order.goes_wrong(alert=TimeoutError())
        await order.send()
        with pytest.raises(ValueError, match="'pay' may have run"):
            await order.free()
        await order.send()
        assert order.effects == ["pay", "alert"]


class TestAStepThatIsStillRunningWhenTheHandlerReturns:
    @pytest.fixture(autouse=True)
    def hurries(self, order):
        async def pay() -> None:
            await asyncio.sleep(10)
            await order.act("pay")

        async def hurries(flow: Flow):
            await asyncio.wait([asyncio.create_task(flow.step("pay", pay))], timeout=5)
            return "On its way."

        order.use(hurries)

    async def test_its_doubt_is_listed(self, order):
        order.goes_wrong(pay=TimeoutError())
        text = (await order.send()).text
        assert ("Step 'pay' may have acted." in text, await order.is_stuck(), order.effects) == (True, True, ["pay"])

    async def test_its_refusal_is_no_success(self, order):
        order.goes_wrong(pay=NoEffect())
        assert ("No step ran." in (await order.send()).text, order.effects) == (True, [])

    async def test_the_result_stands_if_it_ends_well(self, order):
        assert ((await order.send()).text, order.effects) == ("On its way.", ["pay"])

    async def test_its_doubt_is_listed_if_the_audit_hook_is_still_hearing_of_it(self, order, desk):
        async def slow(event):
            await asyncio.sleep(3 * (event.kind == "step"))

        async def hurries(flow: Flow):
            await asyncio.wait([asyncio.create_task(flow.step("pay", order.act, "pay"))], timeout=1)
            return "On its way."

        desk.configure(audit=slow)
        order.use(hurries)
        order.goes_wrong(pay=TimeoutError())
        await order.send()
        assert (await order.is_stuck(), order.effects) == (True, ["pay"])
