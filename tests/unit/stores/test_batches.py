import asyncio

import pytest

from mrtr_state.stores import StoreError
from mrtr_state.stores.batches import MAX_BYTES, MAX_JOBS, Batcher


class Server:
    """Echoes each request, while `answers` is set. One batch is in flight at a time."""

    def __init__(self):
        self.batches, self.answers = [], asyncio.Event()
        self.batcher = Batcher(self.send, 1)
        self.answers.set()

    async def send(self, jobs):
        self.batches.append([job.request for job in jobs if job.is_waiting])
        await self.answers.wait()
        for job in jobs:
            if job.request == "crash":
                raise ConnectionError
            job.end(job.request)

    async def start(self, *requests, size=0):
        callers = [asyncio.create_task(self.batcher.submit(request, size)) for request in requests]
        for _ in range(5):
            await asyncio.sleep(0)
        return callers

    async def outcomes(self, *requests, size=0):
        return await asyncio.gather(*await self.start(*requests, size=size), return_exceptions=True)


@pytest.fixture
def server():
    return Server()


async def test_jobs_gather_while_a_batch_is_in_flight(server):
    server.answers.clear()
    callers = [*await server.start(1), *await server.start(2), *await server.start(3)]
    server.answers.set()
    assert (await asyncio.gather(*callers), server.batches) == ([1, 2, 3], [[1], [2, 3]])


async def test_a_batch_has_a_bounded_number_of_jobs(server):
    await server.outcomes(*range(MAX_JOBS + 1))
    assert [len(batch) for batch in server.batches] == [MAX_JOBS, 1]


@pytest.mark.parametrize(("size", "batches"), [(MAX_BYTES // 2, [[1, 2], [3]]), (MAX_BYTES + 1, [[1], [2], [3]])])
async def test_a_batch_has_a_bounded_size(server, size, batches):
    await server.outcomes(1, 2, 3, size=size)
    assert server.batches == batches


async def test_an_error_as_an_outcome_is_one_callers(server):
    error = ValueError()
    first, failing, last = await server.start(1, error, 3)
    assert (await first, failing.exception(), await last) == (1, error, 3)


async def test_a_failed_send_fails_the_jobs_that_are_left(server):
    assert [type(each) for each in await server.outcomes(1, "crash", 3)] == [int, ConnectionError, ConnectionError]


async def test_a_batch_outlives_the_caller_that_began_it(server):
    server.answers.clear()
    first, second = await server.start(1, 2)
    first.cancel()
    await asyncio.wait([first])
    server.answers.set()
    assert await second == 2


async def test_a_batch_that_nobody_waits_for_gives_up_its_turn(server):
    server.answers.clear()
    for caller in await server.start(1, 2):
        caller.cancel()
    await server.start()
    (later,) = await server.start(3)
    assert server.batches == [[1, 2], [3]]
    later.cancel()


async def test_a_job_does_not_join_a_batch_that_was_given_up(server):
    server.answers.clear()
    (in_flight,), (queued,) = await server.start(1), await server.start(2)
    queued.cancel()
    (later,) = await server.start(3)
    server.answers.set()
    assert await asyncio.gather(in_flight, later) == [1, 3]


async def test_a_caller_gets_an_error_if_its_batch_is_cancelled(server):
    server.answers.clear()
    before = asyncio.all_tasks()
    (caller,) = await server.start(1)
    (batch,) = asyncio.all_tasks() - before - {caller}
    batch.cancel()
    with pytest.raises(StoreError, match="cancelled"):
        await caller


async def test_a_job_sent_alone_takes_a_turn(server):
    server.answers.clear()
    alone = asyncio.create_task(server.batcher.send_alone(1))
    callers = [alone, *await server.start(2), *await server.start(3)]
    server.answers.set()
    assert (await asyncio.gather(*callers), server.batches) == ([1, 2, 3], [[1], [2, 3]])


async def test_it_is_idle_again_once_a_job_sent_alone_is_cancelled(server):
    server.answers.clear()
    alone = asyncio.create_task(server.batcher.send_alone(1))
    await server.start()
    was_idle = server.batcher.is_idle
    alone.cancel()
    await asyncio.wait([alone])
    assert (was_idle, server.batcher.is_idle) == (False, True)
