"""After three bad answers the guard ends a task itself, so its handler cannot run its undos."""

import asyncio

import pytest

from examples.rig.wire import Reply, accept
from mrtr_state import Call, Flow
from mrtr_state.core.ledger import operator
from mrtr_state.core.ledger.records import Closure
from tests.unit.flow.order import DAY
from tests.unit.tasks.office import DECLARED


@pytest.fixture
def gives_up(office, order, queue):
    async def gives_up(key="k", *, has_an_undo=True):
        async def checkout(flow: Flow):
            await flow.step("hold", order.act, "hold")
            if has_an_undo:
                flow.on_failure(flow.ensure, "release", order.act, "release")
            await flow.confirm("sure", "Sure?")

        order.use(checkout)
        await queue.call(key)
        question = await queue.run(handler=order.raising)
        account = queue.accounts[queue.latest]
        account |= {"status": "input_required", "inputRequests": question.result["inputRequests"]}
        for _ in range(3):
            (name,) = (await queue.poll()).result["inputRequests"]
            answers = {name: accept(sure="perhaps")}
            call = Call("tasks/update", queue.latest, {}, principal="alice", capabilities=DECLARED, answers=answers)
            assert "result" in Reply(await office.endpoint().serve(call, office))

    return gives_up


@pytest.mark.parametrize("key", ["k", None])
async def test_a_flow_with_undos_left_is_listed_once(queue, gives_up, key):
    await gives_up(key)
    listed = [((queue.key if key else queue.run_key()).hex(), 1)]
    assert [(each["record"], each["undos"]) for each in await queue.stuck()] == listed
    await queue.poll()
    await queue.poll()
    assert [(each["record"], each["undos"]) for each in await queue.stuck()] == listed


async def test_its_key_stays_shut(office, queue, gives_up):
    await gives_up()
    await queue.poll()
    await asyncio.sleep(29 * DAY)
    assert ((await queue.call()).reason, office.made) == ("invalid_answer", 1)


@pytest.mark.parametrize("key", ["k", None])
async def test_a_poll_does_not_list_it_again_once_it_is_resolved(queue, gives_up, key):
    await gives_up(key)
    await operator.resolve(queue.records, queue.run_key(), Closure("olga", "Released."), queue.tasks.ledger.now())
    await queue.poll()
    assert await queue.stuck() == []


async def test_a_flow_without_undos_is_not_listed(queue, gives_up):
    await gives_up(has_an_undo=False)
    await queue.poll()
    assert await queue.stuck() == []
