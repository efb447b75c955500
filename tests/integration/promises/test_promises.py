"""The promises of SECURITY.md, on every way in: two worker processes on one Redis. `test_tasks.py` has those of tasks.

They share a file so that each fleet starts once, also where the files are spread over several test processes.
"""

import asyncio
import contextlib
import os
import re
import sqlite3
import subprocess
import sys
from base64 import urlsafe_b64decode

import pytest
import redis

from examples.rig import processes
from examples.rig.wire import accept
from tests.clients import User
from tests.desk import INVALID, KEY, nested, unmarked
from tests.integration.promises.ways import USER, AnyWire, Fleet, fleets, on
from tests.manager import Manager
from tests.programs import program
from tests.tellers import THREE, until

YES, NO = {"confirm": accept(confirm=True)}, {"confirm": accept(confirm=False)}
SEALED = ["sealed"]  # for tests that wait out a lease; tests/integration/fleet kills workers of both backends


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with processes.redis(tmp_path_factory.mktemp("redis"), program=program("redis-server")) as server:
        server.admin = redis.Redis("127.0.0.1", server.ready().port)
        yield server
        server.admin.close()


@pytest.fixture(scope="module", params=fleets())
def tellers(request, tmp_path_factory, store):
    url = f"redis://127.0.0.1:{store.port}"
    store.admin.flushall()
    with Fleet(tmp_path_factory.mktemp("teller"), url, *request.param.split("-")) as tellers:
        yield tellers


@pytest.fixture
async def flow(tellers, wire, tag):
    """Its question is open."""
    flow = tellers.flow(wire, tag)
    await flow.start()
    return flow


class TestPromise1Tokens:
    """A token works only for its binding, until its expiry. Its holder cannot read or change it."""

    async def test_the_holder_cannot_read_the_state(self, flow, tag):
        assert tag not in flow.token
        assert tag.encode() not in urlsafe_b64decode(flow.token + "==")

    async def test_the_state_comes_back_on_another_worker(self, flow, tag):
        assert (await flow.answer()).text.startswith(f"state plain {tag}, ")
        assert flow.effects == [3]

    @pytest.fixture
    async def forged(self, flow, tellers, wire, tag):
        """The replies to tokens that were changed or made up."""
        token = flow.token
        changed = token[:20] + ("B" if token[20] == "A" else "A") + token[21:]
        tokens = [
            changed,
            token[:-2],
            token + "=",
            f" {token}",
            f"plain {tag}",
            "",
            "x" * 100_000,
            7,
            [token],
            {"a": 1},
        ]
        return [await wire.call(tellers.b.url, "act", flow.arguments, each, THREE) for each in tokens]

    @pytest.fixture
    async def foreign(self, flow, tellers, wire, tag):
        """The replies to the real token with another user, other arguments, another tool and another method."""
        url, token = tellers.b.url, flow.token
        return [
            await flow.answer(user="mallory"),
            await wire.call(url, "act", {"tag": tag, "seconds": 0}, token, THREE),
            await wire.call(url, "peek", flow.arguments, token, THREE),
            await wire.send(url, "prompts/get", {"name": "brief", "arguments": flow.arguments}, token, THREE),
        ]

    async def test_a_forged_token_gets_the_one_error(self, flow, forged):
        assert ([reply["error"] for reply in forged], flow.effects) == ([INVALID["error"]] * 10, [])

    async def test_a_token_works_only_for_its_binding(self, flow, foreign):
        assert ([reply["error"] for reply in foreign], flow.effects) == ([INVALID["error"]] * 4, [])

    @pytest.mark.usefixtures("forged", "foreign")
    async def test_a_refused_token_spends_nothing(self, flow):
        assert ((await flow.answer()).replayed, flow.effects) == (False, [3])

    async def test_an_expired_token_runs_nothing(self, flow, tellers):
        with tellers.an_hour_later():
            assert ((await flow.answer())["error"], flow.effects) == (INVALID["error"], [])


