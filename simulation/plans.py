"""Which histories to play: each single fault in turn, or several at random."""

import random
from collections.abc import Iterator

from . import settings as drawn
from .faults import KINDS
from .history import History, Verdict
from .moves import OF_A_CLIENT, ORDERS, WAITS, Move
from .settings import QUESTIONS, Options, Settings
from .upstream import REJECTIONS

GO_ON = ("goes on", "ann")
_FAULTS = sorted({fault for faults in KINDS.values() for fault in faults})
_KINDS_OF_CLIENT = drawn.VIRTUAL["client"]
_WITH_A_VALUE = {"changes client": _KINDS_OF_CLIENT, "answers wrongly": (1, 3)}

_MISHAPS: list[list[Move]] = [
    *([(name, "ann")] for name in OF_A_CLIENT if name not in ("goes on", "sends anothers ids", *_WITH_A_VALUE)),
    *([(name, "ann", value)] for name, values in _WITH_A_VALUE.items() for value in values),
    *([("time passes", span)] for span in WAITS),
    *([("time passes", span), ("resends", "ann")] for span in ("ttl", "60 hours")),
    *([("the server rejects a call", why)] for why in REJECTIONS),
    [("loses the reply", "ann"), ("starts again", "ann")],
    [("sends anothers ids", "bob"), ("goes on", "bob")],
    [("sends anothers ids", "ann again")],
    [("the workers die",)],
    [("the keys rotate", 2)],
    [("the keys rotate", 3)],
    [("the store saves",), GO_ON, ("the store rolls back",), ("resends", "ann")],
    [("the server restarts",), ("goes on", "bob"), ("goes on", "bob")],
    [("the server restarts",), ("goes on", "ann again"), ("goes on", "ann again"), ("starts again", "ann")],
    [("the tool turns destructive",), ("goes on", "ann again")],
]
"""What can go wrong between two requests."""


def undisturbed(settings: Settings) -> History:
    """As many moves as take the call to its end."""
    questions = QUESTIONS.get(settings.handler, 1)
    moves = 1 + bool(settings.confirm) + questions
    if settings.task:
        moves += questions + 1
    return History(settings, (GO_ON,) * moves)


def with_each_single_fault(calm: Verdict) -> Iterator[History]:
    """`calm` is the verdict on the undisturbed history. In a long one, the middle only repeats the start."""
    settings, moves = calm.history
    for number, point in enumerate(calm.points):
        if not 30 < number < len(calm.points) - 8:
            for fault in KINDS[point]:
                yield History(settings, (("fault", fault, number), *moves, *moves[:2], ("starts again", "ann")))
    for number in range(len(moves) + 1):
        if not 4 < number < len(moves) - 2:
            for mishap in _MISHAPS:
                yield History(settings, (*moves[:number], *mishap, *moves[number:], ("starts again", "ann")))


def at_random(seed: int, options: Options) -> History:
    rng = random.Random(seed)
    settings = drawn.draw(options, rng)
    # Each history leaves most kinds of trouble out, so that the others meet often.
    mishaps = rng.sample(_MISHAPS, rng.randint(0, 5))
    faults = rng.sample(_FAULTS, rng.randint(1, 3))
    names = rng.choice([["ann"], ["ann"], ["ann", "ann", "bob"], list(ORDERS)])
    moves: list[Move] = []
    for _ in range(rng.randint(3, 8 if settings.has_queue else 20)):
        name, chance = rng.choice(names), rng.random()
        if chance < 0.25:
            moves += [("fault", rng.choice(faults), rng.randint(0, 7)), ("goes on", name)]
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
    for name, value in vars(settings).items():
        plainer = Settings(**vars(settings) | {name: getattr(Settings, name)})
        if plainer != settings and plainer.is_possible and plainer.has_queue == settings.has_queue:
            yield History(plainer, moves)
