"""What a history draws before it begins: a handler, the guard's settings, a way in, and how people behave."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

Options = Mapping[str, Sequence[Any]]

QUESTIONS = {"plain": 0, "asks": 1, "asks twice": 2, "asks often": 14}
"""Of each hand-written handler."""
UNDOS = {"hold": "release", "pay": "refund"}
"""The steps that can be undone, each with the step that does it."""

# The first value of each is its default. One that is there twice is drawn twice as often.
_COMMON: Options = {
    "handler": ("plain", "asks", "asks twice", "interactive"),
    "before": ("nothing", "step", "ensure", "transact"),
    "after": ("step", "ensure", "transact"),
    "resume": (False, True),
    "undo": ("nothing", "step", "ensure", "transact"),
    "once_paid": ("nothing", "keep", "on_failure"),
    "on_error": ("raises", "is kind", "goes on"),
    "checks": (False, False, True),
    "refused": ("nothing", "nothing", "nothing", "pay", "mail"),
    "long": (False, False, True),
    "key": (False, True),
    "confirm": (False, True, "destructive"),
    "approve": (False, False, False, "after the wait", "during the wait"),
    "window": (False, True),
    "relay": (False, True),
    "rerun": (False, True),
    "backend": ("sealed", "opaque", "mixed"),
    "client": ("current", "no tasks", "no elicitation", "older", "older, no elicitation"),
    "habit": ("resends", "starts again", "says no", "cancels"),
    "operator": ("settles", "frees", "resolves"),
}
VIRTUAL: Options = {
    **_COMMON,
    "way": ("handle", "mcpserver", "fastmcp", "asgi", "wrap"),
    "handler": (*_COMMON["handler"], "asks often"),
    "task": (False, "for an hour", "for ever", "for longer and longer"),
    "ignores_cancel": (False, True),
    "duration": ("brief", "slow", "past its lease"),
}
REAL_QUEUE: Options = {
    **_COMMON,
    "way": ("fastmcp",),
    "task": ("optional", "required"),
    "queue_retries": (False, True),
    "client": ("current", "current", "current", "no tasks", "no elicitation"),
    "handler": (*_COMMON["handler"], "interactive", "interactive", "interactive"),
    "key": (False, True, True),
    "rerun": (False, False, False, True),
}
"""Histories on the real clock are few, so the values that matter most there are drawn more often."""
_INTERACTIVE_ONLY = ("before", "after", "resume", "undo", "once_paid", "on_error", "checks", "refused", "long")


@dataclass(frozen=True, repr=False)
class Settings:
    way: str = "handle"
    handler: str = "plain"
    before: str = "nothing"
    """The kind of step before an `@interactive` handler's question."""
    after: str = "step"
    """The kind of the two steps after it."""
    resume: bool = False
    duration: str = "brief"
    """Of an effect."""
    key: bool = False
    confirm: bool | str = False
    approve: bool | str = False
    """When the approver decides."""
    window: bool = False
    relay: bool = False
    rerun: bool = False
    backend: str = "sealed"
    task: bool | str = False
    """How long a server behind the guard says that it keeps a task. In FastMCP, the tool's task mode."""
    ignores_cancel: bool = False
    queue_retries: bool = False
    client: str = "current"
    habit: str = "resends"
    """What the client does first when it has no reply that it can use."""
    operator: str = "settles"
    """What the operator tries first."""
    undo: str = "nothing"
    """The kind of step that the handler gives to `on_failure`."""
    once_paid: str = "nothing"
    """Which method of the flow it calls after the payment."""
    on_error: str = "raises"
    """What it does with a step's exception. It goes on only after a `NoEffect`."""
    checks: bool = False
    """Whether it begins by refusing an order that it has paid."""
    refused: str = "nothing"
    """The step that always raises `NoEffect`. So a single fault can strike in an undo."""
    long: bool = False
    """Whether it remembers so much after each step that its journal moves to segments."""

    def __repr__(self) -> str:
        chosen = [each.name for each in fields(self) if getattr(self, each.name) != each.default]
        return f"Settings({', '.join(f'{name}={getattr(self, name)!r}' for name in chosen)})"

    @property
    def has_upstream(self) -> bool:
        """Whether the handler runs in a server behind the guard, and not in the guard's own process."""
        return self.way in ("asgi", "wrap")

    @property
    def has_queue(self) -> bool:
        return self.way == "fastmcp" and bool(self.task)

    @property
    def steps(self) -> dict[str, str]:
        """The handler's effects in their order, each with its kind."""
        if self.handler != "interactive":
            return dict.fromkeys(["hold", "pay"] if QUESTIONS[self.handler] > 1 else ["pay"], "by hand")
        first = {} if self.before == "nothing" else {"hold": self.before}
        return first | {"pay": self.after, "mail": self.after}

    @property
    def undos(self) -> dict[str, str]:
        """The part of `UNDOS` that the handler uses."""
        if self.undo == "nothing":
            return {}
        steps = ["hold", "pay"] if self.once_paid == "on_failure" else ["hold"]
        return {step: UNDOS[step] for step in steps if step in self.steps}

    @property
    def kinds(self) -> dict[str, str]:
        """The steps and then the undos, in their order, each with its kind."""
        return self.steps | dict.fromkeys(reversed(self.undos.values()), self.undo)

    def questions_before(self, step: str) -> int:
        """How many of the handler's own questions need a yes before this step."""
        if self.handler == "interactive":
            return 0 if step in ("hold", "release") else 1
        return 1 if step == "hold" else QUESTIONS[self.handler]

    @property
    def is_possible(self) -> bool:
        if self.handler == "interactive":
            if self.has_upstream:
                return False
        elif any(getattr(self, name) != getattr(Settings, name) for name in _INTERACTIVE_ONLY):
            return False
        if self.task in VIRTUAL["task"][1:]:
            return self.has_upstream
        return not self.ignores_cancel and self.handler != "asks often"


KEYED_TASKS = [
    Settings("fastmcp", "interactive", "step", resume=True, key=True, task="optional"),
    Settings("fastmcp", "interactive", "step", key=True, task="required", operator="frees"),
    Settings("fastmcp", "interactive", "step", "ensure", True, key=True, task="optional", client="no tasks"),
    Settings("fastmcp", "interactive", "step", "ensure", True, key=True, task="optional", long=True),
    Settings("fastmcp", "interactive", "step", resume=True, key=True, task="optional", undo="ensure", refused="pay"),
]
"""Where a key, a task and recovery meet. No pair of settings is sure to bring all three together."""

_UNDOES = Settings("mcpserver", "interactive", "ensure", "ensure", resume=True, key=True, undo="ensure")
_UNDOES_TWICE = replace(_UNDOES, once_paid="on_failure", refused="mail")
FAILING_FLOWS = [
    replace(_UNDOES, way="handle", after="step"),
    replace(_UNDOES, way="handle", after="transact", once_paid="on_failure"),
    replace(_UNDOES_TWICE, way="fastmcp"),
    replace(_UNDOES_TWICE, undo="step", after="step", resume=False),
    replace(_UNDOES_TWICE, undo="step", after="transact", on_error="is kind"),
    replace(_UNDOES_TWICE, undo="transact"),
    replace(_UNDOES_TWICE, way="handle", key=False),
    replace(_UNDOES_TWICE, checks=True),
    replace(_UNDOES_TWICE, way="handle", before="step", long=True),
    replace(_UNDOES, once_paid="keep", refused="pay", on_error="goes on"),
]
"""Where undos and recovery meet, so that a fault strikes at each point of each kind of undo."""


def draw(options: Options, rng: random.Random) -> Settings:
    chosen = {name: rng.choice(values) for name, values in options.items()}
    if chosen["way"] in ("asgi", "wrap"):
        if chosen["handler"] == "interactive":
            chosen["handler"] = "asks twice"
    elif options == VIRTUAL:
        chosen["task"] = False
    if chosen.get("queue_retries"):  # FastMCP cannot run such a tool outside its queue.
        chosen["task"] = "required"
    if not chosen["task"]:
        chosen["ignores_cancel"] = False
        if chosen["handler"] == "asks often":
            chosen["handler"] = "asks" if chosen["way"] in ("asgi", "wrap") else "interactive"
    if chosen["handler"] != "interactive":
        chosen = {name: value for name, value in chosen.items() if name not in _INTERACTIVE_ONLY}
    settings = Settings(**chosen)
    assert settings.is_possible, settings
    return settings


def pairs_in(settings: Settings, options: Options) -> set[object]:
    return set(itertools.combinations([(name, getattr(settings, name)) for name in options], 2))


def every_pair(options: Options) -> Iterator[Settings]:
    """Few settings, among which each two values that can meet do meet."""
    rng = random.Random(0)
    candidates = {each: pairs_in(each, options) for each in (draw(options, rng) for _ in range(4000))}
    missing = set().union(*candidates.values())
    while missing:
        best = max(candidates, key=lambda each: len(candidates[each] & missing))
        missing -= candidates[best]
        yield best
