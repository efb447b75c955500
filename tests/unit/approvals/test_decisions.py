"""Who may see a request, and decide it."""

import asyncio
import json

import pytest

from mrtr_state import Guard, Policy, Refused
from mrtr_state.approvals.approvals import page_of
from mrtr_state.approvals.decisions import NotDecided
from mrtr_state.guard import endpoints_of
from tests.unit.approvals.team import ONCE, URL, WAITING, approvals, at_write


@pytest.fixture
async def id(desk, team):
    await desk.leg(**ONCE)
    return team.notices[0].id


async def cause_of(decision):
    with pytest.raises(NotDecided) as refused:
        await decision
    return refused.value.cause


async def only_meg(approver, call):
    return approver == "meg"


def broken(approver, call):
    raise KeyError


@pytest.mark.parametrize(("may_approve", "by"), [(only_meg, "bob"), (broken, "meg"), (lambda *_: True, " ")])
async def test_whoever_may_not_approve_decides_nothing(desk, team, id, may_approve, by):
    team.configure({"may_approve": may_approve})
    assert (await cause_of(team.decide(id=id, by=by)), (await desk.leg(**ONCE)).reason) == ("unknown", WAITING)


async def test_an_approver_sees_only_what_is_theirs_to_decide(desk, team):
    team.configure({"may_approve": lambda approver, call: call.arguments["for"] == approver})
    for name in ("meg", "bob", "meg "):
        await desk.leg(**{"for": name})
    assert [request.call.arguments for request in await team.approvals.pending("bob")] == [{"for": "bob"}]


async def test_the_oldest_request_comes_first(desk, team):
    for n in range(3):
        await desk.leg(n=n)
    assert [request.call.arguments["n"] for request in await team.pending()] == [0, 1, 2]


@pytest.mark.parametrize("principal", ["ann", " Ann", json.dumps(["app", "issuer", "ANN"])])
async def test_nobody_approves_their_own_call(desk, team, principal):
    await desk.leg(call={"principal": principal})
    assert await cause_of(team.decide(by="ann ")) == "own"


@pytest.mark.parametrize(
    ("principal", "self_approval"), [("ann", True), (None, False), (json.dumps(["ann", "issuer", None]), False)]
)
async def test_a_yes_counts_where_it_is_no_forbidden_self_approval(desk, team, principal, self_approval):
    team.configure({"self_approval": self_approval})
    await desk.leg(**ONCE, call={"principal": principal})
    await team.decide(by="ann")
    assert (await desk.leg(**ONCE, call={"principal": principal})).text == "effect 0"


@pytest.mark.parametrize("made_up", ["", "xyz", "00" * 24, "00" * 32])
async def test_a_made_up_id_is_unknown(team, made_up):
    assert await cause_of(team.decide(id=made_up)) == "unknown"


async def test_the_id_of_another_kind_of_entry_is_unknown(desk, team, id):
    others = {write.id for write in desk.writes} - {id}
    assert [await cause_of(team.decide(id=other)) for other in others] == ["unknown"] * 2


async def test_another_page_cannot_decide_it(team, id):
    team.configure({"url": f"{URL}/2"})
    assert await cause_of(team.decide(id=id)) == "unknown"


async def test_an_id_may_come_as_a_person_pasted_it(team, id):
    await team.decide(id=f" {id.upper()}\n")
    assert await team.state(id) == "approved"


async def test_an_expired_request_cannot_be_decided(team, id):
    await asyncio.sleep(3600)
    assert (await cause_of(team.decide(id=id)), await team.pending()) == ("expired", [])


@pytest.mark.parametrize("approve", [True, False])
async def test_a_spent_yes_cannot_be_changed(desk, team, id, approve):
    await team.decide()
    await desk.leg(**ONCE)
    assert await cause_of(team.decide(approve, id)) == "spent"


async def test_a_no_that_the_call_overtakes_is_refused(desk, team, id):
    async def after_the_call(go):
        await desk.leg(**ONCE)
        return await go()

    await team.decide()
    at_write(team.worker, id, after_the_call)
    assert await cause_of(team.decide(False, id)) == "spent"


async def test_a_yes_does_not_overrule_a_no_that_it_never_saw(team, id):
    await team.decide(False, by="bob")
    assert await cause_of(team.decisions.decide(id, "meg", approve=True, reason="", saw_a_denial=False)) == "overruled"


async def test_a_reason_has_a_limit(team, id):
    assert await cause_of(team.decide(False, reason="x" * 1001)) == "reason"


@pytest.mark.parametrize("approve", ["false", 1, None])
async def test_only_true_is_a_yes(team, id, approve):
    with pytest.raises(TypeError):
        await team.decide(approve)


async def test_the_latest_decision_is_listed_first(desk, team):
    for n in range(3):
        await desk.leg(n=n)
    decided = [await team.decide(id=team.notices[n].id) for n in (1, 0)]
    assert [found.id.hex() async for found in team.decisions.recent("meg")] == decided[::-1]