class TestPromise2Answers:
    """A handler sees only valid answers, to questions that it asked in this flow."""

    async def test_an_answer_without_a_token_is_dropped(self, flow):
        flow.token = None
        assert (list((await flow.answer()).questions), flow.effects) == (["count"], [])

    @pytest.mark.parametrize(
        "answers",
        [None, [], "x", {"count": 3}, {"count": {"action": "accept"}}]
        + [{"count": accept(count=value)} for value in ("3", True, 9, 1e300, "x" * 100_000, nested(100))],
        ids=lambda answers: str(answers)[:50],
    )
    async def test_a_bad_answer_is_asked_again(self, flow, answers):
        again = await flow.answer(answers)
        assert "Please answer again" in again.questions["count"]["params"]["message"]
        flow.token = again.token
        await flow.answer({"count": accept(count=8.0, other=1), "unasked": accept()})
        assert flow.effects == [8]

    async def test_what_was_not_asked_never_reaches_the_handler(self, flow):
        reply = await flow.answer({"count": accept(count=3, other=1), "unasked": accept()})
        assert ", saw count(count), " in reply.text

    async def test_what_json_parsers_disagree_on_never_reaches_the_handler(self, flow, tellers):
        logged = len(tellers.b.output())
        for value in ("\ud800", float("nan"), nested(300)):
            reply = await flow.answer({"count": accept(count=value)})
            assert reply.questions or reply.reason or reply["error"]["code"] in (-32700, -32602)
            flow.token = reply.token or flow.token
        assert flow.effects == []
        assert "Traceback" not in tellers.b.output()[logged:]

    async def test_a_decline_reaches_the_handler(self, flow):
        assert (await flow.answer({"count": {"action": "decline", "content": {"count": 3}}})).text == "heard decline"


class TestPromise3SingleUse:
    """Each token is answered once, on any number of workers. A resend of the latest leg gets its reply again."""

    async def test_a_resend_gets_the_same_reply(self, flow, tellers):
        first, again = await flow.answer(), await flow.answer(on=tellers.a)
        assert unmarked(first) == unmarked(again)
        assert (first.replayed, again.replayed, again["id"] - first["id"], flow.effects) == (False, True, 1, [3])

    async def test_another_answer_to_a_spent_token_is_refused(self, flow):
        await flow.answer()
        assert ((await flow.answer({"count": accept(count=4)})).reason, flow.effects) == ("already_answered", [3])

    async def test_concurrent_copies_have_one_effect(self, tellers, wire, tag):
        flow = tellers.flow(wire, tag, seconds=0.1)
        await flow.start()
        replies = await asyncio.gather(*(flow.answer(on=worker) for worker in [tellers.a, tellers.b] * 16))
        assert (len({reply.text for reply in replies}), flow.effects) == (1, [3])

    @pytest.mark.parametrize("method", ["prompts/get", "resources/read"])
    async def test_a_token_outside_tools_is_answered_once_too(self, tellers, wire, tag, method):
        params = {"name": "brief", "arguments": {"tag": tag}} if method == "prompts/get" else {"uri": f"note://{tag}"}
        token = (await wire.send(tellers.a.url, method, params)).token
        token = (await wire.send(tellers.a.url, method, params, token, {"count": accept(count="3")})).token
        first, again = [await wire.send(tellers.b.url, method, params, token, THREE) for _ in range(2)]
        assert (unmarked(first), tellers.effects(tag)) == (unmarked(again), [3])
        assert f"state plain {tag}" in str(first)
        assert (await wire.send(tellers.b.url, method, params, token, {})).reason == "already_answered"

    async def test_a_dropped_connection_does_not_stop_a_claimed_leg(self, tellers, wire, tag):
        flow = tellers.flow(wire, tag, seconds=0.4)
        (await flow.running()).cancel()
        again = await flow.answer(on=tellers.a)
        assert (again.replayed, again.text[:5], flow.effects) == (True, "state", [3])

    @on(wrap="It ends its server on a signal, and drains at the end of input: see test_wrap_lines.py.")
    async def test_sigterm_lets_a_running_leg_finish_though_its_client_is_gone(self, tellers, wire, tag):
        flow, leaving = tellers.flow(wire, tag, seconds=1), tellers.spare()
        (await flow.running(on=leaving)).cancel()
        await asyncio.sleep(0.05)
        leaving.popen.terminate()
        await until(lambda: leaving.popen.poll() is not None)
        assert ((await flow.answer()).text[:5], flow.effects) == ("state", [3])


