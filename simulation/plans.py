"""Which histories to play: each single fault in turn, or several at random."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from . import settings as drawn
from .faults import KINDS
from .history import History, Verdict
from .moves import OF_A_CLIENT, ORDERS, WAITS, Move
from .settings import KEYED_TASKS, QUESTIONS, Options, Settings
from .upstream import REJECTIONS

GO_ON = ("goes on", "ann")
_AFTERWARDS = (GO_ON, GO_ON, ("starts again", "ann"))
_FAULTS = [(fault, point) for point, faults in KINDS.items() for fault in faults]
_OF_A_STEP = [
    ("raises", "effect"),
    ("raises after", "effect"),
    ("dies after", "effect"),
    ("is refused", "step"),
    ("no connection", "database"),
]
_KINDS_OF_CLIENT = drawn.VIRTUAL["client"]
_NO_MISHAP_ALONE = ("goes on", "sends anothers ids", "sends every token")
_WITH_A_VALUE = {"changes client": _KINDS_OF_CLIENT, "answers wrongly": (1, 3)}

_MISHAPS: list[list[Move]] = [
    *([(name, "ann")] for name in OF_A_CLIENT if name not in (*_NO_MISHAP_ALONE, *_WITH_A_VALUE)),
    *([(name, "ann", value)] for name, values in _WITH_A_VALUE.items() for value in values),
    *([("time passes", span)] for span in WAITS),
    *([("time passes", span), ("resends", "ann")] for span in ("ttl", "60 hours")),
    *([("the server rejects a call", why)] for why in REJECTIONS),
    [("is approved", "ann"), ("is denied", "ann")],
    [("is approved", "ann"), ("time passes", "retain")],
    [("is approved", "ann"), ("goes on", "bob"), ("goes on", "ann again")],
    [("is approved", "ann"), ("starts again", "ann"), ("does not wait", "ann"), ("answers an old question", "ann")],
    [("is approved", "ann"), ("the store saves",), GO_ON, ("the store rolls back",), ("starts again", "ann")],
    [("loses the reply", "ann"), ("starts again", "ann")],
    [("sends anothers ids", "bob"), ("goes on", "bob")],
    [("sends anothers ids", "ann again")],
    [("the workers die",)],
    [("the keys rotate", 2)],
    [("the keys rotate", 3)],
    [("one worker seals with a new key",)],
    [("the store saves",), GO_ON, ("the store rolls back",), ("resends", "ann")],
    [("fault", "dies after", "effect", 0), GO_ON, ("the store loses segments",), ("time passes", "lease")],
    [("fault", "dies after", "effect", 1), GO_ON, ("the store loses segments",), ("time passes", "lease")],
    [("the server restarts",), ("goes on", "bob"), ("goes on", "bob")],
    [("the server restarts",), ("goes on", "ann again"), ("goes on", "ann again"), ("starts again", "ann")],
    [("the tool turns destructive",), ("goes on", "ann again")],
]
"""What can go wrong between two requests."""


def undisturbed(settings: Settings) -> History:
    """As many moves as take the call to its end."""
    questions = QUESTIONS.get(settings.handler, 1)
    moves = 1 + (settings.approve == "after the wait") + bool(settings.confirm) + questions
    if settings.task:
        moves += questions + 1
    return History(settings, (GO_ON,) * moves)


def with_each_single_fault(calm: Verdict) -> Iterator[History]:
    """`calm` is the verdict on the undisturbed history. In a long one, the middle only repeats the start."""
    settings, moves = calm.history
    yield from _with_a_fault_at_each_point(calm)
    mishaps = [each for each in _MISHAPS if all(_can_happen(move, settings) for move in each)]
    for number in _ends(len(moves) + 1, 2 if settings.handler == "asks often" else 4):
        for mishap in mishaps:
            yield History(settings, (*moves[:number], *mishap, *moves[number:], _AFTERWARDS[-1]))


def _can_happen(move: Move, settings: Settings) -> bool:
    """Otherwise the move would change nothing."""
    if move[0] in ("the server rejects a call", "the tool turns destructive"):
        return settings.has_upstream
    if move[0] == "the store loses segments":
        return settings.long
    if move[0] in ("is approved", "is denied"):
        return bool(settings.approve)
    return move != ("changes client", "ann", settings.client)


def _with_a_fault_at_each_point(calm: Verdict) -> Iterator[History]:
    settings, moves = calm.history
    for point, count in Counter(calm.points).items():
        for number in _ends(count, 3 if point == "read" else 10):
            for fault in KINDS[point]:
                yield History(settings, (("fault", fault, point, number), *moves, *_AFTERWARDS))


def with_each_failure(calm: Verdict) -> Iterator[History]:
    """Each step and undo fails in each way. Then its retry fails too, or comes late, or follows the operator."""
    settings, moves = calm.history
    yield from _with_a_fault_at_each_point(calm)
    faults = [("fault", fault, point) for fault, point in _OF_A_STEP if point in calm.points]
    sequels = [
        *([(*fault, 0), ("time passes", "lease")] for fault in faults),
        *([("time passes", span)] for span in ("retain", "8 days")),
        [("time passes", "lease"), ("the operator makes a round",)],
    ]
    if settings.long:
        sequels.append([("the store loses segments",), ("time passes", "lease")])
    for fault, sequel in itertools.product(faults, sequels):
        for number in range(calm.points.count(fault[-1])):
            yield History(settings, ((*fault, number), *moves, *sequel, _AFTERWARDS[-1]))
    yield from _with_a_crash_after_a_rollback(calm)
    yield from _with_a_failure_behind_a_paused_worker(calm)


def with_an_unnoticed_crash() -> Iterator[History]:
    """A task's worker dies in its first step, and nothing is delivered or polled until the task is forgotten."""
    for settings, crash in itertools.product(KEYED_TASKS, ("dies before", "dies after")):
        yield History(settings, (("fault", crash, "effect", 0), GO_ON, ("time passes", "8 days"), _AFTERWARDS[-1]))


