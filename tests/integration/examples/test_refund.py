import subprocess
import sys

import pytest

from examples.rig.processes import ROOT


@pytest.fixture(scope="module")
def rows():
    return subprocess.check_output([sys.executable, "-m", "examples.refund.demo"], cwd=ROOT, text=True).splitlines()[1:]


def test_each_crash_ends_in_each_effect_once(rows):
    assert [row[26:52].split() for row in rows] == [["1", "1", "1"]] * 6


def test_only_a_crash_in_the_mail_needs_settling(rows):
    assert ["settle" in row for row in rows] == [False] * 4 + [True] * 2
