import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


def inputs_without_a_find(*options, **variables):
    done = subprocess.run(
        [sys.executable, "-m", "tests.fuzzing", *options],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(map(int, re.findall(r"(\d+) (?:read|refused)", done.stdout))), done.stdout
    return int(re.search(r"(\d+) inputs, 0 finds", done.stdout)[1])


def test_a_few_inputs_for_each_reader():
    assert inputs_without_a_find("--inputs", "40") == 600


@pytest.mark.long
def test_many_inputs_with_bounds_checked():
    assert inputs_without_a_find("--inputs", "2000", NUMBA_BOUNDSCHECK="1") == 30_000
