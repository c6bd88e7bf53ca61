"""What many chips cost the host: `python benchmarks/ddp.py [chips|table|fit]`.

chips  CPU time of simulating ResNet-50's training step on many chips, over that on one.
table  CPU time and peak memory of `npucc ddp` with its four default models.
fit    The two constants of the V100 suite of `npucc validate`, fitted again on the ResNets.
"""

import resource
import subprocess
import sys
import time

import numpy as np

from npucc.configs.load import load_config
from npucc.configs.topology import load_topology
from npucc.tools.run.options import Options
from npucc.tools.run.system import System
from npucc.tools.studies.scaling import study
from npucc.tools.studies.scaling.variation import slowest_of
from npucc.tools.studies.validation import v100
from npucc.tools.workloads.layout import with_layout

CLUSTERS = (  # topology, its overrides, algorithm, and the most that it may cost
    ("dgx-1v", {}, "ring", 20),
    ("dgx-1v", {"machines": 32}, "ring", 40),
    ("dgx-1v", {"machines": 32}, "hierarchical", 40),
    ("dgx-1v", {"machines": 32}, "tree", 40),
    ("torus-4x4x4", {"shape": "4x8x8"}, "ring", 40),
)


def cpu_seconds(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def chips():
    config = load_config("tpuv3-core")
    step, compiled = study.benchmark_step("resnet50", Options()), study.compiler(config)
    alone, together = compiled(step), compiled(with_layout(step.tuned(chips=2, bucket_size=25)))
    one = min(cpu_seconds(study.time_step, alone, System(config)) for _ in range(3))
    print(f"One chip takes {one:.1f} s to simulate. Over that:")
    for name, overrides, algorithm, target in CLUSTERS:
        topology = load_topology(name, overrides)
        cluster = System(config, topology.all_chips, True, topology, algorithm)
        ratio = cpu_seconds(study.time_step, together, cluster) / one
        print(f"{cluster.chips:4} chips  {name:12} {algorithm:13} {ratio:5.1f}  at most {target}")


def table():
    subprocess.run([sys.executable, "-m", "npucc", "ddp"], check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"CPU time: {used.ru_utime + used.ru_stime:.0f} s, of about 600 at most")
    print(f"Peak memory: {used.ru_maxrss / 2**20:.2f} GiB, of 4 at most")


def fit():
    """Least squares of the relative errors. Time is linear in each constant near its value."""
    issue_seconds, terms, wanted = load_topology(v100.TOPOLOGY).issue_seconds, [], []
    for row in v100.rows():
        if row["fitted"] == "yes" and row["row"] != v100.NO_DDP:
            timed, seconds = v100.timed(row), float(row["seconds"])
            step, cluster = timed.iteration, timed.result.links
            issuing = cluster.last_chip.issue_cycles / cluster.clock_hz
            stretched = (step.passes + step.update) * slowest_of(int(row["gpus"]))
            terms.append(np.array([issuing / issue_seconds, stretched]) / seconds)
            wanted.append((seconds - sum(step) + issuing) / seconds)
    (fitted_seconds, spread), *_ = np.linalg.lstsq(terms, wanted)
    print(f"issue_time: {fitted_seconds * 1e6:.1f} us; {issue_seconds * 1e6:.1f} us is in use")
    print(f"spread: {spread:.2%}; {v100.SPREAD:.2%} is in use")


if __name__ == "__main__":
    PARTS = {part.__name__: part for part in (chips, table, fit)}
    if not set(sys.argv[1:]) <= set(PARTS):
        sys.exit(__doc__)
    for name in sys.argv[1:] or ["chips"]:
        PARTS[name]()
