"""A user and their client, who want one order done."""

import asyncio
import re

from .facts import Answer, Json, Order, Question, Reply, Request
from .handlers import TOOL
from .ways.way import MODERN, version_of
from .world import World

_SAID = {"yes": True, "no": False, "nonsense": "maybe"}
_REJECTED = ("error -32022", "error -32021", "error -32001")
_TWO_HOURS = 7200


class Client:
    def __init__(self, world: World, order: Order) -> None:
        self.world, self.order = world, order
        self.kind = world.settings.client
        self.says = "yes"
        """What the user answers to the next question."""
        self.waits = True
        """Whether the next request is waited for."""
        self.hears = True
        """Whether the reply to the next request arrives."""
        self.latest: Request | None = None
        self.question: Question | None = None
        """The latest that the user has seen."""
        self.task: Request | None = None
        """The request that brought the id of the latest task."""
        self._has_habit = True
        self._leaving: list[asyncio.Future[str]] = []
        self._flying: asyncio.Task[None] | None = None

    @property
    def reply(self) -> Reply | None:
        return self.latest.reply if self.latest and self.latest.heard else None

    @property
    def is_done(self) -> bool:
        """Whether the latest reply asks for nothing more."""
        return self._next() is None

    async def go_on(self) -> None:
        """Do what the latest reply says."""
        if self._flying:
            await asyncio.wait([self._flying], timeout=self._patience)
        if action := self._next():
            await action()

    async def call(self, **params: object) -> None:
        self.task = None
        await self._send("tools/call", self._call() | params)

    async def resend(self) -> None:
        if not (old := self.latest):
            return await self.call()
        has_ids = old.chain != old.number
        await self._send(old.method, old.params, old.chain if has_ids else None, old.answer, stolen=old.stolen)

    async def answer(self, question: Question | None = None) -> None:
        if not (question := question or self.question):
            return
        said = self._say()
        chain, responses = question.shown_in.chain, {question.key: _response(question, said)}
        if question.code and said != "yes":  # A model has no way to pass anything else on.
            return
        if question.code:
            method, params = "tools/call", self._call(confirmation_code=question.code)
        elif question.token:
            method, params = "tools/call", self._call() | {"requestState": question.token, "inputResponses": responses}
        else:
            method, params = "tasks/update", {"taskId": question.shown_in.params["taskId"], "inputResponses": responses}
        stolen = question.shown_in.order != self.order
        if method == "tasks/update" and not stolen:
            self.task = question.shown_in
        answer = Answer(question.shown_in, question, said, 0)
        await self._send(
            method, params, None if stolen else chain, answer, stolen=stolen, kind=question.shown_in.client
        )

    async def about_task(self, verb: str, task: Request | None = None, kind: str = "current") -> None:
        if task := task or self.task:
            stolen = task.order != self.order
            params = {} if verb == "list" else {"taskId": task.reply.task["taskId"]}
            await self._send(f"tasks/{verb}", params, None if stolen else task.chain, stolen=stolen, kind=kind)

    def leave(self, how: str) -> None:
        for leaving in self._leaving:
            if not leaving.done():
                self.world.trouble(f"{self.order} {how}")
                leaving.set_result(how)

    def _next(self):
        reply = self.reply
        if self.latest is None:
            return self.call
        if reply and reply.reason == "awaiting_approval":
            return self._get_it_approved
        if reply is None or reply.reason == "retry_later" or "the same request again" in reply.text:
            return self._try_again
        if reply.task and str(self.order) not in reply.task.get("statusMessage", str(self.order)):
            return self.call if self.world.settings.key else None  # The id has come to name another of their tasks.
        if reply.outcome in ("question", "needs_confirmation", "task input_required") and self._is_asked:
            return self._ponder
        if reply.outcome in ("task working", "task input_required", "acknowledged"):
            return self._poll
        if reply.outcome in _REJECTED:
            return self._correct
        is_lost = reply.reason in ("invalid_request_state", "already_answered") or reply.is_task_not_found
        return self.call if is_lost and self.world.settings.key else None

    @property
    def _is_asked(self) -> bool:
        return self.question is not None and self.question.shown_in is self.latest

    @property
    def _patience(self) -> float:
        return 3 * self.world.lease + 4 * self.world.duration

    async def _ponder(self) -> None:
        if self.world.settings.handler == "asks often" and self.task:
            await self.world.wait(_TWO_HOURS)
        await self.answer()

    async def _get_it_approved(self) -> None:
        await self.world.approver.decide(self.order, approve=self._say() != "no")
        await self._resend_as_it_is_now()

    async def _poll(self) -> None:
        await self.world.wait(self.world.lease / 4)
        await self.about_task("get")

    async def _correct(self) -> None:
        if self.reply.outcome == "error -32021":
            self.kind = "current"
        await self._resend_as_it_is_now()

    async def _resend_as_it_is_now(self) -> None:
        """A client that has come to be asked has no use for a code."""
        answer = self.latest.answer
        has_changed = answer and answer.question.code and answer.question.shown_in.client != self.kind
        await (self.call() if has_changed else self.resend())

    async def _try_again(self) -> None:
        habit = self.world.settings.habit if self._has_habit else "resends"
        self._has_habit = False
        if self.reply and "newer client" in self.reply.text:
            self.kind = "current"
        if habit == "says no" and self.latest.answer and not self.question.code:
            self.says = "no"
            return await self.answer()
        if habit == "cancels" and self.task:
            return await self.about_task("cancel")
        self.leave("hangs up")
        await self.world.wait(self.world.lease * 0.55)
        await (self.call() if habit == "starts again" else self._resend_as_it_is_now())

    def _say(self) -> str:
        said, self.says = self.says, "yes"
        return said

    def _call(self, **more: str) -> Json:
        key = {"idempotency_key": self.order.name.lower()} if self.world.settings.key else {}
        return {"name": TOOL, "arguments": {"order": self.order.name, **key, **more}}

    async def _send(
        self,
        method: str,
        params: Json,
        chain: int | None = None,
        answer: Answer | None = None,
        *,
        stolen: bool = False,
        kind: str | None = None,
    ) -> None:
        facts, now = self.world.facts, self.world.now()
        number = len(facts.requests)
        if "arguments" in params:
            params = {**params, "arguments": {**params["arguments"], "sent_by": number}}
        kind = self._kind_for(method, params, answer, kind)
        request = Request(number, self.order, method, params, kind, number if chain is None else chain, now, stolen)
        request.heard, self.hears = self.hears, True
        facts.requests.append(request)
        if answer:
            request.answer = Answer(request, answer.question, answer.said, now)
            facts.answers.append(request.answer)
        if not stolen:
            self.latest = request
        self._flying = self.world.clients.start(self._exchange(request))
        waits, self.waits = self.waits, True
        await asyncio.wait([self._flying], timeout=self._patience if waits else 0.0015)

    def _kind_for(self, method: str, params: Json, answer: Answer | None, kind: str | None) -> str:
        """A client may have changed since a question came. It still answers in a way that can be understood."""
        if method != "tools/call":
            return kind or "current"
        if answer and answer.question.code:
            return answer.question.shown_in.client
        return "current" if "requestState" in params and version_of(self.kind) != MODERN else self.kind

    async def _exchange(self, request: Request) -> None:
        world, way = self.world, self.world.next_worker()
        leaving = asyncio.get_running_loop().create_future()
        self._leaving.append(leaving)
        world.tell(f"#{request.number} {self.order} -> {way.process.name}: {_described(request)}")
        exchange = world.clients.start(way.exchange(request, lambda params: self._asked(request, params), leaving))
        await asyncio.wait([exchange, world.death_of(way.process)], return_when=asyncio.FIRST_COMPLETED)
        self._leaving.remove(leaving)
        if not (exchange.done() and exchange.result()):
            return world.tell(f"#{request.number} gets no reply")
        reply = request.reply = Reply(exchange.result())
        request.replied = world.now()
        lost = "" if request.heard else ", lost on the way"
        world.tell(f"#{request.number} <- {reply.outcome}{lost}: {reply.final.text[:200]!r}".removesuffix(": ''"))
        if request.heard and not request.stolen:
            self._take(request, reply)

    def _take(self, request: Request, reply: Reply) -> None:
        if reply.task and request.method == "tools/call":
            self.task = request
        if code := reply.notes.get("mrtr-state/confirmation-code"):
            self.question = self._shown(Question(request, self.world.now(), "", "confirm", reply.text, code=code))
        for key, asked in reply.get("result", {}).get("inputRequests", {}).items():
            if re.search(f"about (?!{self.order})", asked["params"]["message"]):
                continue
            self.question = self._question(request, key, asked["params"])
            self.question.token = reply["result"].get("requestState")

    def _asked(self, request: Request, params: Json) -> Json:
        """On an older session, where a question is a request of the server."""
        question, said = self._question(request, "", params), self._say()
        self.world.facts.answers.append(Answer(request, question, said, self.world.now()))
        self.world.tell(f"#{request.number} is asked {question.text[:60]!r}, and says {said}")
        return _response(question, said)

    def _question(self, request: Request, key: str, params: Json) -> Question:
        (field,) = params["requestedSchema"]["properties"]
        return self._shown(Question(request, self.world.now(), key, field, params["message"]))

    def _shown(self, question: Question) -> Question:
        self.world.facts.questions.append(question)
        return question


def record_named_in(reply: Reply) -> str | None:
    found = re.search("record ([0-9a-f]{64})", reply.final.text)
    return found[1] if found else None


def _response(question: Question, said: str) -> Json:
    return {"action": "accept", "content": {question.field: _SAID[said]}}


def _described(request: Request) -> str:
    words = [request.method, f"({request.client})"]
    if answer := request.answer:
        words.append(f"{answer.said} to {answer.question.field} of #{answer.question.shown_in.number}")
    elif "inputResponses" in request.params:
        words.append("with answers to nothing")
    if "taskId" in request.params:
        words.append(f"task {request.params['taskId'][:6]}")
    return " ".join(words)
