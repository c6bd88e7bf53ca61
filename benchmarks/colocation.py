"""What co-location costs the host: `python benchmarks/colocation.py` prints ratios of one run."""

import time
import tracemalloc
from dataclasses import replace

import numpy as np

from npucc.backend_sim.launch import Launch
from npucc.backend_sim.timing.engine import Job, Requests, TimeSlicing, simulate
from npucc.configs.load import load_config
from npucc.tools.run.options import Options
from npucc.tools.workloads.named import capture_named

CHIP = load_config("tpuv3")
RECORD_BYTES = 24


def job(model, core, **options):
    capture = capture_named(model, Options(weights=False, **options))
    return Job(Launch(capture.compile(load_config(CHIP, {"cores": 1})).binary), [core], name=model)


def cpu_seconds(jobs, slicing=None):
    def once():
        start = time.process_time()
        simulate(jobs, CHIP, slicing, exact=True)
        return time.process_time() - start

    return min(once() for _ in range(4))


def peak_bytes(jobs, requests):
    jobs = [replace(each, requests=Requests(np.zeros(requests, np.int64))) for each in jobs]
    tracemalloc.start()
    simulate(jobs, CHIP, exact=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def main():
    vision, language = job("resnet18", 0, batch=8), job("bert-base", 1, batch=4, seq=512)
    solo = cpu_seconds([vision]) + cpu_seconds([language])
    print("Host time of ResNet-18 and BERT-base together, over the sum of each alone (target: 2)")
    for name, jobs, slicing in (
        ("a core each", [vision, language], None),
        ("weighted DRAM", [replace(vision, dram_weight=4), language], None),
        (
            "one core, round robin",
            [vision, replace(language, cores=[0])],
            TimeSlicing("round_robin"),
        ),
    ):
        print(f"  {name:24}{cpu_seconds(jobs, slicing) / solo:5.2f}")

    small = [job("gemm:64x64x64", 0), job("gemm:128x64x64", 1)]
    few, many = 1_000, 10_000
    before, after = peak_bytes(small, few), peak_bytes(small, many)
    each = (after - before) / (many - few) / len(small)
    print(f"Peak memory at {many:,} requests a tenant, over that at {few:,}: {after / before:.2f}")
    print(
        f"  growth for each request, over its {RECORD_BYTES}-byte record: {each / RECORD_BYTES:.2f}"
    )


if __name__ == "__main__":
    main()
