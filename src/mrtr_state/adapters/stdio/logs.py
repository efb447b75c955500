"""The stderr of `wrap` and of its server. A host need not read it, so a write to it must never wait."""

import atexit
import contextlib
import os
import queue
import select
import sys
from threading import Thread

_CHUNK = 4096
_CHUNKS = 2048  # that are kept for a host that is behind
_PATIENCE = 0.5  # seconds for the last words, at the exit


def take_stdout() -> int:
    """From here on, whatever prints is a log line. Returns the descriptor that leads to the host.

    Threads carry the lines: to make stderr non-blocking would change it for every process that shares it.
    """
    protocol, stderr = os.dup(1), os.dup(2)
    logged, log = os.pipe()
    _print_to(log)
    held: queue.Queue[bytes] = queue.Queue(_CHUNKS)
    Thread(target=_collect, args=(logged, held), daemon=True).start()
    delivery = Thread(target=_deliver, args=(held, stderr), daemon=True)
    delivery.start()
    atexit.register(_finish, delivery)
    return protocol


def _print_to(descriptor: int) -> None:
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def _collect(logged: int, held: queue.Queue[bytes]) -> None:
    while chunk := os.read(logged, _CHUNK):
        with contextlib.suppress(queue.Full):
            held.put_nowait(chunk)
    held.put(b"")


def _deliver(held: queue.Queue[bytes], stderr: int) -> None:
    while chunk := held.get():
        with contextlib.suppress(OSError):
            select.select([], [stderr], [])  # The host may have made it non-blocking.
            os.write(stderr, chunk)


def _finish(delivery: Thread) -> None:
    sys.stdout.flush()
    _print_to(os.open(os.devnull, os.O_WRONLY))
    delivery.join(_PATIENCE)
