"""How a stranger's values are shown."""

import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mrtr_state.approvals.page import quoting


def read_back(shown):
    plain = re.sub("</?(div|span)[^>]*>", "", str(shown))
    return "".join(
        html.unescape(piece) if at % 2 == 0 else "".join(chr(int(each[2:], 16)) for each in piece.split())
        for at, piece in enumerate(re.split("<mark>(.*?)</mark>", plain))
    )


@given(st.text(st.characters(exclude_categories=()) | st.sampled_from(" \t\n<>&"), min_size=1))
def test_nothing_of_a_text_is_lost(text):
    assert read_back(quoting.block(text)) == text


@pytest.mark.parametrize("character", "\0\r\x1b\x7f\xa0\xad\u200b\u2028\u202e\u3164\ufe0f\ud800\U000e0041", ids=ascii)
def test_an_invisible_character_is_named(character):
    assert f"a<mark>U+{ord(character):04X}</mark>b" in quoting.value([{"key": f"a{character}b"}])


def test_a_name_cannot_end_its_line():
    assert "\n" not in quoting.name("path\ncontent")


def test_values_that_would_read_alike_are_told_apart():
    values = [5, "5", None, "null", "", "empty text", " ", [], "[]", {}, [5], {"": 5}, {"no name": 5}]
    assert len({quoting.value(each) for each in values}) == len(values)


def test_depth_does_not_multiply_the_output():
    value = list(range(1000))
    for _ in range(60):
        value = {"k" * 1000: value}
    assert len(quoting.value(value)) < 2 * len(repr(value))


def test_spaces_at_the_end_of_a_line_are_shown():
    assert 'rm -r tmp<span class="spaces">  </span>' in quoting.block("rm -r tmp  \nls")


@pytest.mark.parametrize("nest", [lambda value: [value], lambda value: {"k": value}])
def test_five_levels_are_indented(nest):
    value = 1
    for _ in range(8):
        value = nest(value)
    assert len(re.findall("<ol>|<dl>", quoting.value(value))) == 5
