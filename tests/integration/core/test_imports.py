"""What a fresh interpreter loads with the core."""

import subprocess
import sys

from tests.unit.packages import FRAMEWORKS, PACKAGES


def test_the_core_loads_no_framework():
    code = f"import sys, {', '.join(PACKAGES)}; mrtr_state.Guard(); print(*sys.modules)"
    assert not (FRAMEWORKS | {"redis", "psycopg", "sqlalchemy"}) & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


def test_wrap_starts_without_what_it_does_not_use():
    command = [sys.executable, "-X", "importtime", "-m", "mrtr_state", "wrap", "--confirm-destructive", "--", "true"]
    report = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert loaded & {"mrtr_state.gate", "mrtr_state.flow", "mrtr_state.approvals", "pydantic"} == {"mrtr_state.gate"}
