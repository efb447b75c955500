"""All that the judge knows: which effects happened, what each person said, and what each reply told."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Json = dict[str, Any]


def unbroken(text: str) -> str:
    """The gate breaks a question's long lines, and may do so within a phrase that the judge looks for."""
    return text.replace("\n    ", "")


class Order(NamedTuple):
    """What a user wants done. All calls for it have the same arguments, and the same key if there is one."""

    user: str
    name: str

    def __str__(self) -> str:
        return f"{self.user}/{self.name}"


class Reply(Json):
    """A JSON-RPC response. An HTTP response that holds none is an error with its status as the code."""

    @property
    def task(self) -> Json:
        result = self.get("result", {})
        return result if "taskId" in result else {}

    @property
    def final(self) -> "Reply":
        """The reply inside a finished task, or else this one."""
        match self.task:
            case {"status": "completed", "result": result}:
                return Reply(result=result)
            case {"status": "failed", "error": error}:
                return Reply(error=error)
        return self

    @property
    def notes(self) -> Json:
        notes = self["error"].get("data") if "error" in self else self["result"].get("_meta")
        return notes if isinstance(notes, dict) else {}

    @property
    def reason(self) -> str | None:
        return self.notes.get("mrtr-state/reason") or self.notes.get("reason")

    @property
    def code(self) -> int | None:
        return self.get("error", {}).get("code")

    @property
    def text(self) -> str:
        """Its own words, without an earlier reply that it may quote."""
        if "error" in self:
            return self["error"]["message"]
        return next((unbroken(part["text"]) for part in self["result"].get("content", ())), "")

    @property
    def failed(self) -> bool:
        return "error" in self or bool(self["result"].get("isError"))

    @property
    def is_task_not_found(self) -> bool:
        return self.code == -32602 and self.text.endswith("not found")

    @property
    def is_denied(self) -> bool:
        return "A person has denied this call" in self.text

    @property
    def outcome(self) -> str:
        if self.final is not self:
            return self.final.outcome
        if self.task:
            return f"task {self.task['status']}"
        if self.reason:
            return self.reason
        if self.failed:
            return "error" if self.code is None else f"error {self.code}"
        if self["result"].get("resultType") == "input_required":
            return "question"
        return "success" if self.text else "acknowledged"


@dataclass(eq=False)
class Question:
    shown_in: "Request"
    at: float
    key: str
    """Under which it is answered."""
    field: str
    """`confirm` for the gate's, and `sure` for the handler's."""
    text: str
    token: str | None = None
    code: str | None = None

    @property
    def is_about_a_repeat(self) -> bool:
        return "The same call" in unbroken(self.text)


@dataclass(eq=False)
class Answer:
    request: "Request"
    question: Question
    said: str
    """`yes`, `no` or `nonsense`."""
    at: float


@dataclass(eq=False)
class Request:
    number: int
    order: Order
    method: str
    params: Json
    client: str
    chain: int
    """The number of the first request from which tokens, codes and task ids lead to this one."""
    sent: float
    stolen: bool = False
    """Whether its token, code or task id was given for another order."""
    answer: Answer | None = None
    reply: Reply | None = None
    replied: float = float("inf")
    heard: bool = True
    """False if the client has stopped listening for its reply."""


class Run(NamedTuple):
    """A handler was entered, with the arguments of this request."""

    request: Request
    at: float
    in_task: bool


class Effect(NamedTuple):
    run: Run
    step: str
    at: float
    downstream_key: str | None


@dataclass(eq=False)
class Try:
    """A provider was asked to act."""

    run: Run
    step: str
    began: float
    outcome: str | None = None
    """`returned`, `refused` or `raised`. It has none while it runs, or if its worker was stopped."""
    ended: float = float("inf")


@dataclass(eq=False)
class Trace:
    """What the runs of an `@interactive` handler did that had the same downstream keys, and so were of one flow."""

    runs: list[Run] = field(default_factory=list)
    endings: list[str | None] = field(default_factory=list)
    """Of each run: `returned`, `raised`, or none if it was interrupted."""
    tries: list[Try] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    is_kept: bool = False

    @property
    def request(self) -> Request:
        return self.runs[0].request

    @property
    def began(self) -> float:
        return self.runs[0].at


class Ruling(NamedTuple):
    """A command of the operator that changed the record of this request."""

    request: Request
    command: str
    step: str | None
    at: float


class Decision(NamedTuple):
    """One that the page of approvals has taken."""

    order: Order
    id: str
    approves: bool
    at: float
    knows_of_a_run: bool


@dataclass
class Facts:
    now: Callable[[], float]
    requests: list[Request] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    tries: list[Try] = field(default_factory=list)
    traces: dict[str, Trace] = field(default_factory=dict)
    rulings: list[Ruling] = field(default_factory=list)
    tasks: list[Any] = field(default_factory=list)
    """Those that a server behind the guard has made."""
    troubles: list[float] = field(default_factory=list)
    """When a fault struck, or a client left a call."""
    records_lost: list[float] = field(default_factory=list)
    """When the store rolled back, or a key that had written records was dropped."""
    shown_destructive: float | None = None
    """When the host had a `tools/list` that shows the tool as destructive."""
    story: list[str] = field(default_factory=list)
