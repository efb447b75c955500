import subprocess
import sys

import pytest

from examples.rig.processes import ROOT


@pytest.fixture(scope="module")
def rows():
    return subprocess.check_output([sys.executable, "-m", "examples.refund.demo"], cwd=ROOT, text=True).splitlines()[1:]


def counts(row):
    return row[32:58].split()


def test_each_crash_ends_in_each_effect_once(rows):
    assert [counts(row) for row in rows[:6]] == [["1", "1", "1"]] * 6


def test_only_a_crash_in_the_mail_needs_settling(rows):
    assert [row[:32].strip() for row in rows if "settle" in row] == ["Killed before the mail", "Killed after the mail"]


def test_a_retry_after_a_timeout_pays_once(rows):
    assert [counts(row) for row in rows if "times out" in row] == [["1", "1", "1"]]


@pytest.mark.parametrize("case", ["The bank declines", "Killed inside the undo"])
def test_a_declined_payment_voids_the_entry(rows, case):
    assert [counts(row) for row in rows if row.startswith(case)] == [["0", "0", "0"]]
