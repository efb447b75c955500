import base64
import random
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mrtr_state import Call, InvalidState, Refused, Sealer
from mrtr_state.core.tokens.spelling import from_base64, to_base64
from tests.desk import KEY, OTHER_KEY, nested

CALL = Call("tools/call", "book", {"date": "2027-01-01", "attendees": 6}, principal="alice")
SEALER = Sealer(KEY, audience="desk")
ANY_TEXT = st.text(st.characters(exclude_categories=()))


def cause(token, call=CALL, sealer=SEALER):
    with pytest.raises(InvalidState) as raised:
        sealer.open(token, call)
    assert str(raised.value) == "Invalid or expired requestState"
    return raised.value.cause


@given(ANY_TEXT, ANY_TEXT)
def test_any_state_comes_back_unchanged(state, text):
    call = Call("tools/call", text, {text: text}, principal=text)
    assert SEALER.open(SEALER.seal(state, call), call) == state


def test_the_holder_cannot_read_a_token_or_tell_two_apart():
    first, second = (SEALER.seal("top secret", CALL) for _ in "ab")
    raw = base64.urlsafe_b64decode(first + "==")
    assert not any(word in raw for word in (b"top secret", b"alice", b"book", b"desk"))
    assert first[8:] != second[8:]


@pytest.mark.parametrize("state", ["", "a", "ab"])  # each length of the last base64 group
def test_exactly_one_spelling_opens(state):
    token = next(t for t in iter(lambda: SEALER.seal(state, CALL), None) if "-" in t and "_" in t)
    others = {token + end for end in ("=", "==", "\n", " ", "A", "\x00", "é", "\ud800")}
    others |= {" " + token, token[:76] + "\n" + token[76:], token.replace("-", "+"), token.replace("_", "/")}
    others |= {token[:-1] + last for last in string.printable} | {token[:cut] for cut in range(len(token))}
    others |= {token[:at] + ("B" if token[at] == "A" else "A") + token[at + 1 :] for at in range(len(token))}
    causes = {cause(other) for other in others - {token}}
    assert causes == {"malformed", "altered", "unknown key", "unknown format"}


def test_a_message_of_any_length_has_a_spelling():  # The decoder works in blocks, and has a path for each remainder.
    data = random.Random(0).randbytes(5000)
    assert [size for size in range(len(data)) if from_base64(to_base64(data[:size])) != data[:size]] == []


@pytest.mark.parametrize("token", [None, 1, b"abc", ["a"], {}, "A" * (9 * 2**20 + 4)], ids=lambda t: type(t).__name__)
def test_what_is_no_token_is_malformed(token):
    assert cause(token) == "malformed"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"principal": "bob"}, "another principal"),
        ({"principal": None}, "another principal"),
        ({"method": "prompts/get"}, "another request"),
        ({"name": "cancel"}, "another request"),
        ({"variant": "2"}, "another request"),
        ({"arguments": {"date": "2027-01-02", "attendees": 6}}, "another request"),
        ({"arguments": {"x": nested(200)}}, "another request"),
    ],
)
def test_a_token_opens_only_for_its_binding(changes, expected):
    assert cause(SEALER.seal("s", CALL), Call(**vars(CALL) | changes)) == expected


def test_an_empty_principal_is_not_the_anonymous_one():
    token = SEALER.seal("s", Call("tools/call", "a", None))
    assert cause(token, Call("tools/call", "a", {}, principal="")) == "another principal"
    assert SEALER.open(token, Call("tools/call", "a", {}, meta={"progressToken": 1}, headers={"a": "b"})) == "s"


def test_another_audience_or_key_does_not_open():
    token = SEALER.seal("s", CALL)
    assert cause(token, sealer=Sealer(KEY, audience="bank")) == "another audience"
    assert cause(token, sealer=Sealer(OTHER_KEY, audience="desk")) == "unknown key"


def test_a_token_expires_at_its_ttl():
    token = Sealer(KEY, audience="desk", ttl=10, clock=lambda: 0).seal("s", CALL)
    assert Sealer(KEY, audience="desk", clock=lambda: 9.99).open(token, CALL) == "s"
    assert cause(token, sealer=Sealer(KEY, audience="desk", clock=lambda: 10)) == "expired"


def test_the_first_key_seals():
    old, new = Sealer([KEY, OTHER_KEY]), Sealer([OTHER_KEY, KEY])
    assert Sealer(OTHER_KEY).open(new.seal("s", CALL), CALL) == "s"
    assert cause(old.seal("s", CALL), sealer=Sealer(OTHER_KEY)) == "unknown key"


def test_a_later_key_opens():
    old, new = Sealer([KEY, OTHER_KEY]), Sealer([OTHER_KEY, KEY])
    assert new.open(old.seal("s", CALL), CALL) == "s"


def test_state_may_take_one_mebibyte():
    assert len(SEALER.open(SEALER.seal("é" * 2**19, CALL), CALL)) == 2**19
    with pytest.raises(Refused, match="1 MiB"):
        SEALER.seal("é" * 2**19 + "x", CALL)


def test_a_principal_with_a_lone_surrogate_is_bound_like_any_other():
    one, other = (Call("tools/call", "book", {}, principal=name) for name in ("\ud800", "\ud801"))
    assert (SEALER.open(token := SEALER.seal("state", one), one), cause(token, other)) == ("state", "another principal")


def test_a_token_is_read_up_to_its_limit():
    assert [cause("A" * (9 * 2**20 + more)) for more in (0, 4)] == ["unknown format", "malformed"]