class TestPromise4Keys:
    """With an idempotency key the whole flow runs once, even if the client starts again."""

    @pytest.fixture(params=["asks", "asks nothing"])
    async def ended(self, request, tellers, wire, tag):
        flow = tellers.flow(wire, tag, ask=request.param == "asks", idempotency_key=tag)
        flow.reply = await flow.start()
        flow.reply = await flow.answer() if flow.arguments["ask"] else flow.reply
        return flow

    async def test_a_key_covers_the_whole_flow(self, ended, tellers):
        assert (unmarked(await ended.start(on=tellers.b)), len(ended.effects)) == (unmarked(ended.reply), 1)

    async def test_a_key_with_other_arguments_is_a_conflict(self, ended, tellers, wire, tag):
        other = await tellers.flow(wire, tag, seconds=0, idempotency_key=tag).start()
        assert (other.reason, len(ended.effects)) == ("key_conflict", 1)

    async def test_a_key_belongs_to_its_user(self, ended):
        assert not (await ended.start(user="bob")).replayed

    async def test_of_two_open_flows_with_one_key_one_acts(self, tellers, wire, tag):
        one, two = (tellers.flow(wire, tag, idempotency_key=tag) for _ in range(2))
        await asyncio.gather(one.start(), two.start(on=tellers.b))
        replies = await asyncio.gather(one.answer(on=tellers.a), two.answer({"count": accept(count=4)}))
        assert ({reply.reason for reply in replies}, len(one.effects)) == ({None, "already_answered"}, 1)

    async def test_an_error_is_replayed(self, tellers, wire, tag):
        flow = tellers.flow(wire, tag, fail=True, idempotency_key=tag)
        await flow.start()
        first = await flow.answer()
        assert first.result["isError"]
        assert (unmarked(await flow.start()), flow.effects) == (unmarked(first), [3])

    async def test_a_read_only_tool_ignores_its_key(self, tellers, wire, tag):
        replies = [await wire.call(tellers.a.url, "peek", {"tag": tag, "idempotency_key": tag}) for _ in range(2)]
        assert replies[0].text != replies[1].text

    @on(handle="Sessions are the framework's, and this server has none.")
    async def test_a_key_holds_for_a_retry_on_an_older_session(self, tellers, wire, tag):
        flow = tellers.flow(wire, tag, ask=False, idempotency_key=tag)
        first = await flow.start()
        async with tellers.official_client(tellers.b, mode="legacy") as client:
            again = await client.call_tool("act", flow.arguments, meta={USER: "alice"})
        assert (again.content[0].text, flow.effects) == (first.text, [0])


