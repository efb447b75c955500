import contextlib

import pytest

from tests.scene import Scene


@pytest.fixture
async def scene(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        yield Scene(tmp_path, stack)


@pytest.fixture(params=["proxy", "wrap"])
def way(request):
    return request.param
