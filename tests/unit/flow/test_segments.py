"""A long journal, whose older part moves out of the checkpoints."""

import asyncio
import contextlib

import pytest

from mrtr_state import Flow, NoEffect, Policy, interactive, testing
from mrtr_state.core.ledger.records import Record
from mrtr_state.core.protocol import limits, replace
from mrtr_state.core.tokens import Binding
from mrtr_state.flow.archive import SEGMENT_BYTES, Archive
from mrtr_state.flow.journal import FlowError, Journal, JournalEntry
from tests.desk import says
from tests.unit.flow.order import DIES_AFTER, DIES_BEFORE, Order

ITEMS = [f"item {number}" for number in range(12)]
PADDING = "x" * (SEGMENT_BYTES // 3)


@pytest.fixture
def order(desk, tmp_path):
    order = Order(desk, tmp_path)
    order.use(ships(order))
    return order


def ships(order, how="ensure", items=ITEMS, padding=PADDING):
    async def ship(item: str) -> str:
        return await order.act(item) + padding

    async def ship_all(flow: Flow):
        shipped = [await getattr(flow, how)(item, ship, item) for item in items]
        return shipped == [item + padding for item in items]

    return ship_all


def segment_ids(desk):
    return [id for id in desk.snapshot() if len(id) == 32]


async def live_segments(desk):
    await asyncio.sleep(1)
    return [id for id in segment_ids(desk) if await desk.read(id)]


async def dies_late(order, mishap=DIES_BEFORE):
    order.goes_wrong(**{ITEMS[10]: mishap})
    await order.crash()
    assert len(segment_ids(order.desk)) > 1


async def test_a_short_flow_writes_no_segment(order, desk):
    order.use(ships(order, padding=""))
    await order.send()
    assert [len(write.id) for write in desk.writes] == [64] * (len(ITEMS) + 2)


async def test_the_bytes_written_grow_with_the_steps(order, desk):
    written = []
    for count in (200, 2000):
        desk.writes.clear()
        order.use(ships(order, items=list(map(str, range(count))), padding="x" * 200), key=str(count))
        assert (await order.send()).text == "True"
        written.append(sum(len(write.data) for write in desk.writes))
    assert written[1] <= 13 * written[0]


@pytest.mark.parametrize("item", ITEMS)
async def test_a_retry_gets_every_result_without_running_its_step_again(order, item):
    order.goes_wrong(**{item: DIES_BEFORE})
    await order.crash()
    assert ((await order.send()).text, order.effects) == ("True", ITEMS)


async def test_it_resumes_after_a_second_crash(order):
    order.goes_wrong(**{ITEMS[4]: DIES_BEFORE, ITEMS[10]: DIES_BEFORE})
    await order.crash()
    await order.crash()
    assert ((await order.send()).text, order.effects) == ("True", ITEMS)


async def test_a_journal_past_one_mebibyte_resumes(order):
    order.use(ships(order, padding="x" * limits.MIB))
    await dies_late(order)
    assert ((await order.send()).text, order.effects) == ("True", ITEMS)


async def test_a_settled_step_follows_the_segments(order):
    order.use(ships(order, "step"))
    await dies_late(order, DIES_AFTER)
    await order.settle(ITEMS[10], f'"{ITEMS[10]}{PADDING}"'.encode())
    assert ((await order.send()).text, order.effects) == ("True", ITEMS)


async def test_a_caught_refusal_in_a_segment_is_raised_again(order):
    async def skips(flow: Flow):
        with contextlib.suppress(NoEffect):
            await flow.step("gift", order.act, "gift")
        return await ships(order)(flow)

    order.use(skips)
    order.goes_wrong(gift=NoEffect("None left."))
    await dies_late(order)
    assert ((await order.send()).text, order.effects) == ("True", ITEMS)


async def test_an_answer_before_the_segments_holds_after_a_crash(order):
    async def asks_first(flow: Flow):
        await flow.confirm("sure", "Sure?")
        return await ships(order)(flow)

    order.use(asks_first)
    question = await order.send()
    order.goes_wrong(**{ITEMS[10]: DIES_BEFORE})
    await order.crash(question.token, {"sure": {"action": "accept", "content": {"sure": True}}})
    assert ((await order.send()).text, order.effects) == ("True", ITEMS)


async def test_a_question_after_the_segments_carries_the_whole_journal(order, desk):
    async def asks_last(flow: Flow):
        shipped = await ships(order)(flow)
        return await flow.confirm("sure", "Sure?") and shipped

    order.use(asks_last)
    question = await order.send()
    assert await live_segments(desk) == []
    assert ((await order.answer(question)).text, order.effects) == ("True", ITEMS)


async def test_steps_in_segments_go_stale_with_the_answer_before_them(order):
    claim = order.ledger.new_claim(bytes(32), None, Record("running", Binding(b"", b"", b""), 60))
    journal = Journal(notes={"room": JournalEntry("ask", answer={"action": "accept"})})
    journal.notes["book"] = JournalEntry("step", value="x" * SEGMENT_BYTES)
    archive = Archive(journal)
    await archive.move_out(claim)
    journal.withdraw("room")
    await archive.move_out(claim)
    loaded = await Archive.load(claim, archive.dump().decode(), tuple(archive.moved.names))
    assert (loaded.journal.notes, loaded.journal.notes["book"].stale) == (journal.notes, True)


@pytest.mark.parametrize("reruns", [False, True])
@pytest.mark.parametrize("damage", ["lost", "unreadable", "another's"])
async def test_without_a_segment_no_step_runs_again(order, desk, damage, reruns):
    desk.configure(policy=Policy(rerun_after_crash=reruns))
    await dies_late(order)
    records, (first, second, *_) = order.ledger.records, map(bytes.fromhex, segment_ids(desk))
    if damage == "another's":
        await records.swap(first, first, first, (await records.read(second)).record)
    else:
        await desk.swap(first.hex(), first, first, b"noise", 0 if damage == "lost" else 600)
    replies = [await order.send(), await order.send()]
    assert ([reply.reason for reply in replies], order.effects) == (["outcome_unknown"] * 2, ITEMS[:10])
    assert (await order.show())["phase"] == "dead"


async def test_a_segment_that_cannot_be_read_now_is_read_by_the_next_retry(order, desk):
    await dies_late(order)
    desk.a.link.faults += [None, None, "lost request"]
    assert (await order.send()).reason == "in_progress"
    assert ((await order.send()).text, order.effects) == ("True", ITEMS)


async def times_out_reading_segments(order, monkeypatch):
    read = order.desk.read

    async def reads_segments_slowly(id):
        await asyncio.sleep(2 * (len(id) == 32))
        return await read(id)

    async def impatient(call):
        try:
            return await asyncio.wait_for(order.raising(call), 1)
        except TimeoutError:
            return says("Timed out.", isError=True)

    with monkeypatch.context() as patch:
        patch.setattr(order.desk, "read", reads_segments_slowly)
        await order.send(handler=impatient)


async def test_a_time_limit_that_strikes_while_the_segments_are_read_leaves_the_flow_listed(order, monkeypatch):
    await dies_late(order, DIES_AFTER)
    await times_out_reading_segments(order, monkeypatch)
    assert (await order.is_stuck(), order.effects) == (True, ITEMS[:11])


async def test_a_ruling_outlasts_a_retry_that_could_not_read_the_segments(order, desk):
    desk.configure(policy=Policy(rerun_after_crash=True))
    order.use(ships(order, "step"), resume=False)
    await dies_late(order, DIES_AFTER)
    await order.settle(ITEMS[10], f'"{ITEMS[10]}{PADDING}"'.encode())
    desk.a.link.faults += [None, None, "lost request"]
    assert (await order.send()).reason == "in_progress"
    assert ((await order.send()).text, order.effects) == ("True", ITEMS)


async def test_a_ruling_outlasts_a_time_limit_that_strikes_while_the_segments_are_read(order, desk, monkeypatch):
    desk.configure(policy=Policy(rerun_after_crash=True))
    order.use(ships(order, "step"), resume=False)
    await dies_late(order, DIES_AFTER)
    await order.settle(ITEMS[10], f'"{ITEMS[10]}{PADDING}"'.encode())
    await times_out_reading_segments(order, monkeypatch)
    assert ((await order.send()).text, order.effects) == ("True", ITEMS)


@pytest.mark.parametrize("fault", ["lost request", "lost reply"])
async def test_entries_whose_segment_was_not_written_stay_in_the_checkpoint(order, desk, fault):
    doomed = desk.worker()
    doomed.link.faults += [None] * 4 + [fault]
    order.goes_wrong(**{ITEMS[3]: DIES_BEFORE})
    await desk.crash(on=doomed, **order.leg)
    assert (await order.ledger.records.read(order.record[1])).record.checkpoint.segments == ()
    await asyncio.sleep(31)
    assert ((await order.send()).text, order.effects) == ("True", ITEMS)


async def test_a_segment_that_the_store_turns_away_is_not_named(order, desk, monkeypatch):
    swap = desk.swap

    async def keeps_no_segment(id, *arguments, **options):
        return None if len(id) == 32 else await swap(id, *arguments, **options)

    monkeypatch.setattr(desk, "swap", keeps_no_segment)
    order.goes_wrong(**{ITEMS[10]: DIES_BEFORE})
    await order.crash()
    assert ((await order.send()).text, order.effects) == ("True", ITEMS)


async def test_a_part_of_a_journal_does_not_load_alone(order):
    await dies_late(order)
    checkpoint = (await order.ledger.records.read(order.record[1])).record.checkpoint
    with pytest.raises(FlowError):
        Journal.load(checkpoint.state.decode())


async def test_a_checkpoint_that_has_lost_a_question_runs_nothing(order):
    async def asks_first(flow: Flow):
        await flow.confirm("sure", "Sure?")
        return await ships(order)(flow)

    order.use(asks_first)
    order.goes_wrong(**{ITEMS[10]: DIES_BEFORE})
    await order.crash((await order.send()).token, {"sure": {"action": "accept", "content": {"sure": True}}})
    records, flow = order.record
    seen = await records.read(flow)
    checkpoint = replace(seen.record.checkpoint, newer_journal=b'{"format":2,"notes":{}}')
    await records.swap(flow, seen.version, seen.version, replace(seen.record, lease=0, checkpoint=checkpoint))
    await order.send()
    assert (order.effects, await order.is_stuck()) == (ITEMS[:10], True)


@pytest.mark.parametrize("ending", ["succeeds", "fails", "resumes", "is resolved", "is freed"])
async def test_the_segments_go_when_the_flow_ends(order, desk, ending):
    if ending in ("succeeds", "fails"):
        order.goes_wrong(**{ITEMS[10]: NoEffect("Declined.") if ending == "fails" else None})
        await order.send()
    else:
        await dies_late(order)
        ends = {"resumes": order.send, "is resolved": order.resolve, "is freed": lambda: order.free(force=True)}
        await ends[ending]()
    assert (any(len(write.id) == 32 for write in desk.writes), await live_segments(desk)) == (True, [])


async def test_the_segments_stay_for_a_retry_weeks_later(order):
    order.use(ships(order, "step"))
    await dies_late(order)
    await asyncio.sleep(29 * 86_400)
    await order.settle(ITEMS[10])
    assert ((await order.send()).text, order.effects) == ("True", ITEMS)


async def test_the_segments_stay_after_retry_later(order):
    order.goes_wrong(**{ITEMS[10]: TimeoutError()})
    assert (await order.send()).reason == "retry_later"
    await asyncio.sleep(1)
    assert ((await order.send()).text, order.effects) == ("True", [*ITEMS[:11], *ITEMS[10:]])


async def test_a_worker_that_lost_its_claim_removes_no_segment(order, desk):
    paused = desk.worker()
    order.goes_wrong(**{ITEMS[7]: DIES_BEFORE, ITEMS[10]: TimeoutError()})
    first = asyncio.create_task(order.send(on=paused))
    await asyncio.sleep(1)
    paused.link.down = True
    await asyncio.sleep(40)
    assert (await order.send()).reason == "retry_later"
    paused.link.down = False
    await first
    await asyncio.sleep(1)
    assert (await order.send()).text == "True"


async def test_the_store_shows_nothing_of_a_segment(order, desk):
    await order.send()
    assert [write for write in desk.writes if b"xxxxxxxx" in write.data] == []


async def test_a_reply_counts_the_steps_that_it_does_not_name(order):
    order.use(ships(order, "step", list(map(str, range(300))), "x" * 200))
    order.goes_wrong(**{"250": DIES_BEFORE})
    await order.crash()
    earlier = (await order.show())["earlier"]
    assert f"Steps that finished: {earlier} earlier ones, then '{earlier}', " in (await order.send()).text


async def test_past_the_limit_it_is_logged_once(order, caplog):
    order.use(ships(order, padding="x" * 2 * limits.MIB))
    assert (await order.send()).text == "True"
    assert caplog.text.count("too large for a checkpoint") == 1


async def test_past_the_limit_no_step_runs_again(order):
    order.use(ships(order, padding="x" * 2 * limits.MIB))
    await dies_late(order)
    assert ((await order.send()).reason, order.effects) == ("outcome_unknown", ITEMS[:10])


async def test_crashes_visits_each_step_of_a_long_flow():
    def pad() -> str:
        return PADDING

    @interactive(resume=True)
    async def pads(flow: Flow):
        return len([await flow.ensure(item, pad) for item in ITEMS])

    crashes = [crash async for crash in testing.crashes(pads, {})]
    assert ({crash.result for crash in crashes}, crashes[-1].point) == ({len(ITEMS)}, "before the reply went out")