class TestAudit:
    @pytest.fixture
    def events(self, team):
        """Its hook fails for the kinds in `team.unheard`."""
        events, team.unheard = [], ()

        def hook(event):
            if event.kind in team.unheard:
                raise OSError
            events.append(event)

        team.configure(audit=hook)
        return events

    @pytest.mark.parametrize("required", [False, True])
    async def test_the_trail_leads_from_the_request_to_the_run(self, desk, team, events, required):
        team.configure(audit_required=required)
        id = await team.approved(**ONCE)
        await desk.leg(**ONCE)
        flow = events[-1].record
        assert [(each.kind, each.record, each.key, each.by, each.outcome) for each in events] == [
            ("request", id, None, None, None),
            ("decision", id, None, "meg", "approved"),
            ("approval", flow, id, "meg", None),
            ("ending", flow, None, None, "completed"),
        ]

    async def test_the_trail_says_what_was_approved(self, desk, team, events):
        team.configure(policy=Policy(approve=lambda call: "Book it?"))
        await team.approved(**ONCE)
        await desk.leg(**ONCE)
        request, decision, approval, _ = events
        assert (request.text, approval.text) == ("Book it?", "Book it?")
        assert (request.call.arguments, decision.call.arguments) == (ONCE, ONCE)

    async def test_identical_calls_are_heard_as_one_request(self, desk, events):
        for _ in range(3):
            await desk.leg()
        assert [each.kind for each in events] == ["request"]

    async def test_a_no_is_heard_with_its_reason(self, desk, team, events):
        await desk.leg()
        await team.decide(False, reason="No.")
        assert (events[-1].outcome, events[-1].note) == ("denied", "No.")

    async def test_a_yes_that_a_required_hook_did_not_take_is_none(self, desk, team, events, id):
        team.configure(audit_required=True)
        team.unheard = ("decision",)
        with pytest.raises(Refused):
            await team.decide()
        assert ((await desk.leg(**ONCE)).reason, desk.calls) == (WAITING, [])

    async def test_a_no_stands_without_the_hook(self, desk, team, events, id):
        team.configure(audit_required=True)
        team.unheard = ("decision",)
        await team.decide(False)
        assert (await desk.leg(**ONCE)).reason == "declined"

    async def test_a_call_keeps_its_yes_until_a_required_hook_is_back(self, desk, team, events, id):
        team.configure(audit_required=True)
        await team.decide()
        team.unheard = ("approval",)
        assert ((await desk.leg(**ONCE)).reason, desk.calls) == ("store_unavailable", [])
        team.unheard = ()
        assert (await desk.leg(**ONCE)).text == "effect 0"


def shared_by_two_guards():
    for each in [approvals()] * 2:
        Guard(approvals=each)


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: Guard(policy=Policy(approve=True)), "Pass Guard.approvals"),
        (lambda: Guard(policy=Policy(approve=True), policies={"x": Policy()}, approvals=approvals()), "approve=False"),
        (lambda: Guard(store="none", approvals=approvals()), "need a store"),
        (lambda: Guard(approvals=URL), "must be an Approvals"),
        (shared_by_two_guards, "of its own"),
        (lambda: page_of(approvals()).decisions, "no guard yet"),
        (lambda: Policy(approve="Sure?"), "function"),
        (lambda: Policy(approve=True, single_use=False), "single_use"),
        (lambda: approvals(may_approve=True), "functions"),
        (lambda: approvals(self_approval="no"), "True or False"),
        (lambda: approvals(wait=-1), "seconds"),
        (lambda: approvals(expires=0), "seconds"),
    ],
)
def test_approvals_that_cannot_work_fail_at_start(make, fix):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=fix):
        make()


@pytest.mark.parametrize(
    "url", ["/approvals", "ftp://x", "https://", "https://x?a", "https://u@x", "https://x:y", None]
)
def test_a_url_that_no_browser_could_use_fails_at_start(url):
    with pytest.raises(ValueError, match="url must read"):
        approvals(url=url)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("mrtr_state.approvals.approvals.find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"mrtr-state\[approvals\]"):
        approvals()


async def test_two_spellings_of_a_url_are_one_page(team, id):
    team.configure({"url": " HTTPS://Ops.Example:443/approvals/"})
    assert [request.link for request in await team.pending()] == [f"{URL}/{id}"]


async def test_a_hook_that_the_command_line_adds_hears_decisions(team):
    events = []
    endpoints_of(worker := team.desk.worker()).add_audit(events.append)
    await team.desk.leg(**ONCE)
    (request,) = await team.pending()
    await worker.approvals.decide(request.id, approve=True, by="meg")
    assert [(event.kind, event.by) for event in events] == [("decision", "meg")]
