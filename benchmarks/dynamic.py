"""One BERT-base binary for lengths from 16 to 512, against a binary compiled for each length."""

import sys

from npucc.configs.load import load_config
from npucc.tools.api.calls import simulate
from npucc.tools.run.options import Options
from npucc.tools.workloads.named import capture_named


def compiled(chip, **options):
    return capture_named("bert-base", Options(weights=False, dtype="bf16", **options)).compile(chip)


for chip in map(load_config, sys.argv[1:] or ("tpuv3-core", "tpuv6e", "edge")):
    one = compiled(chip, dynamic=("seq=16:512",))
    ratios = {
        seq: simulate(one.with_arguments(seq=seq)).cycles / simulate(compiled(chip, seq=seq)).cycles
        for seq in (16, 128, 200, 256, 384, 512)
    }
    print(chip.name, ", ".join(f"{seq}: {ratio:.2f}" for seq, ratio in ratios.items()), flush=True)
