from functools import partial

import pytest

from mrtr_state import Call, Guard, Policy, Sealer
from mrtr_state.gate.selection import Selection
from mrtr_state.guard import endpoints_of
from tests.desk import CINDER, KEY, OTHER_KEY


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"keys": KEY}, "MRTR_STATE_STORE"),
        ({"store": "sqlite:///x.db"}, "MRTR_STATE_KEYS"),
        ({"store": "redis://127.0.0.1:1"}, "MRTR_STATE_KEYS"),
        ({"keys": "abcd", "store": "none"}, "keygen"),
        ({"store": "none", "backend": "opaque"}, 'backend="sealed"'),
        ({"backend": "signed"}, '"sealed" or "opaque"'),
        ({"store": "mongo://user:hunter2@db"}, "redis://host"),
        ({"store": "memory://x"}, "redis://host"),
        ({"store": "sqlite://x.db"}, "sqlite:///relative"),
        ({"store": "sqlite:///x.db?mode=ro"}, "sqlite:///relative"),
        ({"store": "sqlite:///no/such/folder/x.db"}, "four slashes"),
        ({"store": "sqlite:///:memory:"}, "memory://"),
        ({"store": object()}, "read, swap and aclose"),
        ({"store": "none", "policy": Policy(require_key=True)}, "need a store"),
        ({"store": "none", "policies": {"a": Policy(idempotency_key=lambda call: "k")}}, "need a store"),
        ({"policies": {"a": {"retain": 1}}}, "Expected a Policy"),
        ({"audience": " "}, "name of this service"),
        ({"principal": "alice"}, "must be a function"),
        ({"authorize": True}, "must be a function"),
        *(
            ({name: bad}, "positive number")
            for name in ("ttl", "lease")
            for bad in (0, -1, "5", True, float("nan"), 1e99)
        ),
        ({"wait": -1}, "positive number"),
    ],
)
def test_configuration_that_looks_right_fails_at_start_with_the_fix(options, fix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, TypeError), match=fix) as raised:
        Guard(**options)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"single_use": False, "require_key": True}, "Drop single_use"),
        ({"require_key": True, "idempotency_key": None}, "Drop idempotency_key"),
        ({"idempotency_key": "ticket_id"}, "must be a function"),
        ({"check": "x"}, "must be a function"),
        ({"retain": 0}, "positive number"),
    ],
)
def test_a_policy_that_cannot_work_is_refused(options, fix):
    with pytest.raises((ValueError, TypeError), match=fix):
        Policy(**options)


def test_a_sealer_needs_a_positive_ttl():
    with pytest.raises(ValueError, match="ttl"):
        Sealer(KEY, ttl=0)


async def test_a_shared_store_needs_an_audience(tmp_path):
    guard = Guard(keys=KEY, store=f"sqlite:///{tmp_path}/x.db")
    with pytest.raises(ValueError, match="audience"):
        await guard.once("k", lambda: pytest.fail("it ran"))


async def test_the_environment_is_read_as_people_type_it(desk, monkeypatch, tmp_path):
    monkeypatch.setenv("MRTR_STATE_KEYS", f" {OTHER_KEY.upper()}, {KEY}\n")
    monkeypatch.setenv("MRTR_STATE_STORE", " None\n")
    token = await desk.token(on=Guard(keys=KEY, store="none", audience="desk"))
    assert (await desk.leg(token, CINDER, on=Guard.from_env(audience=" desk", backend="Sealed "))).text == "effect 0"
    monkeypatch.setenv("MRTR_STATE_KEYS", " ")
    monkeypatch.setenv("MRTR_STATE_STORE", "")
    for guard in (Guard.from_env(), Guard.from_env(store="MEMORY://")):  # Each has a store, and one of its own.
        assert [await guard.once("k", partial(id, each)) for each in (guard, None)] == [id(guard)] * 2


def test_a_call_is_frozen_with_lower_case_headers():
    call = Call("tools/call", "a", None, headers={"X-User": "Alice"})
    assert (call.headers, call.arguments) == ({"x-user": "Alice"}, {})
    with pytest.raises(AttributeError):
        call.name = "b"


@pytest.mark.parametrize("name", ["MRTR_STATE_KEYS", "MRTR_STATE_STORE"])
def test_a_guard_does_not_ignore_the_environment_in_silence(monkeypatch, name):
    monkeypatch.setenv(name, "set")
    with pytest.raises(ValueError, match=r"Guard\.from_env"):
        Guard(ttl=60)
    Guard(store="memory://")


def test_a_pattern_that_matches_no_tool_is_an_error_in_the_log(caplog):
    endpoints_of(Guard(policy=Policy(confirm=Selection(("wrte_*", "Read*"), False)))).for_functions.compare_names(
        ["read", "write_file"]
    )
    assert [record.args[:2] for record in caplog.records] == [("confirm", "wrte_*")]


@pytest.mark.parametrize(
    ("setting", "on", "off"),
    [
        ("confirm", True, False),
        ("confirm", bool, False),
        ("repeat_window", 60, 0),
        ("require_key", True, False),
        ("check", print, None),
    ],
)
def test_a_policy_that_forgets_a_protection_of_the_default_is_named_at_start(setting, on, off, caplog):
    policies = {"purge": Policy(retain=3600), "peek": Policy(**{setting: off}), "drop": Policy(**{setting: on})}
    Guard(policy=Policy(**{setting: on}), policies=policies)
    assert [text for text in caplog.messages if "The policy for" in text] == [
        f"The policy for 'purge' leaves out {setting}, which the default policy has. Set it there too, "
        f"or say {setting}={off}."
    ]


@pytest.mark.parametrize("default", [Policy(retain=60), lambda call: Policy(confirm=True)])
def test_only_a_fixed_default_with_a_protection_can_be_forgotten(default, caplog):
    Guard(policy=default, policies={"purge": Policy(retain=3600)})
    assert "leaves out" not in caplog.text


def test_an_async_label_is_refused():
    async def label(call): ...

    with pytest.raises(TypeError, match="plain function"):
        Policy(label=label)


async def test_a_label_that_raises_does_not_fail_the_call(desk, caplog):
    desk.configure(policy=Policy(label=lambda call: call.arguments["order"]))
    assert ((await desk.leg(rounds=0, idempotency_key="k")).text, "label raised KeyError" in caplog.text) == (
        "effect 0",
        True,
    )
