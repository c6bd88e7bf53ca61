"""Fail unless the wheel holds each tracked source and data file exactly once, and nothing else."""

import subprocess
import sys
import tomllib
import zipfile
from collections import Counter
from pathlib import Path

root = Path(__file__).parent.parent
folders = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]

expected = Counter(
    f"{package.replace('.', '/')}/{name}"
    for package, folder in folders.items()
    for name in subprocess.check_output(["git", "ls-files"], cwd=root / folder, text=True).split()
    if (root / folder / name).is_file()
)
with zipfile.ZipFile(sys.argv[1]) as wheel:
    found = Counter(name for name in wheel.namelist() if ".dist-info/" not in name)

if found != expected:
    sys.exit(f"The wheel lacks {sorted(expected - found)} and has extra {sorted(found - expected)}")
print(f"The wheel holds all {len(found)} files")
