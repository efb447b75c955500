"""Histories in which the simulation has found a fault. `docs/simulation.md` says how to add one."""

import pytest

from simulation.breaks import BREAKS, SOURCE
from simulation.history import History, play
from simulation.settings import Settings

GO_ON, AGAIN = ("goes on", "ann"), ("starts again", "ann")
KEYED_TASK = {"way": "wrap", "key": True, "task": "for an hour"}

FOUND = {
    "a key lives as long as its task is answered": History(
        Settings(handler="asks often", **KEYED_TASK), (*[GO_ON] * 27, AGAIN)
    ),
    "a task without a limit lasts": History(Settings("asgi", task="for ever"), (GO_ON, ("time passes", "60 hours"))),
    "a task whose life grows keeps its key": History(
        Settings("wrap", "asks", key=True, task="for longer and longer"), (*[GO_ON] * 3, ("time passes", "60 hours"))
    ),
    "a dropped task is listed": History(Settings(**KEYED_TASK), (GO_ON, ("the server restarts",))),
    "a task's yes is not called untaken": History(
        Settings("asgi", "asks", task="for an hour", habit="says no"),
        (GO_ON, GO_ON, ("fault", "answer lost", "write", 0), GO_ON),
    ),
    "the older protocol shows no guarded task": History(
        Settings("asgi", task="for an hour"), (GO_ON, ("sends anothers ids", "bob"))
    ),
    "a task that ignores a cancel asks again": History(
        Settings("wrap", "asks", task="for an hour", ignores_cancel=True, habit="cancels"),
        (GO_ON, GO_ON, ("fault", "dies after", "write", 0), GO_ON),
    ),
    "a retry does not get a newer task under its id": History(
        Settings(**KEYED_TASK), (GO_ON, ("the server restarts",), *[("goes on", "ann again")] * 2, AGAIN)
    ),
    "a yes does not reach a newer task under its id": History(
        Settings("asgi", "asks twice", task="for an hour"),
        (GO_ON, GO_ON, ("the server restarts",), ("goes on", "ann again")),
    ),
    "a step before a question counts for the window": History(
        Settings(handler="interactive", before="ensure", window=True), (GO_ON, AGAIN)
    ),
    "a hand-written leg with an answer counts for the window": History(
        Settings(handler="asks twice", window=True), (GO_ON, GO_ON, AGAIN)
    ),
    "an expired code does not say that nothing ran": History(
        Settings(confirm=True, relay=True, client="no elicitation"),
        (GO_ON, GO_ON, ("time passes", "ttl"), ("resends", "ann")),
    ),
    "a takeover's question does not say that nothing ran": History(
        Settings(confirm=True, window=True, relay=True, rerun=True, client="no elicitation"),
        (GO_ON, ("fault", "dies after", "effect", 0), GO_ON),
    ),
    "a rejection spends no key": History(Settings("wrap", key=True), (("the server rejects a call", "version"), GO_ON)),
    "a rejection opens no window": History(
        Settings("asgi", window=True), (("the server rejects a call", "capability"), GO_ON)
    ),
    "a lost session spends no key": History(
        Settings("asgi", key=True, client="older"), (("the server rejects a call", "session"), GO_ON)
    ),
    "wrap drops answers without a token": History(Settings("wrap", "asks"), (("answers unasked", "ann"),)),
    "the gate goes by the host's latest list": History(
        Settings("asgi", confirm="destructive"),
        (GO_ON, ("the tool turns destructive",), ("goes on", "ann again"), AGAIN),
    ),
    "a yes that a takeover acts on is not called untaken": History(
        Settings(key=True, confirm=True, rerun=True, habit="starts again"),
        (GO_ON, ("fault", "answer lost in an outage", "write", 0), GO_ON),
    ),
    "a renewal on its way does not erase a task's handle": History(
        Settings("wrap", key=True, task="for ever", handler="asks"),
        (("fault", "pauses before", "server", 1), GO_ON, GO_ON, GO_ON, ("time passes", "60 hours"), AGAIN),
    ),
    "undos are due when a takeover's transact rolls back": History(
        Settings(handler="interactive", before="step", after="transact", resume=True, undo="step", refused="pay"),
        (GO_ON, ("fault", "dies after", "write", 1), GO_ON),
    ),
    "a takeover's second question does not say that nothing ran": History(
        Settings(
            duration="slow",
            confirm=True,
            approve="after the wait",
            window=True,
            relay=True,
            rerun=True,
            client="no elicitation",
            habit="starts again",
        ),
        (
            GO_ON,
            ("fault", "request lost", "write", 2),
            GO_ON,
            GO_ON,
            GO_ON,
            ("cancels", "ann"),
            ("fault", "pauses before", "write", 0),
            GO_ON,
        ),
    ),
    "a flow keeps its approval for a takeover that comes late": History(
        Settings("asgi", key=True, approve="during the wait", rerun=True),
        (("fault", "request lost", "server", 1), GO_ON, ("time passes", "60 hours"), AGAIN),
    ),
    "undos that take no time are in order": History(
        Settings(
            "fastmcp",
            "interactive",
            before="ensure",
            client="older",
            undo="step",
            once_paid="on_failure",
            refused="mail",
        ),
        (("fault", "raises", "effect", 3), GO_ON),
    ),
    "a yes that follows a no stands": History(
        Settings(approve="after the wait"), (GO_ON, ("is approved", "ann"), ("is denied", "ann"))
    ),
    "a leg that is in doubt without a crash is rerun too": History(
        Settings("wrap", "asks twice", rerun=True, client="no elicitation"),
        (("does not wait", "ann"), GO_ON, ("changes client", "ann", "no elicitation"), GO_ON, ("resends", "ann")),
    ),
    "a warning of a repeat counts though its line is broken": History(
        Settings(confirm=True, window=True, rerun=True),
        (GO_ON, ("fault", "dies before", "write", 1), GO_ON, AGAIN, GO_ON, ("answers an old question", "ann")),
    ),
    "a flow that gives up at the gate is not the forgotten one before it": History(
        Settings(
            handler="interactive", before="transact", key=True, confirm="destructive", habit="says no", undo="ensure"
        ),
        (
            GO_ON,
            GO_ON,
            ("time passes", "retain"),
            GO_ON,
            GO_ON,
            ("answers wrongly", "ann", 3),
            ("fault", "request lost", "write", 0),
            ("resends", "ann"),
        ),
    ),
    "under rerun_after_crash, a paused step may end after its undo": History(
        Settings(handler="interactive", before="step", key=True, rerun=True, client="no elicitation", undo="step"),
        (("fault", "pauses before", "effect", 0), ("does not wait", "ann"), ("time passes", "lease"), AGAIN),
    ),
}


@pytest.mark.parametrize("name", FOUND)
def test_the_promises_hold(name):
    verdict = play(FOUND[name])
    assert not verdict.broken, str(verdict)


@pytest.mark.parametrize("name", BREAKS)
def test_a_deliberate_break_still_fits_the_source(name):
    file, right, _ = BREAKS[name]
    assert (SOURCE / file).read_text().count(right) == 1