class TestPromise5Doubt:
    """In doubt it refuses: a dead worker, an unreachable store or a bad record never lets a token run twice."""

    @on(SEALED)
    async def test_a_dead_workers_leg_does_not_run_again(self, tellers, wire, tag):
        flow, doomed = tellers.flow(wire, tag, seconds=30, idempotency_key=tag), tellers.spare()
        leg = await flow.running(on=doomed)
        doomed.kill()
        await asyncio.gather(leg, return_exceptions=True)
        resent, restarted = await flow.answer(), await flow.start()
        assert (resent.reason, restarted.reason, flow.effects) == ("outcome_unknown", "outcome_unknown", [3])

    async def test_a_token_waits_for_a_store_that_cannot_be_reached(self, flow, store):
        store.admin.config_set("port", processes.free_port())
        try:
            store.admin.client_kill_filter(_type="normal", skipme=True)
            assert ((await flow.answer()).reason, flow.effects) == ("store_unavailable", [])
        finally:
            store.admin.config_set("port", store.port)
        assert ((await flow.answer()).reason, flow.effects) == (None, [3])

    async def test_an_emptied_store_revives_no_token(self, flow, store):
        await flow.answer()
        store.admin.flushall()
        assert ((await flow.answer()).reason, flow.effects) == ("invalid_request_state", [3])

    async def test_an_unreadable_record_revives_no_token(self, tellers, store, wire, tag):
        flow, others = tellers.flow(wire, tag), set(store.admin.keys())
        await flow.start()
        await flow.answer()
        (key,) = set(store.admin.keys()) - others
        store.admin.setrange(key, store.admin.strlen(key) - 8, bytes(8))
        assert ((await flow.answer()).reason, flow.effects) == ("outcome_unknown", [3])

    async def test_a_store_restarted_from_a_snapshot_revives_no_token(self, tellers, store, wire, tag):
        keys = [{"idempotency_key": f"{tag}{n}"} if n % 2 else {} for n in range(21)]
        ended, *flows = [tellers.flow(wire, f"{tag}{n}", **key) for n, key in enumerate(keys)]
        await asyncio.gather(*(flow.start() for flow in [ended, *flows]))
        before = await ended.answer()
        store.admin.save()
        await asyncio.gather(*(flow.answer() for flow in flows))
        store.kill()
        store.start().ready()
        await until(store.admin.ping)
        assert {(await flow.answer()).reason for flow in flows} == {"outcome_unknown"}
        assert (await flows[0].start()).reason == "outcome_unknown"
        assert [flow.effects for flow in flows] == [[3]] * 20
        assert (await ended.answer()).text == before.text


class TestPromise6Transparency:
    """A correct server and a correct client notice nothing."""

    async def test_the_official_client_notices_nothing(self, tellers, tag):
        user = User({"count": 2})
        async with tellers.official_client(tellers.a, tellers.b, elicitation_callback=user) as client:
            assert not (await client.call_tool("act", {"tag": tag})).is_error
        assert (user.asked, tellers.effects(tag)) == (["How many?"], [2])
        assert tellers.kind == "wrap" or client.legs == [0, 1]  # A client over stdio has one worker.

    @on(handle="Notifications are the framework's, and never pass `Guard.handle`.")
    async def test_progress_arrives_while_the_tool_runs(self, tellers, tag):
        user, heard = User({"count": 2}), asyncio.Event()

        async def progress(*_):
            heard.set()

        async with tellers.official_client(tellers.a, tellers.b, elicitation_callback=user) as client:
            arguments = {"tag": tag, "seconds": 0.5}
            call = asyncio.create_task(client.call_tool("act", arguments, progress_callback=progress))
            await asyncio.wait_for(heard.wait(), 30)
            assert not call.done()
            assert not (await call).is_error

    async def test_a_plain_call_runs_each_time(self, tellers, wire, tag):
        flow = tellers.flow(wire, tag, ask=False)
        assert ([(await flow.start()).replayed for _ in range(2)], flow.effects) == ([False, False], [0, 0])

    async def test_a_question_that_the_client_cannot_answer_is_not_sent(self, flow):
        error = (await flow.start(capabilities={}))["error"]
        assert (error["code"], list(error["data"]["requiredCapabilities"])) == (-32021, ["elicitation"])


