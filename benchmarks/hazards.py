"""What the hazard check costs beside timing the same binary: python benchmarks/hazards.py"""

from time import process_time

from npucc.backend_sim.hazards.checker import require_no_hazards
from npucc.backend_sim.launch import Launch
from npucc.backend_sim.timing.engine import Job, simulate
from npucc.configs.load import load_config
from npucc.tools.run.options import Options
from npucc.tools.workloads.named import capture_named

CASES = (
    ("gemm:8x8x8", "edge"),  # loads the compiled code, and is not shown
    ("resnet50", "tpuv3"),
    ("resnet50", "edge"),
    ("bert-base", "edge"),
    ("gemm:8192x8192x8192", "edge"),
)


def main():
    print(f"{'Model':<22}{'Chip':<8}{'Commands':>10}{'Check, s':>10}{'Timing, s':>11}{'Ratio':>7}")
    for number, (model, chip) in enumerate(CASES):
        config = load_config(chip)
        binary = capture_named(model, Options(weights=False)).compile(config).binary
        start = process_time()
        commands = require_no_hazards(Launch(binary)).commands
        middle = process_time()
        simulate([Job(Launch(binary))], config, exact=True)
        check, timing = middle - start, process_time() - middle
        if number:
            figures = f"{commands:>10,}{check:>10.2f}{timing:>11.2f}{check / timing:>7.2f}"
            print(f"{model:<22}{chip:<8}{figures}")


if __name__ == "__main__":
    main()
