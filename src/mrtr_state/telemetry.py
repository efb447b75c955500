"""The logger, and one span and one count for each leg. Nothing that a client wrote gets into them."""

import logging
import time
from contextvars import ContextVar

from opentelemetry import metrics, trace

from .call import ASKING_METHODS, MODERN

log = logging.getLogger("mrtr_state")

OTHER = "_OTHER"
_METHODS = frozenset({*ASKING_METHODS, "once"})
_VERSIONS = frozenset({"2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", MODERN})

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
        labels: dict[str, str | bool] = {
            "mcp.method.name": method_label(method),
            "mcp.protocol.version": version if version in _VERSIONS else OTHER,
            "mrtr_state.name": name,
            "mrtr_state.outcome": self.outcome,
            "mrtr_state.replayed": self.replayed,
        }
        _legs.add(1, labels)
        if self.store_time:
            _store_time.add(self.store_time, labels)
        attributes = {**labels, "mrtr_state.store.time": self.store_time}
        _tracer.start_span("mrtr_state.leg", attributes=attributes, start_time=self._start).end()
        log.debug("leg: %s", attributes)