class TestPromise7Secrecy:
    """Neither a shared store nor the telemetry shows a key, a token, state, an answer or a reply."""

    @pytest.fixture
    async def played(self, tellers, store, wire, tag):
        """A flow with a refusal, a bad answer and a replay. It has its `secrets`, and `dumps` of each phase."""
        flow, count = tellers.flow(wire, f"rerun{tag}", seconds=0.2, idempotency_key=f"key{tag}"), -987654321
        others, flow.dumps = set(store.admin.keys()), []

        def dump():
            (key,) = set(store.admin.keys()) - others
            flow.dumps.append(key + store.admin.get(key))

        first = (await flow.start()).token
        dump()
        await flow.answer(user="mallory")
        flow.token = (await flow.answer({"count": accept(count=f"bad{tag}")})).token
        dump()
        leg = asyncio.create_task(flow.answer({"count": accept(count=count)}))
        await until(lambda: flow.effects)
        dump()
        receipt = (await leg).text.rpartition("receipt ")[2]
        assert (await flow.start()).replayed
        dump()
        # The tag is in the arguments, the idempotency key, the state and the bad answer.
        texts = (KEY, tag, first[-20:], flow.token[-20:], str(count), f"receipt {receipt}", "alice", "mallory")
        flow.secrets = [bytes.fromhex(KEY), *(text.encode() for text in texts)]
        return flow

    async def test_the_store_shows_no_secret(self, played):
        assert [secret for secret in played.secrets for dump in played.dumps if secret in dump] == []

    async def test_the_telemetry_shows_no_secret(self, played, tellers):
        telemetry = tellers.telemetry.read_bytes()
        assert b'"name": "mrtr_state.leg"' in telemetry and b"\nleg: " in telemetry
        telemetry += (tellers.a.output() + tellers.b.output()).encode()
        assert [secret for secret in played.secrets if secret in telemetry] == []


class TestPromise8Gate:
    """The gate runs nothing without a yes, and skips nothing in silence."""

    @pytest.fixture
    async def confirmed(self, tellers, wire, tag):
        """The gate's question is open."""
        flow = tellers.flow(wire, f"confirm{tag}", ask=False)
        assert list((await flow.start()).questions) == ["confirm"]
        return flow

    @pytest.fixture
    async def repeat(self, tellers, wire, tag):
        """It ran on one worker, and the other has asked whether to run it again."""
        flow = tellers.flow(wire, f"window{tag}", ask=False)
        flow.reply = await flow.start()
        assert list((await flow.start(on=tellers.b)).questions) == ["confirm"]
        return flow

    @pytest.mark.parametrize("answers", [NO, {"confirm": {"action": "decline", "content": {"confirm": True}}}])
    async def test_a_no_runs_nothing(self, confirmed, answers):
        assert ((await confirmed.answer(answers)).reason, confirmed.effects) == ("declined", [])

    async def test_a_malformed_yes_runs_nothing(self, confirmed):
        again = await confirmed.answer({"confirm": accept(confirm="true")})
        assert (list(again.questions), confirmed.effects) == (["confirm"], [])

    async def test_a_yes_without_a_token_runs_nothing(self, confirmed):
        confirmed.token = None
        assert (list((await confirmed.answer(YES)).questions), confirmed.effects) == (["confirm"], [])

    async def test_a_client_that_cannot_be_asked_runs_nothing(self, confirmed):
        assert ((await confirmed.start(capabilities={})).reason, confirmed.effects) == ("declined", [])

    async def test_a_yes_runs_the_tool_once(self, confirmed, tellers):
        await asyncio.gather(*(confirmed.answer(YES, on=worker) for worker in [tellers.a, tellers.b] * 2))
        assert confirmed.effects == [0]

    async def test_a_confirmed_tool_goes_on_to_its_own_question(self, tellers, wire, tag):
        flow = tellers.flow(wire, f"confirm{tag}")
        await flow.start()
        assert (await flow.answer(NO)).reason == "declined"
        await flow.start()
        flow.token = (await flow.answer(YES)).token
        assert ((await flow.answer()).text.startswith(f"state plain confirm{tag}"), flow.effects) == (True, [3])

    async def test_twenty_identical_calls_at_once_have_one_effect(self, tellers, wire, tag):
        flow = tellers.flow(wire, f"window{tag}", ask=False, seconds=0.2)
        replies = await asyncio.gather(*(flow.start(on=worker) for worker in [tellers.a, tellers.b] * 10))
        assert (flow.effects, sum("confirm" in reply.questions for reply in replies)) == ([0], 19)

    async def test_a_no_to_a_repeat_gets_the_earlier_reply(self, repeat):
        refused = await repeat.answer(NO)
        assert (refused.reason, repeat.reply.text in str(refused), repeat.effects) == ("repeated", True, [0])

    async def test_a_yes_to_a_repeat_runs_it_once_more(self, repeat):
        assert ([(await repeat.answer(YES)).replayed for _ in range(2)], repeat.effects) == ([False, True], [0, 0])


