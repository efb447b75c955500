"""What can happen in a history. A move is its name, and for some a user or a number after it."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from .client import Client
from .facts import Order, Request
from .operator import Operator
from .world import RETAIN, TTL, WINDOW, World

Move = tuple[Any, ...]
ORDERS = {"ann": Order("ann", "A"), "bob": Order("bob", "A"), "ann again": Order("ann", "B")}
_WAITS = {"ttl": TTL + 1, "window": WINDOW + 1, "retain": RETAIN + 100, "60 hours": 60 * 3600, "8 days": 8 * 86_400}
WAITS = ("lease", *_WAITS)


class Stage:
    """Everyone who makes moves."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.operator = Operator(world)
        self.clients = {name: Client(world, order) for name, order in ORDERS.items()}

    async def play(self, move: Move) -> None:
        name, *arguments = move
        if name in OF_A_CLIENT:
            await OF_A_CLIENT[name](self, self.clients[arguments[0]], *arguments[1:])
        else:
            await OF_THE_WORLD[name](self, *arguments)

    def other_than(self, client: Client) -> Client:
        return self.clients["bob" if client is self.clients["ann"] else "ann"]


Action = Callable[..., Awaitable[None]]
OF_A_CLIENT: dict[str, Action] = {}
OF_THE_WORLD: dict[str, Action] = {}


def _move(table: dict[str, Action]) -> Callable[[Action], Action]:
    return lambda action: table.setdefault(action.__name__.replace("_", " "), action)


@_move(OF_A_CLIENT)
async def goes_on(stage: Stage, client: Client) -> None:
    await client.go_on()


@_move(OF_A_CLIENT)
async def starts_again(stage: Stage, client: Client) -> None:
    await client.call()


@_move(OF_A_CLIENT)
async def resends(stage: Stage, client: Client) -> None:
    await client.resend()


@_move(OF_A_CLIENT)
async def sends_two_copies(stage: Stage, client: Client) -> None:
    client.waits = False
    await client.go_on()
    await client.resend()


@_move(OF_A_CLIENT)
async def does_not_wait(stage: Stage, client: Client) -> None:
    client.waits = False
    await client.go_on()


@_move(OF_A_CLIENT)
async def loses_the_reply(stage: Stage, client: Client) -> None:
    client.hears = False
    await client.go_on()


@_move(OF_A_CLIENT)
async def says_no(stage: Stage, client: Client) -> None:
    client.says = "no"
    await (client.answer() if client.question else client.go_on())


@_move(OF_A_CLIENT)
async def answers_wrongly(stage: Stage, client: Client, times: int = 1) -> None:
    for _ in range(times):
        client.says = "nonsense"
        await client.go_on()


@_move(OF_A_CLIENT)
async def answers_an_old_question(stage: Stage, client: Client) -> None:
    shown = [
        each for each in stage.world.facts.questions if each.shown_in.order == client.order and each.shown_in.reply
    ]
    for question in [each for each in shown if each.key or each.code][-2:][:1]:
        await client.answer(question)


@_move(OF_A_CLIENT)
async def tries_everything(stage: Stage, client: Client) -> None:
    """From a second client at once: its key for something else, each token that it has had, and the call itself."""
    await _hasty(client, _other_arguments(client.order)).call()
    await sends_every_token(stage, client)
    await _hasty(client, client.order).call()


@_move(OF_A_CLIENT)
async def sends_every_token(stage: Stage, client: Client) -> None:
    shown = [each for each in stage.world.facts.questions if each.shown_in.order == client.order and each.token]
    for question, said in itertools.product(shown[-4:], ("no", "yes")):
        for _ in range(2):  # once for each worker
            second = _hasty(client, client.order)
            second.says = said
            await second.answer(question)


def _hasty(client: Client, order: Order) -> Client:
    second = Client(client.world, order)
    second.waits = False
    return second


def _other_arguments(order: Order) -> Order:
    """The key of the order `a` is that of `A`."""
    return Order(order.user, order.name.lower())


@_move(OF_A_CLIENT)
async def answers_unasked(stage: Stage, client: Client) -> None:
    yes = {field: {"action": "accept", "content": {field: True}} for field in ("confirm", "sure")}
    await client.call(inputResponses=yes)


@_move(OF_A_CLIENT)
async def cancels(stage: Stage, client: Client) -> None:
    if client.task:
        return await client.about_task("cancel")
    await _leave(client, "cancels")


