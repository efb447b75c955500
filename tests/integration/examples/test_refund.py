import subprocess
import sys

from examples.rig.processes import ROOT


def test_each_crash_ends_in_one_payment_one_entry_and_one_mail():
    rows = subprocess.check_output([sys.executable, "-m", "examples.refund.demo"], cwd=ROOT, text=True).splitlines()[1:]
    assert [row[26:52].split() for row in rows] == [["1", "1", "1"]] * 6
    assert ["settle" in row for row in rows] == [False] * 4 + [True] * 2
