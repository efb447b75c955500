import pytest

from tests.flow.player import Player


@pytest.fixture
def play(desk):
    return Player(desk)
