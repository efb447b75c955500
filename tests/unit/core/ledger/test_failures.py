"""The table of failures, for every combination of what can be known."""

import itertools

from mrtr_state.core.ledger.failures import Failure, Fate, fate

FIELDS = Failure.__struct_fields__
ALL = [Failure(**dict(zip(FIELDS, row, strict=True))) for row in itertools.product([False, True], repeat=len(FIELDS))]


def fates(**known):
    return {fate(failure) for failure in ALL if all(getattr(failure, name) == known[name] for name in known)}


def test_every_fate_can_come():
    assert fates() == set(Fate)


def test_a_flow_that_has_acted_keeps_its_key():
    assert Fate.FREE not in fates(has_acted=True)


def test_a_doubt_stays_in_sight():
    assert fates(has_acted=True, is_in_doubt=True) == {Fate.STAY, Fate.RETRY, Fate.END_IN_DOUBT}


def test_a_leg_that_stopped_short_changes_nothing():
    assert fates(has_acted=True, stopped_short=True) == {Fate.STAY}


def test_nothing_is_undone_before_a_queues_last_attempt():
    assert Fate.UNDO not in fates(queue_will_retry=True)


def test_undos_that_are_due_come_before_a_retry():
    clear = {"stopped_short": False, "is_in_doubt": False, "queue_will_retry": False}
    assert fates(has_acted=True, undos_are_due=True, **clear) == {Fate.UNDO}