class TestPromise12Approvals:
    """A call that needs an approval runs only after a person's yes, and one yes runs one call."""

    @pytest.fixture
    async def manager(self, tellers):
        async with Manager(tellers) as manager:
            yield manager

    @pytest.fixture
    def tag(self, tag):
        return f"approve{tag}"

    async def test_a_call_runs_only_after_its_yes(self, tellers, manager, wire, tag):
        flow = tellers.flow(wire, tag, ask=False)
        waiting = asyncio.create_task(flow.start(capabilities={}))
        await manager.request(tag)
        assert flow.effects == []
        assert ((await manager.answer(tag, waiting, True)).reason, flow.effects) == (None, [0])

    async def test_a_denied_call_runs_nothing(self, tellers, manager, wire, tag):
        flow = tellers.flow(wire, tag, ask=False)
        replies = [await manager.answer(tag, flow.start(), False, reason="Too much."), await flow.start(on=tellers.b)]
        assert ([(each.reason, "Too much." in each.text) for each in replies], flow.effects) == (
            [("declined", True)] * 2,
            [],
        )

    async def test_one_yes_runs_one_of_twenty_identical_calls(self, tellers, manager, wire, tag):
        flow = tellers.flow(wire, tag, ask=False)
        calls = asyncio.gather(*(flow.start(on=worker) for worker in [tellers.a, tellers.b] * 10))
        await manager.decide(tag, True)
        reasons = [reply.reason for reply in await manager.answer(tag, calls, False)]
        assert (flow.effects, reasons.count(None), reasons.count("declined")) == ([0], 1, 19)

    async def test_an_approved_flow_goes_on_to_its_own_question(self, tellers, manager, wire, tag):
        await manager.answer(tag, (flow := tellers.flow(wire, tag)).start(), True)
        assert ((await flow.answer()).reason, flow.effects) == (None, [3])

    async def test_a_caller_cannot_approve_their_own_call(self, tellers, manager, wire, tag):
        waiting = asyncio.create_task((flow := tellers.flow(wire, tag, ask=False)).start())
        with pytest.raises(ValueError, match="someone else must decide"):
            await manager.decide(tag, True, by="alice")
        assert ((await manager.answer(tag, waiting, False)).reason, flow.effects) == ("declined", [])


NO_STEPS = "Steps need `@interactive`, which needs the guard in the handler's own server."


