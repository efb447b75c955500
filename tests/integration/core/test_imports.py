"""What a fresh interpreter loads with the core."""

import subprocess
import sys

from tests.unit.packages import FRAMEWORKS, PACKAGES


def test_the_core_loads_no_framework():
    code = f"import sys, {', '.join(PACKAGES)}; mrtr_state.Guard(); print(*sys.modules)"
    assert not (FRAMEWORKS | {"redis", "psycopg", "sqlalchemy"}) & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )
