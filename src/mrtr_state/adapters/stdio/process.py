"""The life of `wrap` and of the server that it starts."""

import asyncio
import os
import pwd
import selectors
import signal
import socket
import subprocess
from collections.abc import Awaitable, Sequence

from ...endpoint import Endpoint
from ...guard import Guard, endpoints_of
from ..jsonrpc import REQUEST_BYTES, RESPONSE_BYTES
from .family import Family, bound_to_this_process
from .peer import Peer
from .relay import Relay

_SECRETS = ("MRTR_STATE_KEYS", "MRTR_STATE_STORE")
_PATIENCE = 1.0  # seconds for each stage of a shutdown. Hosts wait about two before they send a signal.


def wrap(command: Sequence[str], guard: Guard, stdout: int) -> int:
    """Returns the status to exit with."""
    endpoint = endpoints_of(guard).for_the_wire()
    env = {name: value for name, value in os.environ.items() if name not in _SECRETS}
    (server_in, to_server), (from_server, server_out) = os.pipe(), os.pipe()
    try:
        process = subprocess.Popen(
            command, stdin=server_in, stdout=server_out, env=env, preexec_fn=bound_to_this_process()
        )
    except OSError as error:
        fix = "Give each word of the command as an argument of its own." if " " in command[0] else "Give its full path."
        raise ValueError(f"{command[0]!r} cannot be started: {error.strerror}. {fix}") from None
    os.close(server_in)
    os.close(server_out)
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selectors.SelectSelector())) as runner:
        return runner.run(_run(endpoint, guard, process, (0, stdout), (from_server, to_server)))


async def _run(
    endpoint: Endpoint,
    guard: Guard,
    process: subprocess.Popen[bytes],
    host_ends: tuple[int, int],
    ends: tuple[int, int],
) -> int:
    host, server = Peer(*host_ends, REQUEST_BYTES), Peer(*ends, RESPONSE_BYTES)
    relay, loop, signalled = Relay(endpoint, host, server, local_user()), asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, signalled.set)
    exited = loop.run_in_executor(None, process.wait)
    family = Family(process.pid)
    # Early, since a launcher that dies takes the trail to its children with it.
    meeting = asyncio.create_task(family.meet_after(relay.server_spoke))
    await _first(
        None, _pass_on_the_end_of_input(relay, family), asyncio.shield(exited), signalled.wait(), host.hung_up()
    )

    died = exited.done() or server.ended.is_set()
    meeting.cancel()
    family.meet()
    host.end()
    if relay.has_claims and not died:
        await _first(None, guard.aclose(), server.ended.wait(), signalled.wait(), asyncio.shield(exited))
    server.close_output()
    for number in (signal.SIGTERM, signal.SIGKILL):
        patience = _PATIENCE / 2 if signalled.is_set() else _PATIENCE  # The host's own SIGKILL is near.
        others = [family.gone()] if number == signal.SIGKILL else []
        await _first(patience, asyncio.gather(asyncio.shield(exited), server.ended.wait(), *others))
        process.send_signal(number)
        family.send_signal(number)

    server.read_the_rest()
    await _first(None, _delivered(relay), _soon_after(signalled))
    server.end()
    await _first(5, _calls_over(relay))
    await _first(5, guard.aclose())
    status = await exited
    return status if status >= 0 else 128 - status if died else 0


async def _pass_on_the_end_of_input(relay: Relay, family: Family) -> None:
    """Returns only if the server's output ends first."""
    await _first(None, relay.host.ended.wait(), relay.server.ended.wait())
    if not relay.host.ended.is_set():
        return
    while relay.owes_the_server or relay.has_claims:  # Many servers drop their calls at the end of input.
        await asyncio.sleep(0.02)
    await relay.server.flushed.wait()
    family.meet()
    relay.server.close_output()
    await asyncio.Future()  # How long the server may take now is for the host to say.


async def _delivered(relay: Relay) -> None:
    await relay.server.ended.wait()
    await _calls_over(relay)
    await relay.host.flushed.wait()


async def _soon_after(event: asyncio.Event) -> None:
    await event.wait()
    await asyncio.sleep(_PATIENCE / 2)


async def _first(seconds: float | None, *events: Awaitable[object]) -> None:
    waits = [asyncio.ensure_future(each) for each in events]
    await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    for each in waits:
        each.cancel()
    await asyncio.gather(*waits, return_exceptions=True)


async def _calls_over(relay: Relay) -> None:
    if relay.calls:
        await asyncio.wait(relay.calls.values())


def local_user() -> str:
    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # as in many containers
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"
