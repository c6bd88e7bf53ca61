import json
import re
from functools import reduce
from pathlib import Path

import pytest
import yaml

from npucc import Error
from npucc.configs.documents import dotted
from npucc.configs.key_table import key_table
from npucc.configs.load import dump_config, load_config, parse_overrides, preset_names
from npucc.configs.schema import Config
from npucc.configs.validation import leaf_fields

MANUAL = (Path(__file__).parents[2] / "docs" / "reference/configs.md").read_text()
REQUIRED = [path for path, field in leaf_fields(Config) if field.is_required()]
IDEAL = {"dram.model": "ideal", "dram.bandwidth": "10GB/s"}


def write(folder, text, name="chip.yaml"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


@pytest.mark.parametrize("overrides", [None, IDEAL])
@pytest.mark.parametrize("name", preset_names())
def test_presets_load_again_from_their_dump(name, overrides, tmp_path):
    config = load_config(name, overrides)
    assert config.name == name
    assert load_config(write(tmp_path, dump_config(config))) == config
    assert hash(load_config(json.loads(json.dumps(config.to_dict())))) == hash(config)


@pytest.mark.parametrize(
    ("name", "gb_per_s"), [("tpuv3-core", 481.28), ("tpuv3", 962.56), ("edge", 51.2)]
)
def test_preset_bandwidth(name, gb_per_s):
    assert load_config(name).dram.peak_bytes_per_second == pytest.approx(gb_per_s * 1e9)


@pytest.mark.parametrize("path", [x for x in REQUIRED if x[0] != "kinds"], ids=dotted)
def test_each_key_removed_then_misspelt_is_named(path, tmp_path):
    data = load_config("edge").to_dict()
    section = reduce(dict.get, path[:-1], data)
    value = section.pop(path[-1])
    with pytest.raises(Error, match=rf"chip.yaml: the key '{dotted(path)}' is missing"):
        load_config(write(tmp_path, yaml.safe_dump(data)))
    section[path[-1] + "x"] = value
    with pytest.raises(Error, match=rf"chip.yaml, line \d+: .*'{dotted(path)}x'.*'{path[-1]}'\?"):
        load_config(write(tmp_path, yaml.safe_dump(data)))


def test_extends_is_relative_and_merges_key_by_key(tmp_path):
    (tmp_path / "sub").mkdir()
    write(tmp_path, re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1], "base.yaml")
    config = load_config(write(tmp_path / "sub", "extends: ../base.yaml\ncores: 3"))
    assert (config.name, config.description, config.cores) == ("chip", "", 3)
    assert (config.array.rows, config.array.cols, config.clock_hz) == (64, 128, 1.2e9)
    assert config.array.rates == {"fp32": 0.25, "bf16": 1, "int8": 1}


def test_an_inherited_key_that_no_longer_applies_is_dropped():
    assert load_config(load_config("edge", IDEAL), {"dram.model": "banked"}) == load_config("edge")


def test_only_timing_keys_leave_the_architecture_alone():
    base = load_config().architecture()
    assert load_config(overrides={"clock": "1GHz", "dram.channels": 8}).architecture() == base
    assert base.pop("kinds") == "none"  # see test_many_cores
    for key, value in base.items():
        other = "os" if value == "ws" else value * 2
        assert load_config(overrides={key: other}).architecture() == base | {
            key: other,
            "kinds": "none",
        }


def test_set_options():
    overrides = parse_overrides(["cores=2", "CORES = 3", "array.rates.fp32=null"])
    config = load_config("edge", overrides)
    assert (config.cores, "fp32" in config.array.rates) == (3, False)
    with pytest.raises(Error, match="KEY=VALUE"):
        parse_overrides(["cores"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"cores": 0}, "'cores' cannot be 0: it must be at least 1"),
        ({"cores": True}, "expected a number"),
        ({"cores": "2.5"}, "expected a whole number"),
        ({"clock": 940}, "at least 1MHz"),
        ({"scratchpad.size": "1TiB"}, "at most 4GiB"),
        ({"rows": 4}, "Did you mean 'array.rows'"),
        ({"array.rates.fp32": "nan"}, "array.rates.fp32"),
        ({"array.dataflow": "rs"}, "'ws', 'os' or 'is'"),
        (
            {"dram.bandwidth": "1GB/s"},
            "'dram.bandwidth' has no effect while 'dram.model' is banked",
        ),
        ({"dma.in_flight": 1}, "dma.in_flight .* less than one burst"),
        ({"format_version": 2}, "format version 2"),
    ],
)
def test_bad_overrides_are_refused_by_name(overrides, message):
    with pytest.raises(Error, match=message):
        load_config(overrides=overrides)


PLAIN = "extends: edge\narray:\n  rows: 10\n  dataflow: os\n"


@pytest.mark.parametrize(
    "text",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        ("# café\n" + PLAIN).encode("cp1252"),
        PLAIN.replace("  ", "\t").replace(": ", ":\t"),
        PLAIN.upper(),
        PLAIN.replace("10", "010"),
        f"---\n{PLAIN}---\n",
        "extends: edge\narray.rows: 10\narray: {<<: {dataflow: is}, dataflow: os}",
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    array = load_config(write(tmp_path, text)).array
    assert (array.rows, array.cols, array.dataflow) == (10, 32, "os")


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found nothing"),
        (b"\x89PNG\0\0\1", "not a text file"),
        ("cores: 1\ncores: 2", "line 2: 'cores' is given twice"),
        ("array.rows: 1\nARRAY:\n  rows: 2", "line 3: 'array.rows' is given twice"),
        ("extends: edge\narray:\n  rows: -1", "line 3: 'array.rows' cannot be"),
        ("extends: egde", "line 1: .*Did you mean 'edge'"),
        ("extends: chip.yaml", "circle"),
        ("a: [1\nb: 2", "line 2: not valid YAML"),
        ("a: !!python/name:len ''", "tags are not supported"),
        ("array:\n  rates:\n\tfp32: 1", "line 3: tabs and blanks"),
        ("a: &a [*a]", "levels deep"),
        pytest.param("[" * 2000, "levels deep", id="nesting"),
        pytest.param(BOMB, "aliases", id="aliases"),
    ],
)
def test_bad_files_are_refused_with_their_place(text, message, tmp_path):
    with pytest.raises(Error, match=f"chip.yaml.*{message}|{message}.*chip.yaml"):
        load_config(write(tmp_path, text))


def test_the_manual_has_the_current_key_table():
    assert key_table() in MANUAL, "Run: python -m npucc.configs.key_table docs/reference/configs.md"
    assert all(field.description for _, field in leaf_fields(Config))
