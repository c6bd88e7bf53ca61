"""Each file in passes/ runs its RUN line, and FileCheck holds the output to its CHECK lines."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

FILES = sorted((Path(__file__).parent / "passes").glob("*.mlir"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_pass(cli, path):
    _, *arguments = shlex.split(re.search(r"// RUN: (.*)", path.read_text())[1])
    result = cli(*(path if argument == "%s" else argument for argument in arguments))
    assert result.status == 0, result.err
    command = [sys.executable, "-m", "filecheck", str(path)]
    checked = subprocess.run(command, input=result.out, capture_output=True, text=True)
    assert checked.returncode == 0, f"{checked.stdout}{checked.stderr}\n{result.out}"

    # What the pass made is a model too, and where it is a graph its values are right.
    Path("after.mlir").write_text(result.out)
    chip = arguments[arguments.index("-c") :] if "-c" in arguments else []
    ran = cli("run", "after.mlir", "--json", "-", *chip)
    assert ran.status == 0, ran.err + ran.out
    assert (json.loads(ran.out)["check"] is not None) == result.out.startswith("npu.graph")
