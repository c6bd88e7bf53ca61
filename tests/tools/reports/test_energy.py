from dataclasses import replace

import pytest
import torch

import npucc
from npucc.configs.documents import dotted
from npucc.configs.load import dump_config, load_config
from npucc.configs.schema import Config
from npucc.configs.validation import leaf_fields
from npucc.ir.dtypes import DType
from npucc.ir.formats import Encoding, Format
from npucc.ir.space import Space
from npucc.tools.run.options import Options
from npucc.tools.run.program import Program
from npucc.tools.workloads.named import capture_named
from tests.backend_sim.timing.programs import binary, load, matmul, negate, store

KEYS = [dotted(path) for path, _ in leaf_fields(Config) if path[0] in ("energy", "area")]
NARROW = ("fp8", "int4", "mxfp8", "mxfp4", "nvfp4")
FREE = {key: 0 for key in KEYS if key.startswith("energy")}


@pytest.fixture(scope="module")
def everything():
    """A program with every kind of counted event."""
    rates = {f"array.rates.{name}": 2 for name in NARROW}
    config = load_config("edge", {"shared_memory.size": "1MiB"} | rates)
    products = [matmul(8, 8, 8, dtype) for dtype in (DType.F32, DType.BF16, DType.F16, DType.I8)]
    products += [replace(products[1], encoding=Encoding((Format(name),) * 2)) for name in NARROW]
    code = [load(4096), replace(load(512), space=Space.SHARED), *products, negate(100), store(64)]
    return Program(binary(code, config))


def test_a_picojoule_per_mac():
    program = capture_named("gemm:64x64x64", Options(weights=False)).compile(load_config("edge"))
    report = npucc.simulate(program, overrides=FREE | {"energy.mac.fp32": "1pJ"}).to_dict()
    assert report["energy"]["total_joules"] == pytest.approx(262_144e-12, rel=1e-12)


@pytest.mark.parametrize(
    ("key", "count"),
    [
        *((f"mac.{dtype}", 512) for dtype in ("fp32", "bf16", "fp16", "int8", *NARROW)),
        ("vector_op", 100),
        ("shared_byte", 512),
        ("network_byte", 4096 + 512 + 64),
        ("dram_bit", (4096 + 64) * 8),
    ],
)
def test_events_worked_out_on_paper(everything, key, count):
    report = npucc.simulate(everything, overrides=FREE | {f"energy.{key}": "1pJ"}).to_dict()
    assert report["energy"]["total_joules"] == pytest.approx(count * 1e-12, rel=1e-12)


def test_static_power_alone_is_the_average_power(everything):
    report = npucc.simulate(everything, overrides=FREE | {"energy.static_per_core": "1500mW"})
    assert report.to_dict()["energy"]["average_watts"] == pytest.approx(1.5)


@pytest.mark.parametrize("key", KEYS)
def test_each_key_changes_its_total(everything, key):
    section = key.partition(".")[0]
    total = "total_joules" if section == "energy" else "total_mm2"
    before, after = (npucc.simulate(everything, overrides=o).to_dict() for o in ({}, {key: 0}))
    assert after[section][total] < before[section][total]
    assert after["cycles"] == before["cycles"]


def test_parts_and_layers_sum_to_the_total():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 8))
    report = npucc.simulate(npucc.compile(model, (torch.ones(4, 64),), "edge")).to_dict()
    energy = report["energy"]
    total = energy.pop("total_joules")
    assert sum(v for k, v in energy.items() if k.endswith("_joules")) == pytest.approx(total)
    assert sum(x["energy"]["total_joules"] for x in report["layers"]) == pytest.approx(total)
    assert report["area"]["estimate"] == "first-order"


def test_a_number_without_its_unit_is_refused():
    with pytest.raises(npucc.Error, match=r"energy\.mac\.int8.*at most 1uJ"):
        load_config("edge", {"energy.mac.int8": "0.2"})


def test_a_config_without_tables_gets_the_defaults():
    data = load_config("tpuv4").to_dict()
    del data["energy"], data["area"]
    assert "bf16: 0.59pJ" in dump_config(load_config(data))
