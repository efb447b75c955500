import pytest

from mrtr_state import Call, Sealer

KEY = "ab" * 32
CALL = Call("tools/call", "a", {})


@pytest.mark.parametrize(
    "typed",
    [KEY.upper(), f" {KEY}\r\n", [KEY + "\n"], bytes.fromhex(KEY), [bytearray.fromhex(KEY)], f"{'11' * 32} , {KEY},"],
)
def test_a_key_as_people_type_it_is_the_same_key(typed):
    assert Sealer(typed).open(Sealer(KEY).seal("s", CALL), CALL) == "s"


@pytest.mark.parametrize(
    "keys", [KEY[:-2], KEY + "a", f'"{KEY}"', "0x" + KEY, "zz" * 32, b"short", KEY.encode(), [32], [], ""]
)
def test_a_bad_key_names_the_fix_without_showing_the_key(keys):
    with pytest.raises(ValueError, match="mrtr-state keygen") as raised:
        Sealer(keys)
    assert "abab" not in str(raised.value)


def test_the_same_key_twice_is_one_key():
    Sealer([KEY, KEY])


def test_two_keys_with_one_id_are_refused():
    from mrtr_state.core.tokens.keys import _header

    seen, number = {}, 0
    while (header := _header(key := number.to_bytes(32))) not in seen:
        seen[header], number = key, number + 1
    with pytest.raises(ValueError, match="same id"):
        Sealer([seen[header], key])


@pytest.mark.parametrize(("key", "found"), [("abc", "3 characters"), (b"abc", "another bytes value")])
def test_the_error_says_which_key_is_bad_in_what_way(key, found):
    with pytest.raises(ValueError, match=f"^Key 2 .* found {found}"):
        Sealer([KEY, key])
