"""A host that is slow, reads no stderr, or has no more to say. It sets the pace, as it would without `wrap`."""

import asyncio
import json
import os
import signal

import psutil
import pytest

from tests.integration.adapters.host import gone, oddity, shredder
from tests.tellers import until

MIB = 1 << 20


@pytest.fixture
def unread_pipe():
    reading, writing = os.pipe()
    yield writing
    os.close(reading)
    os.close(writing)


async def at_rest(process):
    """Returns once it has stopped working."""
    before = None
    while before != (before := process.cpu_times()[:2]):
        await asyncio.sleep(0.5)


async def test_a_server_may_log_to_a_stderr_that_nobody_reads(start, tmp_path, unread_pipe):
    host = await start(command=oddity(tmp_path), stderr=unread_pipe)
    host.call(1, "look", logs=10_000)
    assert (await host.next()).text == "café"


async def test_the_guard_may_log_to_a_stderr_that_nobody_reads(start, unread_pipe):
    host = await start(stderr=unread_pipe)
    host.process.stdin.write(b'{"method":"notifications/initialized"}\n' * 5000)
    host.send(id=1, method="ping")
    assert (await host.next())["id"] == 1


async def test_sigterm_works_while_stderr_is_full(start, tmp_path, unread_pipe):
    host = await start(command=oddity(tmp_path), stderr=unread_pipe)
    host.call(1, "look", logs=10**9)
    await until(lambda: "look" in host.effects)
    await asyncio.sleep(0.3)
    host.process.terminate()
    assert (await host.status(), all(map(gone, host.family))) == (0, True)


async def test_a_host_that_reads_stderr_loses_no_line(start, tmp_path):
    host = await start(command=oddity(tmp_path))
    host.call(1, "look", logs=1000)
    host.process.stdin.close()
    await host.status()
    assert (host.log.count("x"), host.log.count("y")) == (999_000, 999_000)


@pytest.mark.parametrize("key", [{}, {"idempotency_key": "k"}], ids=["the server's replies", "replays"])
async def test_replies_do_not_pile_up_for_a_host_that_does_not_read(start, tmp_path, key):
    host = await start(command=oddity(tmp_path), env={"MRTR_STATE_STORE": "memory://"})
    host.call(1, "pay", size=900_000, **key)
    await host.next()
    wrap = psutil.Process(host.process.pid)
    before = wrap.memory_info().rss
    for id in range(300):
        host.call(id, "pay", size=900_000, **key)
    await at_rest(wrap)
    growth = wrap.memory_info().rss - before
    assert {(await host.next())["id"] for _ in range(300)} == set(range(300))
    assert growth < 50 * MIB


async def test_calls_do_not_pile_up_for_a_server_that_does_not_read(start, tmp_path):
    host = await start(command=oddity(tmp_path))
    host.call("slow", "look", seconds=600)
    await until(lambda: "look" in host.effects)
    wrap = psutil.Process(host.process.pid)
    before = wrap.memory_info().rss
    for id in range(30_000):
        host.call(id, "look")
    await at_rest(wrap)
    growth = wrap.memory_info().rss - before
    host.process.terminate()
    assert growth < 100 * MIB


async def test_sigterm_works_while_the_host_does_not_read(start, tmp_path):
    host = await start(command=oddity(tmp_path))
    for id in range(100):
        host.call(id, "look", size=900_000)
    await at_rest(wrap := psutil.Process(host.process.pid))
    host.process.terminate()
    await until(lambda: gone(wrap))
    assert all(map(gone, host.family))


async def test_a_slow_host_gets_every_reply_of_a_server_that_has_exited(start, tmp_path):
    host = await start(command=oddity(tmp_path))
    for id in range(10):
        host.call(id, "look", size=900_000)
    host.process.stdin.close()
    await until(lambda: all(map(gone, host.family)))
    await asyncio.sleep(6)  # longer than any wait of a shutdown
    assert [len((await host.next()).text) for _ in range(10)] == [900_004] * 10


@pytest.mark.parametrize("options", [(), ("--repeat-window", "60")])
async def test_a_long_call_is_answered_after_the_end_of_input(start, tmp_path, options):
    host = await start(*options, command=oddity(tmp_path))
    host.call(1, "pay", seconds=3)
    host.process.stdin.close()
    assert ((await host.next()).text, await host.status()) == ("café", 0)


async def test_a_server_takes_its_time_to_exit_after_the_end_of_input(start, tmp_path):
    host = await start(command=oddity(tmp_path, "tidies up"))
    host.process.stdin.close()
    assert (await host.status(), host.effects[-1], host.log) == (3, "tidied", "Goodbye.\n")


async def test_a_servers_request_gets_an_error_at_the_end_of_input(start, tmp_path):
    host = await start(command=oddity(tmp_path))
    host.call(1, "pay", asks="roots/list", under=1, idempotency_key="k")
    await host.next()
    host.process.stdin.close()
    assert json.loads((await host.next()).text)["error"]["code"] == -32603


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_a_host_that_has_waited_long_enough_ends_the_server_by_a_signal(start, tmp_path, number):
    host = await start(command=shredder(tmp_path, "stubborn"))
    host.process.stdin.close()
    await asyncio.sleep(2.5)
    assert not any(map(gone, host.family))
    host.process.send_signal(number)
    await until(lambda: all(map(gone, host.family)))
