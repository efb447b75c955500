"""Plays one history: its moves, then a calm in which every call must come to an end, then the judge."""

import asyncio
import contextlib
import logging
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

from mrtr_state import Refused

from .approval_rules import ApprovalRules
from .client import Client, record_named_in
from .facts import Facts, Reply
from .failure_rules import FailureRules
from .judge import Broken, Judge
from .loop import Loop
from .moves import Move, Stage
from .settings import QUESTIONS, Settings
from .world import World

_MOVES_TO_AN_END = 40
_VISITS = 4  # of the operator: a retry, a step, and each of two undos


class History(NamedTuple):
    settings: Settings
    moves: tuple[Move, ...]

    def __str__(self) -> str:
        moves = "".join(f"        {move!r},\n" for move in self.moves)
        return f"History(\n    {self.settings!r},\n    (\n{moves}    ),\n)"


@dataclass
class Verdict:
    history: History
    facts: Facts
    points: list[str]
    """The kind of each point at which a fault could have struck."""
    broken: Broken | None

    def __str__(self) -> str:
        return "\n".join([str(self.broken), str(self.history), *self.facts.story])


def play(history: History) -> Verdict:
    """On the virtual clock."""
    with without_threads_or_logs(), asyncio.Runner(loop_factory=Loop) as runner:
        return runner.run(play_here(history))


async def play_here(history: History, queue_url: str = "") -> Verdict:
    world = World(history.settings, queue_url)
    stage, broken = Stage(world), None
    try:
        for move in history.moves:
            await stage.play(move)
        world.faults.stop()
        world.split_keys(False)
        try:
            for client in stage.clients.values():
                if client.latest:
                    await _bring_to_an_end(stage, client)
            await world.wait(world.lease / 2 + 3 * world.duration)
        finally:
            FailureRules(world.settings, world.facts).check()
            ApprovalRules(world.settings, world.facts).check()
            Judge(world.settings, world.facts).check()
        await _check_nothing_is_out_of_sight(stage)
        _check_nothing_noticed(stage, history)
    except Broken as found:
        broken = found
    except Refused as refused:  # A client gets a reply instead, so this is the approver, whose store never fails.
        broken = Broken("No dead end", f"The page takes no decision: {refused.reason}.")
    finally:
        story = list(world.facts.story)
        await world.close()
        world.facts.story = story
    return Verdict(history, world.facts, world.faults.points, broken)


async def _bring_to_an_end(stage: Stage, client: Client) -> None:
    """The client does what each reply says, and the operator follows the manual."""
    settings = stage.world.settings
    client.says = "yes"
    visits = 0
    for _ in range(_MOVES_TO_AN_END + 4 * QUESTIONS.get(settings.handler, 0)):
        if not client.is_done:
            await client.go_on()
        elif not _needs_the_operator(client.reply) or not await _call_the_operator(stage, client, visits):
            return
        elif (visits := visits + 1) > _VISITS:
            break
    raise Broken("No dead end", f"The call of {client.order} does not come to an end.")


def _needs_the_operator(reply: Reply) -> bool:
    return reply.outcome == "outcome_unknown" or record_named_in(reply) is not None


async def _call_the_operator(stage: Stage, client: Client, earlier_visits: int) -> bool:
    """Whether the call was sent again."""
    world, request = stage.world, client.latest
    named = record_named_in(client.reply)
    if not (named or world.settings.key):  # Only the log tells of a call that never had a record.
        return False
    if world.now() > request.replied + 10 * world.lease:  # It is old news.
        await client.resend()
        return True
    await stage.operator.stop_the_workers()
    stuck = stage.operator.stuck()
    records = [stuck[named]] if named in stuck else []
    if not named:
        records = [each for each in stuck.values() if each["principal"] == client.order.user]
    elif not records and earlier_visits and not world.settings.key:  # A task's run and its call are listed apart.
        calls = {name: stage.operator.call_of(record) for name, record in stuck.items()}
        records = [stuck[name] for name, call in calls.items() if call and call.chain == request.chain]
    if records and not stage.operator.deal_with(records[0], request, earlier_visits=earlier_visits):
        if world.settings.key:
            await client.call()  # It must stay shut.
        return False
    if not records and client.reply.outcome != "outcome_unknown":  # The judge knows whether it should be listed.
        return False
    if not (records or world.settings.key or request.method == "tools/call"):
        raise Broken("No dead end", f"#{request.number} is in doubt, and `list --stuck` does not show it.")
    await (client.call() if world.settings.key else client.resend())
    still_in_doubt = client.reply and client.reply.outcome == "outcome_unknown"
    if still_in_doubt and not records and record_named_in(client.reply) == named and not stage.operator.stuck():
        raise Broken("No dead end", f"#{request.number} is in doubt, and `list --stuck` does not show it.")
    return world.settings.key or request.method == "tools/call"


async def _check_nothing_is_out_of_sight(stage: Stage) -> None:
    world = stage.world
    rules = FailureRules(world.settings, world.facts)
    if rules.missing_from([]):  # Otherwise there is no need to wait for the leases to run out.
        await stage.operator.stop_the_workers()
        if missing := rules.missing_from(stage.operator.stuck_calls()):
            raise Broken("No dead end", f"{missing}, and `list --stuck` does not show it.")


def _check_nothing_noticed(stage: Stage, history: History) -> None:
    """Where nothing went wrong, a client that can be asked gets its success."""
    client = stage.clients["ann"]
    undisturbed = history.moves and all(move == ("goes on", "ann") for move in history.moves)
    should_succeed = history.settings.client in ("current", "no tasks") and history.settings.refused == "nothing"
    if undisturbed and should_succeed and client.reply.outcome != "success":
        raise Broken("No dead end", f"Nothing went wrong, and the call ended in {client.reply.outcome}.")


@contextlib.contextmanager
def without_threads_or_logs() -> Iterator[None]:
    """The virtual clock would race ahead of a thread, so a pool's work is done at once."""

    def submit(pool: object, fn: Any, /, *arguments: Any) -> Future[Any]:
        job: Future[Any] = Future()
        try:
            job.set_result(fn(*arguments))
        except Exception as error:
            job.set_exception(error)
        return job

    logging.disable(logging.CRITICAL)
    try:
        with patch.object(ThreadPoolExecutor, "submit", submit), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # Its worker was killed first.
            yield
    finally:
        logging.disable(logging.NOTSET)
