"""Whole models against PyTorch. The pretrained ones are fetched from the Hugging Face hub."""

import pytest

from npucc.tools.run.options import Options
from npucc.tools.workloads.capture import capture
from tests.support import checked_report, chip
from tests.tools import families

QUICK = ("Llama", "DLRM", "U-Net")


def page_rows():
    return [line for line in families.PAGE.read_text("utf-8").splitlines() if "| `" in line]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.long)
        for name in families.NAMES
    ],
)
def test_values_match_pytorch(name, tmp_path):
    model = families.build(name, tmp_path)
    config = chip("tpuv3-core" if name in families.PRETRAINED else "edge")
    report = checked_report(capture(model, name, Options()), config)
    assert report["macs"] > 0
    assert families.row(name, model) in page_rows(), "run: python -m tests.tools.families"


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["bf16", "int8"])
@pytest.mark.parametrize("name", [*families.SMALL, *families.OWN])
def test_values_match_in_low_precision(name, dtype, tmp_path):
    source = capture(families.build(name, tmp_path), name, Options(dtype=dtype))
    assert dtype in checked_report(source, chip())["accumulators"]


def test_the_page_lists_the_tested_models_and_no_other():
    listed = [row.split("|")[1].strip(" `").removeprefix("hf:") for row in page_rows()]
    assert listed == list(families.NAMES)
    assert families.PAGE.read_text("utf-8") == families.page(page_rows())
