"""npucc's speed on this computer, as ratios measured in one run, warm and on one thread.

    python benchmarks/speed.py [scalesim] [pytorch] [bursts] [growth]

SCALE-Sim needs an older numpy, so it is installed into build/scalesim on first use.
"""

import subprocess
import sys
import tempfile
import tracemalloc
import venv
from functools import cache
from pathlib import Path
from time import perf_counter

import torch
from threadpoolctl import threadpool_limits
from torch import nn

import npucc
from npucc.configs.load import load_config
from npucc.tools.run.options import Options
from npucc.tools.workloads.capture import capture
from npucc.tools.workloads.named import capture_named
from npucc.tools.workloads.request import Model

SCALESIM_HOME = Path(__file__).parents[1] / "build" / "scalesim"

# One 128x128 weight-stationary array; no traces are written, which is its quickest way.
SCALESIM_SETTINGS = {
    "general": {"run_name": "gemm"},
    "architecture_presets": {
        "ArrayHeight": 128,
        "ArrayWidth": 128,
        "Dataflow": "ws",
        **{f"{side}SramSzkB": 6144 for side in ("Ifmap", "Filter")},
        "OfmapSramSzkB": 2048,
        **{f"{side}Offset": n * 10**7 for n, side in enumerate(("Ifmap", "Filter", "Ofmap"))},
        **{f"{way}RequestBuffer": 32 for way in ("Read", "Write")},
    },
    "layout": {
        side + key: value
        for side in ("Ifmap", "Filter")
        for key, value in (
            ("CustomLayout", False),
            ("SRAMBankBandwidth", 10),
            ("SRAMBankNum", 10),
            ("SRAMBankPort", 2),
        )
    },
    "sparsity": {"SparsitySupport": False},
    "run_presets": {"InterfaceBandwidth": "CALC", "UseRamulatorTrace": False},
}
SCALESIM_SCRIPT = """
from time import perf_counter
from scalesim.scale_sim import scalesim
simulator = scalesim(save_disk_space=True, verbose=False, config="chip.cfg", topology="gemm.csv",
                     layout="layout.csv", input_type_gemm=True)
start = perf_counter()
simulator.run_scale()
print(perf_counter() - start)
"""


def seconds(work, repeats=5):
    """The quickest of a few runs, after one to warm up."""
    work()
    times = []
    for _ in range(repeats):
        start = perf_counter()
        work()
        times.append(perf_counter() - start)
    return min(times)


def show(what, ours, theirs, ratio, target):
    print(f"{what:46}{ours * 1e3:9.1f} ms{theirs * 1e3:11.1f} ms{ratio:11.2f}   {target}")


@cache
def model(name, weights=True):
    return capture_named(name, Options(weights=weights))


def compiled(source, overrides=None, chip="tpuv3-core"):
    return source.compile(load_config(chip, overrides))


def scalesim_seconds(size):
    python, mark = SCALESIM_HOME / "bin" / "python", SCALESIM_HOME / "installed"
    if not mark.exists():
        venv.create(SCALESIM_HOME, with_pip=True)
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "scalesim==3.0.0", "numpy<2.4"], check=True
        )
        mark.touch()
    sections = (
        f"[{section}]\n" + "".join(f"{key} = {value}\n" for key, value in keys.items())
        for section, keys in SCALESIM_SETTINGS.items()
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "chip.cfg").write_text("".join(sections))
        Path(folder, "gemm.csv").write_text(f"name, M, N, K,\ngemm, {size}, {size}, {size},\n")
        Path(folder, "layout.csv").write_text("name,\n")
        output = subprocess.check_output([python, "-c", SCALESIM_SCRIPT], cwd=folder, text=True)
    return float(output.split()[-1])


def against_scalesim():
    print(f"\n{'':46}{'npucc':>12}{'SCALE-Sim':>14}{'quicker':>11}")
    for size, target in ((512, 200), (1024, 1000)):
        program = compiled(model(f"gemm:{size}x{size}x{size}", False), {"array.count": 1})
        ours, theirs = (
            seconds(lambda p=program: npucc.simulate(p, exact=True)),
            scalesim_seconds(size),
        )
        show(
            f"Timing a {size}^3 GEMM, banked DRAM",
            ours,
            theirs,
            theirs / ours,
            f"at least {target}",
        )


def against_pytorch():
    print(f"\n{'':46}{'npucc':>12}{'PyTorch':>14}{'ratio':>11}")
    for name, execute_target in (("resnet18", 20), ("resnet50", 8), ("bert-base", 8)):
        source = model(name)
        program, module, inputs = (
            compiled(source),
            source.reference.module,
            source.reference.args,
        )
        with torch.no_grad():
            eager = seconds(lambda m=module, x=inputs: m(*x))
        executing = seconds(lambda p=program, x=inputs: p.run(*x), 3)
        show(f"Executing {name}", executing, eager, executing / eager, f"at most {execute_target}")
        if name == "resnet18":
            continue
        runs = [
            compiled(capture(Model(module, inputs), name, Options())).host_seconds for _ in range(2)
        ]
        ours, theirs = (min(run[phase] for run in runs) for phase in ("compile", "export"))
        show(f"Compiling {name}, against export", ours, theirs, ours / theirs, "at most 1")


def against_bursts():
    print("\nRuns of bursts against DRAM served burst by burst (target: within 2%)")
    for name in ("resnet50", "bert-base"):
        for chip in ("tpuv3-core", "tpuv3", "edge"):
            program = compiled(model(name), chip=chip)
            fast = npucc.simulate(program, exact=True).cycles
            exact = npucc.simulate(program, overrides={"dram.run_bursts": 1}, exact=True).cycles
            print(f"{name:12}{chip:12}{fast:14,}{exact:14,}{fast / exact - 1:+9.2%}")


def stack(layers, batch):
    with torch.device("meta"):
        blocks = (nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()) for _ in range(layers))
        built = Model(nn.Sequential(*blocks), (torch.empty(batch, 64, 112, 112),))
    return capture(built, "stack", Options(weights=False))


def cost_of_timing(program):
    report = npucc.simulate(program, exact=True).to_dict()
    tracemalloc.start()
    npucc.simulate(program, exact=True)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    work = report["dram"]["read_bytes"] + report["dram"]["write_bytes"]
    return report["macs"], work, seconds(lambda: npucc.simulate(program, exact=True)), peak_bytes


def growth():
    print("\nTiming 4 convolutions at batch 8, then with ten times the...")
    print(f"{'':26}{'MACs':>8}{'traffic':>9}{'time':>8}{'peak memory':>22}")
    base = cost_of_timing(compiled(stack(4, 8)))
    larger = {
        "layers": compiled(stack(40, 8)),
        "batch": compiled(stack(4, 80)),
        "cores, channels and batch": compiled(stack(4, 80), {"cores": 10, "dram.channels": 160}),
    }
    for name, program in larger.items():
        costs = cost_of_timing(program)
        macs, traffic, time, _ = (new / old for new, old in zip(costs, base, strict=True))
        memory = f"{base[-1] / 1e6:.1f} to {costs[-1] / 1e6:.1f} MB"
        print(f"{name:26}{macs:7.1f}x{traffic:8.1f}x{time:7.1f}x{memory:>22}")


PARTS = {
    "scalesim": against_scalesim,
    "pytorch": against_pytorch,
    "bursts": against_bursts,
    "growth": growth,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()
