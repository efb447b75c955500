import contextlib
import functools
import logging
import traceback

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import Counter, MeterProvider
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from examples.rig.processes import free_port
from examples.rig.wire import accept
from mrtr_state import Call, Flow, Guard, Policy, Sealer, interactive, validate_responses
from mrtr_state.core.questions import Asking
from mrtr_state.core.telemetry import log
from mrtr_state.guard import endpoints_of
from mrtr_state.stores import MemoryStore, RedisStore
from tests.desk import CINDER, KEY, asks, form, nested, says

MARK = "5ec2e7"
SECRET_KEY = (MARK * 11)[:64]


@functools.cache
def exporters():
    """A process can set its providers only once."""
    spans, points = InMemorySpanExporter(), InMemoryMetricReader({Counter: AggregationTemporality.DELTA})
    (provider := TracerProvider()).add_span_processor(SimpleSpanProcessor(spans))
    trace.set_tracer_provider(provider)
    metrics.set_meter_provider(MeterProvider([points]))
    return spans, points


class StoredRecord:
    def __init__(self, spans, points):
        self._spans, self._points = spans, points
        spans.clear()
        points.get_metrics_data()

    def spans(self):
        return self._spans.get_finished_spans()

    def counters(self):
        scopes = self._points.get_metrics_data().resource_metrics[0].scope_metrics
        return {metric.name: metric.data.data_points for scope in scopes for metric in scope.metrics}


@pytest.fixture
def seen():
    return StoredRecord(*exporters())


async def five_legs(desk, seen):
    """The attributes of their spans, without the first part of each name."""
    tool = {"tool": {"name": "book"}}
    token = await desk.token()
    for each in (token, token, "forged"):
        await desk.leg(each, CINDER, call=tool)
    await desk.leg(rounds=0, call={"protocol_version": "2025-11-25"}, on=desk.b)
    return [{name.split(".", 1)[1]: value for name, value in span.attributes.items()} for span in seen.spans()]


async def test_each_leg_has_a_span(desk, seen):
    legs = await five_legs(desk, seen)
    assert [(each["name"], each["outcome"], each["replayed"], each["protocol.version"]) for each in legs] == [
        ("_OTHER", "asked", False, "2026-07-28"),
        ("book", "completed", False, "2026-07-28"),
        ("book", "completed", True, "2026-07-28"),
        ("book", "invalid_request_state", False, "2026-07-28"),
        ("book", "completed", False, "2025-11-25"),
    ]
    assert {each["method.name"] for each in legs} == {"tools/call"}


async def test_each_leg_is_counted(desk, seen):
    await five_legs(desk, seen)
    assert sum(point.value for point in seen.counters()["mrtr_state.legs"]) == 5


async def test_each_legs_time_in_the_store_is_measured(desk, seen):
    legs = await five_legs(desk, seen)
    assert [each["store.time"] > 0 for each in legs] == [True, True, True, False, False]
    for span in seen.spans():
        assert span.attributes["mrtr_state.store.time"] * 1e9 <= span.end_time - span.start_time
    stored = sum(point.value for point in seen.counters()["mrtr_state.store.time"])
    assert stored == pytest.approx(sum(each["store.time"] for each in legs))


async def send_made_up_names(desk):
    for number in range(50):
        forged = {"name": f"x{number}\nERROR forged", "protocol_version": f"9{number}\nERROR forged"}
        await desk.leg("forged", call=forged)


async def test_made_up_names_become_no_label(desk, seen):
    await send_made_up_names(desk)
    assert len(seen.counters()["mrtr_state.legs"]) == 1


async def test_made_up_names_forge_no_log_line(desk, caplog):
    caplog.set_level(logging.DEBUG, log.name)
    await send_made_up_names(desk)
    assert "forged" not in caplog.text


class Leaky(MemoryStore):
    async def swap(self, *args, **kwargs):
        raise OSError(f"redis://:{MARK}@host is down")


