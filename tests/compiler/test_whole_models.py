"""The built-in models, at full size, against eager PyTorch."""

import pytest

from npucc.tools.run.options import Options
from npucc.tools.workloads.named import capture_named
from tests.support import checked_report, chip

long = pytest.mark.long


@pytest.mark.parametrize(
    ("model", "seq", "macs"),
    [
        ("resnet18", None, 1_814_073_344),
        pytest.param("bert-base", 128, 11_174_215_680, marks=long),
        pytest.param("resnet50", None, 4_089_184_256, marks=long),
        pytest.param("bert-base", 512, 48_318_971_904, marks=long),
        pytest.param("vit-base", None, 17_563_828_224, marks=long),
        pytest.param("resnext50_32x4d", None, 4_230_479_872, marks=long),
    ],
)
def test_values_and_macs(model, seq, macs):
    source = capture_named(model, Options(seq=seq))
    for config in ("tpuv3-core", "tpuv3", "edge"):
        assert checked_report(source, chip(config))["macs"] == macs
