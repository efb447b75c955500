"""A refund desk on a real server, whose bank times out or declines, and the person on call."""

import json
import stat

import pytest

from mrtr_state import Refused
from tests.programs import LAST_RELEASE
from tests.scene import HOUR, RULES

KEYED = {"idempotency_key": "k", "order": "A7"}
PLAIN = KEYED | {"plain": True}
AUDITED = ("--guard", "tests.servers.audited_rules:guard")
ALL_BUT_ONE = [str(item) for item in range(200) if item != 50]
LONG, ALL_OF_THE_LONG = {"idempotency_key": "k", "items": 600}, [str(item) for item in range(600)]
on_both = pytest.mark.parametrize("framework", ["mcpserver", "fastmcp"])


def desk_with(scene, *mishaps, framework="mcpserver"):
    for mishap in mishaps:
        scene.mishap(mishap)
    return scene.start_a_refund_desk(framework)


async def ends_in_doubt(scene):
    desk_with(scene, "times out in pay")
    await scene.call(PLAIN)
    return scene.stuck()[0]["record"]


async def dies_in_a_long_loop(scene):
    desk_with(scene, "dies before 550")
    assert await scene.call(LONG, tool="pay_all") is None


async def test_a_long_loop_resumes_after_a_crash(scene):
    await dies_in_a_long_loop(scene)
    await scene.restart_once_dead()
    assert ((await scene.call(LONG, tool="pay_all")).text, scene.effects) == ("Refunded.", ALL_OF_THE_LONG)


async def test_list_passes_over_the_segments_of_a_journal(scene):
    await dies_in_a_long_loop(scene)
    assert len(scene.operator("list").stdout.splitlines()) == 1


async def test_show_counts_the_steps_that_it_does_not_name(scene):
    await dies_in_a_long_loop(scene)
    scene.time_passes(HOUR)
    lines = scene.operator("show", scene.stuck()[0]["record"]).stdout.splitlines()
    (earlier,) = [int(line.split()[1]) for line in lines if line.endswith("earlier ones: finished")]
    assert sum(line.startswith("step ") and line.endswith("finished") for line in lines) == 550 - earlier


async def test_a_bank_that_pays_before_it_times_out_leaves_the_books_alone(scene):
    desk_with(scene, "times out in pay")
    await scene.call(KEYED)
    assert (scene.effects, [each["steps"]["pay"] for each in scene.stuck()]) == (["book", "pay"], ["in doubt"])


@on_both
@pytest.mark.parametrize("mishaps", [(), ("is kind",)])
async def test_a_failure_that_a_retry_cures_says_so(scene, framework, mishaps):
    desk_with(scene, "times out in pay", *mishaps, framework=framework)
    reply = await scene.call(KEYED)
    assert (reply.reason, reply.text.endswith(str(Refused("retry_later")))) == ("retry_later", True)
    assert ("SECRET" in str(reply), "The bank is busy." in reply.text) == (False, bool(mishaps))
    assert ((await scene.call(KEYED)).text, scene.effects) == ("Refunded.", ["book", "pay", "pay"])


@on_both
async def test_a_retry_of_a_dead_undo_keeps_the_handlers_own_words(scene, framework):
    desk_with(scene, "refuses pay", "is kind", "dies before void", framework=framework)
    assert await scene.call(KEYED) is None
    await scene.restart_once_dead()
    assert ((await scene.call(KEYED)).text.startswith("The bank is busy."), scene.effects) == (True, ["book", "void"])


async def test_a_check_at_the_top_leaves_a_retried_flow_listed(scene):
    desk_with(scene, "dies before pay", "checks")
    await scene.call(KEYED)
    await scene.restart_once_dead()
    assert ("The call is unfinished." in (await scene.call(KEYED)).text, len(scene.stuck())) == (True, 1)
    assert ((await scene.call(KEYED)).text, scene.effects) == ("Refunded.", ["book", "pay"])


async def test_a_loop_with_one_refusal_resumes_after_a_crash(scene):
    desk_with(scene, "refuses 50", "dies before 100")
    await scene.call({"idempotency_key": "k"}, tool="pay_all")
    await scene.restart_once_dead()
    reply = await scene.call({"idempotency_key": "k"}, tool="pay_all")
    assert (reply.text, scene.effects) == ("Refunded.", ALL_BUT_ONE)


async def test_after_a_crash_in_an_undo_the_command_that_free_names_works(scene):
    desk_with(scene, "refuses pay", "dies after void")
    await scene.call(PLAIN)
    await scene.restart_once_dead()
    assert (await scene.call(PLAIN)).reason == "outcome_unknown"
    record = scene.stuck()[0]["record"]
    assert "mrtr-state settle" in scene.operator("free", record).stderr
    assert scene.operator("settle", record, "void", "--ran", "null").returncode == 0
    assert "has been undone" in (await scene.call(PLAIN)).text
    assert (scene.effects, scene.stuck()) == (["book", "void"], [])


async def test_a_stuck_record_does_not_lapse_after_a_day(scene):
    await ends_in_doubt(scene)
    scene.time_passes(29 * 24 * HOUR)
    assert ((await scene.call(PLAIN)).replayed, scene.effects) == (True, ["book", "pay"])