@_move(OF_A_CLIENT)
async def hangs_up(stage: Stage, client: Client) -> None:
    await _leave(client, "hangs up")


async def _leave(client: Client, how: str) -> None:
    client.waits = False
    await client.go_on()
    await asyncio.sleep(0.002 + client.world.duration * 0.75)
    client.leave(how)


@_move(OF_A_CLIENT)
async def changes_client(stage: Stage, client: Client, kind: str) -> None:
    client.kind = kind


@_move(OF_A_CLIENT)
async def uses_the_key_for_something_else(stage: Stage, client: Client) -> None:
    await Client(stage.world, _other_arguments(client.order)).call()


@_move(OF_A_CLIENT)
async def is_approved(stage: Stage, client: Client) -> None:
    await stage.world.approver.decide(client.order, approve=True)


@_move(OF_A_CLIENT)
async def is_denied(stage: Stage, client: Client) -> None:
    await stage.world.approver.decide(client.order, approve=False)


@_move(OF_A_CLIENT)
async def sends_anothers_ids(stage: Stage, client: Client) -> None:
    victim = stage.other_than(client)
    is_stranger = victim.order.user != client.order.user
    question = victim.question
    if question and (is_stranger or question.token or question.code):  # A user may answer any task of their own.
        await client.answer(question)
    if victim.task and is_stranger:
        await client.about_task("get", victim.task)
        for verb in ("get", "result", "list", "cancel"):
            await client.about_task(verb, victim.task, "older")


@_move(OF_THE_WORLD)
async def fault(stage: Stage, kind: str, point: str, after: int) -> None:
    stage.world.faults.arm(kind, point, after)


@_move(OF_THE_WORLD)
async def time_passes(stage: Stage, span: str) -> None:
    stage.world.tell(f"time passes: {span}")
    await stage.world.wait(_WAITS.get(span, stage.world.lease * 1.1))


@_move(OF_THE_WORLD)
async def the_operator_makes_a_round(stage: Stage) -> None:
    await stage.operator.make_a_round()


@_move(OF_THE_WORLD)
async def the_workers_die(stage: Stage) -> None:
    stage.world.trouble("the workers die")
    stage.world.restart_workers()


@_move(OF_THE_WORLD)
async def the_keys_rotate(stage: Stage, stages: int) -> None:
    for _ in range(stages):
        stage.world.trouble("the keys rotate")
        stage.world.rotate_keys()


@_move(OF_THE_WORLD)
async def one_worker_seals_with_a_new_key(stage: Stage) -> None:
    stage.world.trouble("one worker seals with a key that the other lacks")
    stage.world.split_keys(True)


@_move(OF_THE_WORLD)
async def the_store_saves(stage: Stage) -> None:
    stage.world.store.save()


@_move(OF_THE_WORLD)
async def the_store_rolls_back(stage: Stage) -> None:
    stage.world.trouble("the store rolls back")
    stage.world.facts.records_lost.append(stage.world.now())
    await stage.world.store.roll_back()


@_move(OF_THE_WORLD)
async def the_store_loses_segments(stage: Stage) -> None:
    stage.world.trouble("the store loses the segments of journals")
    await stage.world.store.lose_segments()


@_move(OF_THE_WORLD)
async def the_server_restarts(stage: Stage) -> None:
    stage.world.trouble("the server restarts")
    stage.world.restart_server()
    await asyncio.sleep(2)


@_move(OF_THE_WORLD)
async def the_server_rejects_a_call(stage: Stage, why: str) -> None:
    stage.world.upstream.rejects = why


@_move(OF_THE_WORLD)
async def the_tool_turns_destructive(stage: Stage) -> None:
    """The server does not announce it, but the host lists the tools again."""
    world = stage.world
    if not world.settings.has_upstream or world.upstream.destructive:
        return
    world.upstream.destructive = True
    listing = Request(-1, ORDERS["ann"], "tools/list", {}, "current", -1, world.now())
    troubles = len(world.facts.troubles)
    listings = [world.clients.start(way.list_tools(listing)) for way in world.workers]
    await asyncio.sleep(1)
    if all(each.done() for each in listings) and len(world.facts.troubles) == troubles:
        world.tell("the host's tools/list shows the tool as destructive")
        world.facts.shown_destructive = world.now()
