import contextlib

import pytest

from examples.rig.processes import python
from tests.desk import KEY


@pytest.fixture
def two_workers(tmp_path):
    env = {"MRTR_STATE_KEYS": KEY, "MRTR_STATE_STORE": f"sqlite:///{tmp_path}/state.db"}
    with contextlib.ExitStack() as stack:
        yield lambda module: [each.ready().url for each in [stack.enter_context(python(module, env=env)) for _ in "ab"]]
