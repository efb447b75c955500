"""Which tokens and records a guard takes, and what they give away."""

import asyncio

from mrtr_state import Call, Guard, Policy, Sealer
from tests.desk import BASALT, CINDER, INVALID, KEY, OTHER_KEY, asks, says, unmarked
from tests.unit.core.handlers import returning


async def test_an_opaque_token_is_short_whatever_the_state(desk):
    token = await desk.token(on=desk.worker(backend="opaque"), handler=returning(asks(state="x" * 60_000)))
    assert len(token) == 71


async def bad_tries(desk, token):
    """Each is a cause, what is presented in place of this good token, and the options of the leg."""
    return [
        ("altered", token[:-9] + ("A" if token[-9] != "A" else "B") + token[-8:], {}),
        ("malformed", token + "=", {}),
        ("malformed", "AQAAAAAA", {}),
        ("unknown format", "", {}),
        *(("malformed", other, {}) for other in (0, False, [], {"a": 1}, 1.5, "\ud800", "A" * 10_000_000)),
        ("altered", Sealer(KEY, audience="desk").seal("1", Call("tools/call", "book", {}, principal="alice")), {}),
        ("another principal", token, {"call": {"principal": "bob"}}),
        ("another request", token, {"date": "tomorrow"}),
        ("another request", token, {"call": {"name": "forged\nERROR line"}}),
        ("another audience", token, {"on": desk.worker(audience="bank")}),
        ("unknown key", await desk.token(on=Guard()), {}),
    ]


async def test_every_bad_token_gets_the_one_error(desk):
    for _, presented, options in await bad_tries(desk, await desk.token()):
        assert await desk.leg(presented, CINDER, **options) == INVALID


async def test_a_bad_token_logs_its_cause(desk, caplog):
    for cause, presented, options in await bad_tries(desk, await desk.token()):
        caplog.clear()
        await desk.leg(presented, CINDER, **options)
        assert caplog.messages == [f"Refused a requestState for tools/call _OTHER: {cause}."]


async def test_a_bad_token_spends_nothing(desk):
    token = await desk.token()
    before = desk.snapshot()
    for _, presented, options in await bad_tries(desk, token):
        await desk.leg(presented, CINDER, **options)
    assert desk.snapshot() == before
    await desk.leg(token, CINDER)
    assert desk.effects == ["cinder"]


async def test_a_handler_that_changes_its_arguments_does_not_break_its_token(desk):
    async def handler(call):
        call.arguments["items"].append("fee")
        return await desk.handler(call)

    assert (await desk.leg(await desk.token(handler=handler, items=[]), CINDER, items=[])).text == "effect 0"


async def test_either_backend_opens_the_tokens_of_the_other(desk):
    for issuer, opener in (("sealed", "opaque"), ("opaque", "sealed")):
        token = await desk.token(on=desk.worker(backend=issuer), rounds=2)
        token = (await desk.leg(token, CINDER, on=desk.worker(backend=opener), rounds=2)).token
        await desk.leg(token, BASALT, on=desk.worker(backend=issuer), rounds=2)
    assert desk.effects == ["basalt", "basalt"]


READ = {"rounds": 2, "idempotency_key": "k"}


async def last_token_of_a_read_only_flow(desk):
    desk.configure(policy=Policy(single_use=False))
    return (await desk.leg(await desk.token(**READ), CINDER, **READ)).token


async def test_a_read_only_flow_has_no_record(desk):
    token = await last_token_of_a_read_only_flow(desk)
    for answers in (CINDER, BASALT):
        await desk.leg(token, answers, **READ)
    assert desk.trips == 0


async def test_a_read_only_token_works_until_it_expires(desk, clock):
    token = await last_token_of_a_read_only_flow(desk)
    for answers in (CINDER, BASALT):
        await desk.leg(token, answers, **READ)
    assert desk.effects == ["cinder", "basalt"]
    clock.elapsed += 600
    assert await desk.leg(token, CINDER, **READ) == INVALID


async def test_a_worker_refuses_a_token_whose_kind_it_cannot_honour(desk):
    storeless, lenient = desk.worker(store="none", backend="sealed"), desk.worker(policy=Policy(single_use=False))
    assert await desk.leg(await desk.token(), CINDER, on=storeless) == INVALID
    assert await desk.leg(await desk.token(on=storeless), CINDER) == INVALID
    token = await desk.token()
    await desk.leg(token, CINDER, on=lenient)
    assert (await desk.leg(token, BASALT, on=lenient)).reason == "already_answered"
    assert desk.effects == ["cinder"]


async def test_a_dump_of_the_store_shows_nothing(desk):
    handler = returning(asks(state="MARKER-state"), asks(state="MARKER-state"), says("MARKER-reply"))
    desk.configure(policy=Policy(rerun_after_crash=True))
    token, dumps = None, []
    for _ in range(3):
        reply = await desk.leg(token, CINDER, handler=handler, idempotency_key="MARKER-key")
        token = reply.token or token
        dumps += [id.encode() + row.version + row.data for id, row in desk.snapshot().items()]
    assert reply.text == "MARKER-reply"
    assert not any(
        secret in dump for dump in dumps for secret in (b"MARKER", b"cinder", b"alice", token[-20:].encode())
    )


async def test_one_record_cannot_stand_in_for_another(desk):
    await desk.leg(rounds=0, idempotency_key="a")
    await desk.leg(rounds=0, idempotency_key="b")
    (one, first), (other, second) = desk.snapshot().items()
    desk.restore({one: second, other: first}, noticed=False)
    assert (await desk.leg(rounds=0, idempotency_key="a")).reason == "outcome_unknown"


KEYED = {"rounds": 2, "idempotency_key": "k"}


async def rotate_in_mid_flow(desk):
    """The last token and the reply of a flow that began under KEY and ended under OTHER_KEY."""
    token = await desk.token(on=desk.worker(keys=[KEY, OTHER_KEY]), **KEYED)
    token = (await desk.leg(token, CINDER, on=desk.worker(keys=[OTHER_KEY, KEY]), **KEYED)).token
    return token, await desk.leg(token, CINDER, on=desk.worker(keys=[OTHER_KEY]), **KEYED)


async def test_keys_rotate_in_mid_flow(desk):
    _, done = await rotate_in_mid_flow(desk)
    assert unmarked(await desk.leg(on=desk.worker(keys=[KEY, OTHER_KEY]), **KEYED)) == unmarked(done)
    assert desk.effects == ["cinder"]


async def test_a_worker_with_only_a_retired_key_refuses(desk):
    token, _ = await rotate_in_mid_flow(desk)
    assert (await desk.leg(**KEYED)).reason == "outcome_unknown"
    assert (await desk.leg(token, CINDER, **KEYED)).reason in ("outcome_unknown", "invalid_request_state")
    assert desk.effects == ["cinder"]


async def test_the_log_tells_an_expired_token_from_a_lost_record(desk, backend, caplog):
    token, spent = await desk.token(), await desk.token()
    await asyncio.sleep(599)
    await desk.leg(spent, CINDER)
    await asyncio.sleep(2)
    await desk.leg(spent, BASALT)
    await desk.leg(token, CINDER)
    token = await desk.token()
    desk.restore({})
    await desk.leg(token, CINDER)
    causes = ["expired", "expired" if backend == "sealed" else "no record", "no record"]
    assert [record.args[-1] for record in caplog.records] == causes