async def test_the_list_says_which_order_is_stuck(scene):
    await ends_in_doubt(scene)
    assert "  A7  pay: in doubt  undos left: 1" in scene.operator("list", "--stuck").stdout


async def test_resolve_closes_a_stuck_call(scene):
    scene.operator("resolve", await ends_in_doubt(scene), "--note", "Paid by hand.")
    assert ((await scene.call(PLAIN)).reason, scene.stuck(), scene.effects) == ("already_done", [], ["book", "pay"])


async def test_a_command_is_a_line_in_the_audit_log(scene):
    record, log = await ends_in_doubt(scene), scene.folder / "audit"
    scene.env["SUDO_USER"] = "olga"
    scene.operator("resolve", record, "--note", "Paid.", "--audit-log", log)
    scene.operator("free", record, "--force", "--audit-log", log)
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(line["kind"], line["record"], line["by"], line.get("note")) for line in lines] == [
        ("resolve", record, "olga", "Paid."),
        ("free", record, "olga", None),
    ]


async def test_a_command_reaches_the_hook_of_its_guard(scene):
    desk_with(scene, "times out in pay")
    await scene.call(KEYED)
    scene.operator("settle", scene.stuck()[0]["record"], "pay", "--ran", "null", *AUDITED)
    assert (scene.folder / "heard").read_text() == "settle\n"


async def test_only_its_owner_can_read_the_audit_log_of_a_guarded_server(scene, way):
    (log := scene.folder / "audit").touch(0o644)
    await scene.guard_the_depot(way, (*RULES, "--audit-log", str(log)), confirm=True)
    await scene.call({}, await scene.call({}), capabilities={"elicitation": {}})
    kinds = [json.loads(line)["kind"] for line in log.read_text().splitlines()]
    assert (kinds, stat.S_IMODE(log.stat().st_mode)) == (["question", "answer", "ending"], 0o600)


async def test_a_yes_runs_nothing_until_the_required_audit_takes_it(scene, way):
    await scene.guard_the_depot(way, AUDITED, confirm=True)
    question, plain = await scene.call({}), {"capabilities": {"elicitation": {}}}
    scene.mishap("no audit")
    assert ((await scene.call({}, question, **plain)).reason, scene.effects) == ("store_unavailable", [])
    (scene.folder / "no audit").unlink()
    await scene.call({}, question, **plain)
    assert len(scene.effects) == 1


class TestAWorkerOfTheLastRelease:
    @pytest.mark.parametrize("reruns", [False, True])
    @pytest.mark.parametrize(
        ("tool", "mishaps"),
        [("pay_all", ("refuses 1", "dies before 3")), ("pay", ("refuses pay", "dies before void"))],
        ids=["a caught failure", "a failing flow"],
    )
    async def test_it_does_not_resume_what_it_cannot_understand(self, scene, tool, mishaps, reruns):
        desk_with(scene, *mishaps)
        assert await scene.call({"idempotency_key": "k"}, tool=tool) is None
        before = scene.effects
        scene.start_a_refund_desk("mcpserver", release=LAST_RELEASE, rerun_after_crash=reruns)
        reply = await scene.call({"idempotency_key": "k"}, tool=tool)
        assert (reply.reason, scene.effects) == ("outcome_unknown", before)

    @pytest.mark.parametrize("reruns", [False, True])
    async def test_it_does_not_resume_a_journal_in_segments(self, scene, reruns):
        await dies_in_a_long_loop(scene)
        scene.start_a_refund_desk("mcpserver", release=LAST_RELEASE, rerun_after_crash=reruns)
        assert ((await scene.call(LONG, tool="pay_all")).reason, len(scene.effects)) == ("outcome_unknown", 550)

    async def test_its_long_journal_is_resumed(self, scene):
        scene.mishap("dies before 550")
        scene.start_a_refund_desk("mcpserver", release=LAST_RELEASE)
        assert await scene.call(LONG, tool="pay_all") is None
        desk_with(scene)
        assert ((await scene.call(LONG, tool="pay_all")).text, scene.effects) == ("Refunded.", ALL_OF_THE_LONG)

    async def test_it_keeps_the_key_of_a_stuck_or_resolved_call_shut(self, scene):
        record = await ends_in_doubt(scene)
        scene.start_a_refund_desk("mcpserver", release=LAST_RELEASE)
        assert (await scene.call(PLAIN)).replayed
        scene.operator("resolve", record, "--note", "Paid.")
        assert ((await scene.call(PLAIN)).reason, scene.effects) == ("already_done", ["book", "pay"])

    async def test_it_takes_the_answer_to_a_question_that_counts_undos(self, scene):
        desk_with(scene)
        question = await scene.call(KEYED | {"asks": True})
        scene.start_a_refund_desk("mcpserver", release=LAST_RELEASE)
        reply = await scene.call(KEYED | {"asks": True}, question)
        assert (reply.text, scene.effects) == ("Refunded.", ["book", "pay"])

    async def test_it_goes_on_after_a_retry_later(self, scene):
        desk_with(scene, "times out in pay")
        await scene.call(KEYED)
        scene.start_a_refund_desk("mcpserver", release=LAST_RELEASE)
        assert ((await scene.call(KEYED)).text, scene.effects) == ("Refunded.", ["book", "pay", "pay"])
