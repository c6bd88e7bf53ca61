"""How long npucc takes to start, against `import torch` in the same run.

    python benchmarks/startup.py [ROUNDS] [OTHER_SOURCES]

Each figure is the least of the rounds. OTHER_SOURCES is the `src` folder of another checkout, whose
first run is timed too.
"""

import os
import resource
import subprocess
import sys
import tempfile
from time import perf_counter


def seconds(*arguments, **variables):
    """Run Python, and return its wall time and the CPU time of all its processes."""

    def clocks():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return perf_counter(), usage.ru_utime + usage.ru_stime

    before, command = clocks(), [sys.executable, *arguments]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | variables)
    return [end - start for start, end in zip(before, clocks(), strict=True)]


def one_round(other_sources):
    rows = {"import torch": seconds("-c", "import torch"), "--help": seconds("-m", "npucc", "-h")}
    checkouts = {"": {}} | {f" of {path}": {"PYTHONPATH": path} for path in other_sources}
    for label, variables in checkouts.items():
        with tempfile.TemporaryDirectory() as empty:
            variables |= {"XDG_CACHE_HOME": empty, "NUMBA_CACHE_DIR": empty}
            rows[f"first run{label}"] = seconds("-m", "npucc", "run", "resnet18", **variables)
    return rows


rounds = [one_round(sys.argv[2:]) for _ in range(int(sys.argv[1]) if sys.argv[1:] else 3)]
least = {
    name: [min(each[name][clock] for each in rounds) for clock in (0, 1)] for name in rounds[0]
}
torch_wall, torch_cpu = least["import torch"]
print(f"{'':40}{'wall':>17}{'CPU':>17}")
for name, (wall, cpu) in least.items():
    print(f"{name:40}{wall:8.2f} s{wall / torch_wall:7.2f}{cpu:8.2f} s{cpu / torch_cpu:7.2f}")
