"""The decorator's types, as mypy sees them."""

import subprocess
import sys
from pathlib import Path


def test_mypy_flags_exactly_the_mistakes_in_usage():
    usage = Path(__file__).with_name("usage.py")
    checked = subprocess.run([sys.executable, "-m", "mypy", "--strict", usage], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
