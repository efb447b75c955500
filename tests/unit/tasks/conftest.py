import pytest

from tests.unit.tasks.office import Office
from tests.unit.tasks.task_queue import Queue


@pytest.fixture
def office(desk):
    return Office(desk)


@pytest.fixture
def queue(office):
    return Queue(office)
