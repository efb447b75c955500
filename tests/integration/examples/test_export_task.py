import subprocess

from examples.rig.processes import ROOT
from tests.programs import python_with


def test_a_task_that_is_called_twice_runs_once():
    lines = subprocess.check_output(
        [python_with("tasks"), "-m", "examples.export_task.demo"], cwd=ROOT, text=True, timeout=120
    )
    assert lines.splitlines() == ["Send 1200 rows to the auditor? Yes.", "Sent.", "Sent.", "Reports sent: 1"]
