import pytest

from tests.integration.promises.ways import AnyWire, fleets


@pytest.fixture
async def wire():
    async with AnyWire() as wire:
        yield wire


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Run a fleet's tests together, so that it starts once. pytest does not where a test leaves a way out."""
    places = [at for at, item in enumerate(items) if item.path.parts[-2:] == ("promises", "test_promises.py")]
    ours = [items[at] for at in places]
    ours.sort(key=lambda item: (fleets().index(item.callspec.params["tellers"]), item.location[1]))
    for at, item in zip(places, ours, strict=True):
        items[at] = item