@on(SEALED, asgi=NO_STEPS, proxy=NO_STEPS, wrap=NO_STEPS)
class TestPromise9Recovery:
    """After a crash no finished step runs again, and a `transact` commits once."""

    STEPS = {"hold": 1, "books": 2, "pay": 3, "mail": 4}  # step, transact, ensure, step

    @classmethod
    def refund(cls, tellers, wire, name):
        step = name.split("-")[0]
        return tellers.flow(wire, name, "refund", hang=cls.STEPS[step], idempotency_key=name)

    @staticmethod
    def sql(tellers, name, statement):
        with contextlib.closing(sqlite3.connect(tellers.folder / f"effects.{name}.db")) as books:
            return books.execute(statement).fetchall()

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def crash(cls, tellers):
        """Kill a worker in the middle of one flow for each test. A flow's name starts with the step that it dies in."""
        names, doomed = ("pay", "pay-long", "pay-entry", "books", "mail", "mail-settled"), tellers.spare()

        async def play():
            async with AnyWire() as wire:
                flows = [cls.refund(tellers, wire, name) for name in names]
                legs = [asyncio.create_task(flow.start(on=doomed)) for flow in flows]
                await until(lambda: all(flow.arguments["hang"] in flow.effects for flow in flows))
                doomed.kill()
                await asyncio.gather(*legs, return_exceptions=True)

        for name in names:
            cls.sql(tellers, name, "CREATE TABLE entries (id)")
        asyncio.run(play())

    @pytest.mark.parametrize("name", ["pay", "pay-long"], ids=["a short journal", "one in segments"])
    async def test_a_retry_runs_no_finished_step_again(self, tellers, wire, name):
        flow = self.refund(tellers, wire, name)
        assert ((await flow.start()).text, flow.effects) == ("Refunded.", [1, 2, 3, 3, 4])

    @pytest.mark.parametrize(("name", "tries"), [("books", 2), ("pay-entry", 1)], ids=["died in it", "died after it"])
    async def test_a_transact_commits_once(self, tellers, wire, name, tries):
        flow = self.refund(tellers, wire, name)
        assert (await flow.start()).text == "Refunded."
        assert (flow.effects.count(2), self.sql(tellers, name, "SELECT * FROM entries")) == (tries, [(1,)])

    async def test_a_step_in_doubt_does_not_run_again(self, tellers, wire):
        flow = self.refund(tellers, wire, "mail")
        assert ((await flow.start()).reason, flow.effects) == ("outcome_unknown", [1, 2, 3, 4])

    async def test_a_step_that_is_settled_as_run_does_not_run_again(self, tellers, wire):
        flow = self.refund(tellers, wire, "mail-settled")
        record = re.search("[0-9a-f]{64}", (await flow.start()).text)[0]
        settle = [sys.executable, "-m", "mrtr_state", "settle", record, "mail", "--ran", "null"]
        subprocess.run(settle, env=tellers.env, check=True)
        assert ((await flow.start()).text, flow.effects) == ("Refunded.", [1, 2, 3, 4])


@on(SEALED, asgi=NO_STEPS, proxy=NO_STEPS, wrap=NO_STEPS)
class TestPromise11Failures:
    """A failed flow is undone or stays listed, and nothing is undone beside a doubt."""

    @staticmethod
    def payout(tellers, wire, tag, fails, hang=0):
        return tellers.flow(wire, tag, "payout", fails=fails, hang=hang, idempotency_key=tag)

    @staticmethod
    def stuck(tellers):
        command = [sys.executable, "-m", "mrtr_state", "list", "--stuck"]
        return subprocess.check_output(command, env=os.environ | tellers.env, text=True)

    async def test_a_failed_flow_is_undone_once(self, tellers, wire, tag):
        flow = self.payout(tellers, wire, tag, "declines")
        replies = await asyncio.gather(flow.start(on=tellers.a), flow.start(on=tellers.b))
        assert (["has been undone" in reply.text for reply in replies], flow.effects) == ([True] * 2, [1, 2, -2, -1])

    async def test_nothing_is_undone_beside_a_doubt(self, tellers, wire, tag):
        flow = self.payout(tellers, wire, tag, "times out")
        assert ((await flow.start()).reason, flow.effects) == ("retry_later", [1, 2, 3])

    async def test_a_flow_that_ends_in_doubt_stays_listed(self, tellers, wire, tag):
        flow = self.payout(tellers, wire, tag, "times out for good")
        record = re.search("[0-9a-f]{64}", (await flow.start()).text)[0]
        assert (record in self.stuck(tellers), flow.effects) == (True, [1, 2, 3])

    async def test_a_retry_finishes_the_undos_of_a_dead_worker(self, tellers, wire, tag):
        flow, doomed = self.payout(tellers, wire, tag, "declines", hang=-2), tellers.spare()
        leg = asyncio.create_task(flow.start(on=doomed))
        await until(lambda: -2 in flow.effects)
        doomed.kill()
        await asyncio.gather(leg, return_exceptions=True)
        assert ("has been undone" in (await flow.start()).text, flow.effects) == (True, [1, 2, -2, -2, -1])
