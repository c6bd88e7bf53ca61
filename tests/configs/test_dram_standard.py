import pytest

from npucc import Error
from npucc.backend_sim.dram.replay import replay
from npucc.configs.dram_standard import load_standard
from npucc.configs.load import dump_config, load_config

OWN = "extends: GDDR6\nrow: 4KiB\ntiming: {rfc: 1000}\n"


@pytest.fixture
def chip_file(tmp_path):
    def write(standard=OWN):
        (tmp_path / "parts").mkdir(exist_ok=True)
        (tmp_path / "parts" / "Own.yaml").write_text(standard)
        chip = "extends: edge\ndram: {standard: parts/Own.yaml, clock: null}\n"
        (tmp_path / "chip.yaml").write_text(chip)
        return tmp_path / "chip.yaml"

    return write


@pytest.mark.parametrize(
    ("name", "pins", "gigabits_per_pin"),
    [
        ("hbm3", 32, 6.4),
        ("hbm3e", 32, 9.6),
        ("gddr6", 16, 14),
        ("lpddr5x", 16, 8.533),
        ("ddr5", 32, 4.8),
    ],
)
def test_a_channel_has_the_rate_of_its_pins(name, pins, gigabits_per_pin):
    dram = load_config("edge", {"dram.standard": name, "dram.clock": None, "dram.channels": 1}).dram
    assert dram.peak_bytes_per_second == pytest.approx(pins * gigabits_per_pin / 8 * 1e9, rel=1e-3)


def test_a_file_changes_what_it_names_and_inherits_the_rest(chip_file):
    own, base = load_config(chip_file()).dram.device, load_standard("gddr6")
    assert (own.row_bytes, own.timing.rfc) == (4096, 1000)
    assert (own.clock_hz, own.timing.refi) == (base.clock_hz, base.timing.refi)


def test_its_delays_take_effect(chip_file):
    dram = load_config(chip_file(), {"dram.channels": 1}).dram
    size_bytes = 2**22
    share = size_bytes / replay([(False, 0, size_bytes)], dram).seconds / dram.peak_bytes_per_second
    assert share == pytest.approx(1 - 1000 / 3333, abs=0.03)


def test_a_config_carries_the_standard_without_the_file(chip_file, tmp_path):
    config = load_config(chip_file())
    (tmp_path / "parts" / "Own.yaml").unlink()
    (tmp_path / "dumped.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "dumped.yaml") == load_config(config.to_dict()) == config
    assert type(config).model_validate(config.to_dict()) == config
    assert load_config(config, {"dram.standard": "ddr4"}).dram.device == load_standard("ddr4")


def test_an_override_names_a_file_in_the_working_folder(chip_file, tmp_path, monkeypatch):
    expected = load_config(chip_file()).dram
    monkeypatch.chdir(tmp_path / "parts")
    assert load_config("edge", {"dram.standard": "Own.yaml", "dram.clock": None}).dram == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: gddr7", r"Own.yaml, line 1: there is no built-in standard 'gddr7'"),
        ("extends: ddr4\ntiming:\n  trcd: 3", r"Own.yaml, line 3: unknown key 'timing.trcd'"),
        ("extends: ddr4\ntiming: {rp: -1}", r"line 2: 'timing.rp' cannot be '-1': .* at least 1"),
        ("extends: ddr4\ntiming: {refi: 100}", "no time between refreshes"),
        ("extends: ddr4\nbank_groups: 1", "'bank_groups' cannot be '1'"),
        ("clock: 1GHz", "the key 'burst' is missing"),
        ("format_version: 2", "version 2"),
        ("", "expected lines of 'key: value'"),
    ],
)
def test_a_bad_standard_is_refused_with_its_place(chip_file, text, message):
    with pytest.raises(Error, match=message):
        load_config(chip_file(text))


def test_a_missing_file_is_named():
    with pytest.raises(Error, match=r"file gone\.yaml does not exist"):
        load_config("edge", {"dram.standard": "gone.yaml"})
