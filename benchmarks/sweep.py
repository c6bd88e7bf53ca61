"""What does a 100-point sweep of ResNet-18 cost, against 100 separate commands?

Both are real commands, measured in CPU time with their worker processes, so that running side by
side earns the sweep nothing. `--separate N` times a seeded sample of N commands and scales it.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys

GRID = {
    "array.rows": ["32", "64", "128", "256"],
    "scratchpad.size": ["2MiB", "4MiB", "8MiB", "16MiB", "32MiB"],
    "dram.channels": ["2", "4", "8", "16", "32"],
}


def cpu_seconds(*arguments):
    """Of one command, and its report."""
    before = os.times()
    command = [sys.executable, "-m", "npucc", *arguments, "--json", "-"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    after = os.times()
    user = after.children_user - before.children_user
    return user + after.children_system - before.children_system, report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--separate", type=int, default=100, choices=range(1, 101), metavar="N")
    count = parser.parse_args().separate
    points = list(itertools.product(*GRID.values()))
    cpu_seconds("run", "gemm:8x8x8", "--no-weights")  # so that numba has compiled the engine
    varied = [f"--vary={key}={','.join(values)}" for key, values in GRID.items()]
    swept, report = cpu_seconds("sweep", "resnet18", *varied)
    assert [row["status"] for row in report["rows"]] == ["ok"] * len(points)
    separate = 0.0
    for values in random.Random(0).sample(points, count):
        settings = [f"--set={key}={value}" for key, value in zip(GRID, values, strict=True)]
        separate += cpu_seconds("run", "resnet18", "--no-weights", *settings)[0]
    separate *= len(points) / count
    print(f"sweep     {swept:6.1f} s, with {report['host']['compilations']} compilations")
    print(f"separate  {separate:6.1f} s, from {count} of {len(points)} commands")
    print(f"ratio     {swept / separate:6.3f}")


if __name__ == "__main__":
    main()
