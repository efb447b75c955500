"""The logger, and one span and one count for each leg. Nothing that a client wrote gets into them."""

import logging
import time
from collections.abc import Mapping
from contextvars import ContextVar
from functools import lru_cache

from opentelemetry import metrics, trace

from .protocol import ASKING_METHODS, MODERN

log = logging.getLogger("mrtr_state")

OTHER = "_OTHER"
_METHODS = frozenset({*ASKING_METHODS, "once"})
_VERSIONS = frozenset({"2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", MODERN})
_LABELS = ("mcp.method.name", "mcp.protocol.version", "mrtr_state.name", "mrtr_state.outcome", "mrtr_state.replayed")

_tracer = trace.get_tracer("mrtr_state")
_meter = metrics.get_meter("mrtr_state")
_legs = _meter.create_counter("mrtr_state.legs", "{leg}", "Requests that the guard handled")
_store_time = _meter.create_counter("mrtr_state.store.time", "s", "Time that legs spent in store trips")

_current: ContextVar["Observation | None"] = ContextVar("mrtr_state.observation", default=None)


def method_label(method: str) -> str:
    return method if method in _METHODS else OTHER


def add_store_time(seconds: float) -> None:
    if observation := _current.get():
        observation.store_time += seconds


class Observation:
    """Begins with a leg. Its span is made at the end, so that no exception's text can be recorded on it."""

    outcome = "exception"
    replayed = False
    store_time = 0.0

    def __init__(self) -> None:
        self._start = time.time_ns()
        self._reset = _current.set(self)

    def end(self, method: str, name: str, version: str) -> None:
        """`name` must be one that the server defined, or `OTHER`."""
        _current.reset(self._reset)
        labels = _labels(
            method_label(method), version if version in _VERSIONS else OTHER, name, self.outcome, self.replayed
        )
        _legs.add(1, labels)
        if self.store_time:
            _store_time.add(self.store_time, labels)
        span = _tracer.start_span("mrtr_state.leg", attributes=labels, start_time=self._start)
        if span.is_recording():
            span.set_attribute("mrtr_state.store.time", self.store_time)
            span.end()
        log.debug("leg: %s, %.6f s in the store", labels, self.store_time)


@lru_cache(maxsize=1024)
def _labels(*values: str | bool) -> Mapping[str, str | bool]:
    return dict(zip(_LABELS, values, strict=True))
