"""PyTorch's OpInfo database. Importing it freezes torch's flags, so it gets its own process."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = Path(__file__).parents[3] / "benchmarks" / "opinfo.py"


def passed_entries(*options):
    """How many pass; all the others must be refused."""
    done = subprocess.run([sys.executable, SUITE, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return int(re.search(r"(\d+) passed, \d+ refused, 0 wrong, 0 crashed", done.stdout)[1])


def test_a_sample_of_the_entries():
    assert passed_entries("--every", "12", "--samples", "1") >= 35


@pytest.mark.long
def test_all_entries():
    assert passed_entries() >= 480
