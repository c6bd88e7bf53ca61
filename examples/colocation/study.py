"""Every reading of a published study of ResNet-18 (batch 8) beside BERT-base (batch 4).

python examples/colocation/study.py            prints the table, and draws colocation-study.svg
python examples/colocation/study.py --docs     renews both in docs/ instead
"""

import argparse
import re
from functools import cache
from itertools import product
from pathlib import Path

import npucc
from npucc.configs.load import load_config
from npucc.files import read_text, write_text
from npucc.tools.reports.bars import Panel, bar_chart
from npucc.tools.run.options import Options
from npucc.tools.workloads.named import capture_named

HERE = Path(__file__).resolve().parent
DOCS = HERE.parent.parent / "docs"

# GB/s alone and together, from section 5.2 of the PyTorchSim paper as a reader quotes it.
PUBLISHED = ((188, 165), (303, 424))

HALF = {"extends": "tpuv3-core", "dram.channels": 8}
TWO_CORES = {"config": "tpuv3", "alone": "tpuv3-core"}
# The scenario's own keys, and those of each tenant.
CHIPS = {
    "1 core, 16 channels": ({"config": "tpuv3-core", "time_slicing": "round_robin"}, {}, {}),
    "1 core, 8 channels": ({"config": HALF, "time_slicing": "round_robin"}, {}, {}),
    "2 cores, 32 shared": (TWO_CORES, {"cores": [0]}, {"cores": [1]}),
    "2 cores, 16 each": (
        TWO_CORES,
        {"cores": [0], "channels": ["0-15"]},
        {"cores": [1], "channels": ["16-31"]},
    ),
}
BERTS = {"whole": "bert-base", "one block": f"{HERE / 'bert_block.py'}:block"}
BATCHES = ("one request", "many requests")


@cache
def compiled(model, batch, seq):
    """Each tenant has one TPU v3 core in every reading, so one program serves them all."""
    options = Options(batch=batch, seq=seq, weights=False)
    return capture_named(model, options).compile(load_config("tpuv3-core"))


def tenant(name, model, samples, seq, batches):
    batch, requests = (samples, 1) if batches == "one request" else (1, samples)
    return {"name": name, "model": compiled(model, batch, seq), "requests": requests}


def bandwidths(chip, bert, batches):
    """Each tenant's GB/s, alone and shared."""
    scenario, vision, language = CHIPS[chip]
    tenants = [
        tenant("ResNet-18", "resnet18", 8, None, batches) | vision,
        tenant("BERT", BERTS[bert], 4, 512, batches) | language,
    ]
    report = npucc.colocate(scenario | {"repeat": True, "tenants": tenants}).to_dict()
    return [[t[mode]["dram_gb_per_s"] for mode in ("alone", "shared")] for t in report["tenants"]]


def markdown(results):
    rows = [("Chip", "BERT", "A batch is", "ResNet-18, GB/s", "BERT, GB/s")]
    rows += [
        (*reading, *(f"{alone:.0f} → {shared:.0f}" for alone, shared in figures))
        for reading, figures in results.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def chart(results):
    panels = [
        Panel(f"{name}, GB/s", [figures[number] for figures in results.values()])
        for number, name in enumerate(("ResNet-18", "BERT"))
    ]
    names = ["; ".join(filter(None, reading)) for reading in results]
    return bar_chart("DRAM bandwidth, alone and co-located", names, ("alone", "shared"), panels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--docs", action="store_true", help="renew the table and chart in docs/")
    to_docs = parser.parse_args().docs
    results = {("Published", "", ""): PUBLISHED}
    results |= {reading: bandwidths(*reading) for reading in product(CHIPS, BERTS, BATCHES)}
    table = markdown(results)
    picture = (DOCS / "images" if to_docs else Path()) / "colocation-study.svg"
    write_text(picture, chart(results))
    if to_docs:
        page = DOCS / "guides/colocation.md"
        write_text(page, re.sub(r"\| Chip .*(\n\|.*)*", lambda _: table, read_text(page)))
    print(f"{table}\n\nThe chart is in {picture}.")


if __name__ == "__main__":
    main()
