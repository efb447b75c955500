import pytest

from tests.unit.approvals.team import Team


@pytest.fixture
def team(desk):
    return Team(desk)
