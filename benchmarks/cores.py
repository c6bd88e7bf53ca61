"""Many small cores against one large core of the same size, and what more cores are worth.

The mesh has 32x32 arrays, 1.5 MiB scratchpads, links of 32 bytes a cycle and 307 GB/s of DRAM.
"""

import time
from itertools import pairwise

import npucc

MESH = {
    "extends": "edge",
    "cores": 64,
    "vector": {"lanes": 32},
    "scratchpad": {"size": "1536KiB"},
    "network": {"topology": "mesh", "latency_cycles": 5, "link_bytes_per_cycle": 32},
    "dram": {"channels": 24, "capacity": "12GiB"},
}
ONE_CORE = {
    "cores": 1,
    "array.count": 64,
    "vector.lanes": 2048,
    "scratchpad": {"size": "96MiB", "bytes_per_cycle": 32768},
    "network": {"topology": "crossbar", "link_bytes_per_cycle": None},
    "dma.in_flight": "2MiB",
}
MULTICAST = {"network.multicast": True}
GEMM = "gemm:4096x4096x4096"
COUNTS = (1, 2, 3, 4, 6, 7, 8, 12, 13, 16, 24, 31, 32, 48, 63, 64, 65, 96, 100, 128, 144, 200, 256)


def run(model, overrides, config=MESH):
    options = {"dtype": "bf16", "weights": False, "cache": False}
    return npucc.run(model, config, overrides, **options, **({} if ":" in model else {"batch": 8}))


def against_one_core():
    for model in (GEMM, "resnet18", "resnet50", "bert-base"):
        one = run(model, ONE_CORE).seconds
        for label, overrides in (("multicast", MULTICAST), ("forwarding", {})):
            data = run(model, overrides).to_dict()
            read, written = (data["dram"][f"{x}_bytes"] / 1e6 for x in ("read", "write"))
            print(
                f"{model}, {label}: {data['seconds'] * 1e6:,.0f} µs, {data['mac_utilization']:.0%} "
                f"of peak, {read:.1f} + {written:.1f} MB, {data['seconds'] / one:.2f} × one core",
                flush=True,
            )


def more_cores():
    for model in (GEMM, "resnet18"):
        seconds, host_seconds = {}, {}
        for cores in COUNTS:
            start = time.process_time()
            seconds[cores] = run(model, MULTICAST | {"cores": cores}).seconds
            host_seconds[cores] = time.process_time() - start
        losses = {
            b: seconds[b] / min(seconds[n] for n in COUNTS if n <= a) - 1
            for a, b in pairwise(COUNTS)
        }
        slower = ", ".join(f"{n} cores {loss:+.1%}" for n, loss in losses.items() if loss > 0.01)
        print(f"{model}: slower than the best with fewer: {slower or 'none'}")
        print(f"  256 cores cost the host {host_seconds[256] / host_seconds[16]:.1f} times 16")


def unlike_cores():
    little = {"name": "little", "cores": 1, "clock": "800MHz", "array": {"rows": 16, "cols": 16}}
    alone, both = (run(GEMM, x, "edge").seconds for x in ({}, {"cores": 2, "kinds": [little]}))
    print(f"A little core with 20% of a big one's peak makes a GEMM {alone / both - 1:.1%} quicker")


if __name__ == "__main__":
    against_one_core()
    unlike_cores()
    more_cores()
