import pytest

from tests.unit.flow.order import Order


@pytest.fixture
def order(desk, tmp_path):
    order = Order(desk, tmp_path)
    yield order
    order.books.dispose()
    order.no_books.dispose()