async def test_no_secret_gets_into_a_log_a_span_a_repr_or_an_error(desk, seen, caplog):
    caplog.set_level(logging.DEBUG)
    desk.configure(keys=SECRET_KEY)
    shown, tokens = [], []
    who = {"principal": MARK, "name": MARK, "headers": {"authorization": MARK}, "meta": {MARK: MARK}}
    good = {"room": accept(room="cinder", extra=MARK)}

    @interactive
    async def breaks_a_rule(flow: Flow):
        for _ in range(2):
            await flow.choose(MARK, MARK, [MARK], ask_if_one=False)

    async def handler(call):
        shown.append(repr(call))
        match call.arguments.get("how"):
            case "bad question":
                return asks({MARK: form({"type": MARK}, MARK)})
            case "huge":
                return asks(state=MARK * 2**20)
            case "rule":
                return await breaks_a_rule()
            case "raise" if call.answers:
                raise LookupError
            case "slow" if call.answers:
                return await desk.handler(Call("", "", {"rounds": 0, "seconds": 9999}))
        return says("Done.") if call.answers else asks(state=MARK)

    async def leg(token=None, answers=None, call=None, **options):
        reply = await desk.leg(token, answers, handler=handler, call=who | (call or {}), **{"note": MARK} | options)
        tokens.extend([reply.token] if reply.token else [])
        if reply.reason or "error" in reply:
            shown.append(str(reply))
        return reply.token

    @contextlib.contextmanager
    def failing():
        with pytest.raises(Exception) as raised:
            yield
        shown.extend([repr(raised.value), *traceback.format_exception(type(raised.value), raised.value, None)])

    token = await leg(idempotency_key=MARK)
    await leg(idempotency_key=MARK, note=MARK * 2)
    for key in (MARK * 99, [MARK]):
        await leg(idempotency_key=key)
    await leg(idempotency_key=MARK, call={"principal": None})
    for bad in (MARK, token[:-9], token):
        await leg(bad, good)
    for answers in (good | {MARK: nested(200)}, good, good, {"room": accept(room=MARK)}):
        await leg(token, answers, idempotency_key=MARK)
    token = await leg()
    for _ in range(3):
        token = await leg(token, {"room": accept(room=MARK)})
    for how in ("bad question", "huge"):
        await leg(how=how)
    await desk.leg(handler=handler, how="rule")
    token = await leg(how="raise")
    with failing():
        await leg(token, good, how="raise")
    await leg(token, good, how="raise")
    await leg(await leg(how="slow"), good, how="slow")
    for options in ({"authorize": lambda call: False}, {"policy": Policy(require_key=True)}, {"keys": KEY}):
        await leg(idempotency_key=MARK * (options.get("policy") is None), on=desk.worker(**options))
    await leg(on=desk.worker(store=Leaky()))
    desk.restore(desk.snapshot())
    await leg(tokens[-1], good, how="slow")

    sealer, call = Sealer(SECRET_KEY), Call("tools/call", MARK, {MARK: MARK}, token=MARK, answers=MARK)
    url = f"redis://:{MARK}@127.0.0.1:{free_port()}"
    shown += map(
        repr,
        (
            desk.a,
            vars(desk.a),
            vars(endpoints_of(desk.a)),
            endpoints_of(desk.a).for_functions.config,
            sealer,
            call,
            RedisStore(url),
            Policy(),
        ),
    )
    shown.append(str(validate_responses({"room": form()}, {"room": accept(room=MARK)}).reasons))
    for attempt in (
        lambda: Guard(keys=MARK, store="none"),
        lambda: Guard(keys=[SECRET_KEY + "0"], store="none"),
        lambda: Guard(keys=SECRET_KEY),
        lambda: Guard(store=url),
        lambda: Guard(store=url.replace("redis", "mongo")),
        lambda: Guard(store=f"redis://:{MARK}/x@host"),
        lambda: Guard(store=f"redis://host?pasword={MARK}"),
        lambda: sealer.open(MARK, call),
        lambda: sealer.open(sealer.seal(MARK, call), Call("", "", {})),
        lambda: sealer.seal(MARK * 2**20, call),
        lambda: validate_responses({MARK: form({"type": MARK})}, {}),
    ):
        with failing():
            attempt()

    outcomes = {span.attributes["mrtr_state.outcome"] for span in seen.spans()}
    assert outcomes >= {"invalid_request_state", "already_answered", "key_conflict", "key_required", "forbidden"}
    assert outcomes >= {"too_large", "invalid_answer", "outcome_unknown", "store_unavailable", "error", "exception"}
    everything = "\n".join([*shown, caplog.text, *(span.to_json() for span in seen.spans()), str(seen.counters())])
    for secret in (MARK, repr(bytes.fromhex(MARK))[2:-1], *(token[-20:] for token in tokens)):
        assert secret not in everything


async def test_even_a_server_that_has_every_tool_makes_a_bounded_number_of_labels(desk, seen):
    for number in range(1100):
        await desk.leg(rounds=0, idempotency_key="k", call={"name": str(number), "tool": {"name": str(number)}})
    assert len({span.attributes["mrtr_state.name"] for span in seen.spans()}) == 1001


def test_a_value_shows_nothing_of_its_fields():
    assert repr(Asking({"SECRET": 1})) == "<Asking>"