def _with_a_crash_after_a_rollback(calm: Verdict) -> Iterator[History]:
    """Unlike a refusal, a rollback is not in the journal. So the leg that takes over could try that step again."""
    settings, moves = calm.history
    rollbacks = [number for number, kind in enumerate(settings.steps.values()) if kind == "transact"]
    for number, point, crash in itertools.product(rollbacks, ("write", "effect"), ("dies before", "dies after")):
        for later in range(number + 1, calm.points.count(point) + 1):
            faults = [("fault", "raises", "effect", number), ("fault", crash, point, later)]
            yield History(settings, (*faults, *moves, *_AFTERWARDS))


def _with_a_failure_behind_a_paused_worker(calm: Verdict) -> Iterator[History]:
    """It pauses after each checkpoint of the last leg, and wakes when its successor has failed."""
    settings, moves = calm.history
    for number, fault in itertools.product(range(len(settings.kinds)), [("raises", "effect"), ("is refused", "step")]):
        lease = ("time passes", "lease")
        pause = [("fault", "pauses after", "write", number + 1), ("does not wait", "ann"), lease]
        yield History(settings, (*moves[:-1], *pause, ("fault", *fault, 0), ("resends", "ann"), lease))


def _ends(count: int, each: int) -> list[int]:
    return [number for number in range(count) if number < each or number >= count - each]


def around_the_table() -> Iterator[History]:
    """A record in each row of the table of moves, and then a request of each column."""
    with_old_tokens = [GO_ON, ("time passes", "window"), ("starts again", "ann"), GO_ON, ("time passes", "window")]
    rolled_back = [("the store saves",), ("the store rolls back",)]
    rows: list[list[Move]] = [
        [],
        [("does not wait", "ann")],
        [("fault", "dies before", "write", 1), GO_ON, ("time passes", "lease")],
        [("fault", "dies after", "effect", 0), GO_ON, ("time passes", "lease")],
        [GO_ON],
        [("says no", "ann")],
        [("says no", "ann"), *rolled_back],
        rolled_back,
        [("the store saves",), GO_ON, ("the store rolls back",)],
        [("the store rolls back",)],
        [("answers wrongly", "ann", 1), *rolled_back, ("resends", "ann")],
        [("one worker seals with a new key",), GO_ON],
        [("one worker seals with a new key",), ("resends", "ann"), ("says no", "ann")],
    ]
    for row, resume, backend in itertools.product(rows, (False, True), ("sealed", "opaque")):
        settings = Settings("mcpserver", "interactive", resume=resume, duration="slow", key=True, confirm=True)
        for requests in ("tries everything", "sends every token"):  # The first can take a key that is free.
            yield History(replace(settings, backend=backend), (*with_old_tokens, *row, (requests, "ann")))


def at_random(seed: int, options: Options) -> History:
    rng = random.Random(seed)
    settings = drawn.draw(options, rng)
    # Each history leaves most kinds of trouble out, so that the others meet often.
    mishaps = rng.sample(_MISHAPS, rng.randint(0, 5))
    faults = rng.sample(_FAULTS, rng.randint(2, 6))
    if settings.handler == "interactive":
        faults += rng.sample(_OF_A_STEP, rng.randint(0, 4))
    names = rng.choice([["ann"], ["ann"], ["ann", "ann", "bob"], list(ORDERS)])
    moves: list[Move] = []
    for _ in range(rng.randint(3, 8 if settings.has_queue else 20)):
        name, chance = rng.choice(names), rng.random()
        if chance < 0.25:
            moves += [("fault", *rng.choice(faults), rng.choice([0, 0, 1, 1, 2, 3, 4])), ("goes on", name)]
        elif chance < 0.45 and mishaps:
            moves += [_by(name, move) for move in rng.choice(mishaps)]
        elif chance < 0.55:
            moves.append((rng.choice(["starts again", "resends", "does not wait"]), name))
        elif chance < 0.63:
            moves.append(rng.choice([("time passes", "lease"), ("the operator makes a round",)]))
        elif chance < 0.65:
            moves.append(rng.choice([("the store saves",), ("the store rolls back",)]) if seed % 5 == 0 else GO_ON)
        else:
            moves.append(("goes on", name))
    return History(settings, tuple(moves))


def _by(name: str, move: Move) -> Move:
    return (move[0], name, *move[2:]) if move[1:2] == ("ann",) else move


def simpler_than(history: History) -> Iterator[History]:
    """Each history with one move less, or with one more setting at its default."""
    settings, moves = history
    for number in reversed(range(len(moves))):
        yield History(settings, moves[:number] + moves[number + 1 :])
    for name in vars(settings):
        plainer = replace(settings, **{name: getattr(Settings, name)})
        if plainer != settings and plainer.is_possible and plainer.has_queue == settings.has_queue:
            yield History(plainer, moves)
