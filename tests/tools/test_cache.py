import gzip
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import npucc
from npucc.compiler.scheduling import scheduler
from npucc.tools.cli import npucc as commands
from npucc.tools.run.cache import codec, store
from npucc.tools.run.options import Options, option_names
from npucc.tools.workloads import cache, capture

GEMM = "gemm:40x50x60"
SHAPE = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 50}


@pytest.fixture
def captures(monkeypatch):
    """The models that were really built and captured."""
    real, calls = capture.build_and_capture, []
    monkeypatch.setattr(
        capture, "build_and_capture", lambda spec, *rest: calls.append(spec) or real(spec, *rest)
    )
    return calls


@pytest.fixture
def run(cli):
    def report(model, *options):
        result = cli("run", model, "-c", "edge", "--no-weights", *options, "--json", "-")
        assert result.status == 0, result.err
        return json.loads(result.out) | {"host": None}

    return report


def save_llama(layers=1):
    config = transformers.LlamaConfig(num_hidden_layers=layers, **SHAPE)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained("llama")


def save_exported(width):
    exported = torch.export.export(torch.nn.Linear(8, width), (torch.ones(2, 8),))
    torch.export.save(exported, "net.pt2")


@pytest.mark.parametrize(
    "arguments",
    [
        f"{GEMM} --dtype int8",
        "hf:llama --phase decode --context 32 --chips 2 --weight-dtype int4",
        "net.pt2",
        "layers.csv",
        pytest.param("graph_isomorphism --train --chips 2 --dtype fp16", marks=pytest.mark.long),
    ],
)
def test_cached_and_uncached_runs_give_equal_reports(run, captures, arguments):
    save_llama()
    save_exported(4)
    Path("layers.csv").write_text("Layer,M,N,K,Note\nfc,8,16,24,mine\n")
    first, again = run(*arguments.split()), run(*arguments.split())
    assert len(captures) == 1
    assert first == again == run(*arguments.split(), "--no-cache")
    assert len(captures) == 2
    assert bool(first["warnings"]) == (arguments == "layers.csv")


def test_another_chip_or_compiler_option_captures_nothing(run, captures):
    run(GEMM)
    for options in (["--set", "array.rows=8"], ["-O0"], ["--mimic", "xla"]):
        assert run(GEMM, *options) == run(GEMM, *options, "--no-cache")
    assert len(captures) == 1 + 3


@pytest.mark.parametrize(
    "option",
    ["--batch=2", "--seq=4", "--dtype=bf16", "--phase=prefill", "--context=16", "--seed=1",
     "--weight-dtype=int8", "--chips=2"],
)  # fmt: skip
def test_each_model_option_is_in_the_key(cli, option):
    save_llama()

    def key(*more):
        arguments = ["hf:llama", "--no-weights", "--phase=decode", "--context=8", *more]
        flags = commands.commands["run"].make_context("run", arguments).params
        return cache._key("hf:llama", Options(**{n: flags[n] for n in option_names(Options)}))

    assert key() == key("-O1") != key(option)


def test_training_settings_are_in_the_key(run, captures):
    class Loss(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).sum()

    torch.export.save(torch.export.export(Loss(4, 4), (torch.ones(2, 4),)), "loss.pt2")
    sgd, adam = (run("loss.pt2", "--train", "--optimizer", name) for name in ("sgd", "adam"))
    assert sgd["training"]["state_bytes"] < adam["training"]["state_bytes"]


def test_a_changed_file_gives_a_fresh_result(run):
    for model, save in (("hf:llama", save_llama), ("net.pt2", save_exported)):
        save(1)
        before = run(model)["macs"]
        save(2)
        assert run(model)["macs"] > before


def test_a_new_revision_on_the_hub_gives_a_fresh_result(monkeypatch, run, captures):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name: f"llama/{name}")
    real = capture.build_and_capture
    monkeypatch.setattr(capture, "build_and_capture", lambda _, *rest: real("hf:llama", *rest))
    macs = []
    for layers in (1, 1, 2):
        save_llama(layers)
        macs.append(run("hf:someone/llama", "--seq=4")["macs"])
    assert len(captures) == 2 and macs[0] == macs[1] < macs[2]


def test_versions_and_sources_are_in_the_key(monkeypatch, tmp_path, run, captures):
    library = tmp_path / "edited.py"
    library.write_text("a = 1")
    module = type(sys)("torch.edited")
    module.__file__ = str(library)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    run(GEMM)
    real = metadata.version
    changes = (
        lambda: library.write_text("a = 22"),
        lambda: monkeypatch.setattr(metadata, "version", lambda n: real(n) + "1" * (n == "torch")),
        lambda: monkeypatch.setattr(store, "code_digest", lambda: "other"),
    )
    for number, change in enumerate(changes, 2):
        change()
        run(GEMM), run(GEMM)
        assert len(captures) == number


def test_the_digest_covers_every_source_file():
    covered = {path.resolve() for path in store._source_files()}
    modules = (m for name, m in sys.modules.items() if name.partition(".")[0] == "npucc")
    assert {Path(module.__file__).resolve() for module in modules} <= covered


def test_nothing_is_cached_where_users_code_or_weights_count(cli, run, captures, cache_folder):
    Path("net.py").write_text(
        "import torch\ndef f(): return torch.nn.Linear(4, 4), (torch.ones(4),)"
    )
    run("net.py:f")
    cli("run", GEMM, "-c", "edge")
    cli("sweep", "net.py:f", GEMM, "--vary=cores=1", "-j1")
    save_llama()
    npucc.compile_llm("hf:llama", "edge", phase="prefill", seq=4, weights=False)
    assert len(captures) == 5 and not (cache_folder / "workloads").exists()


def test_searches_are_kept_for_the_same_chip_and_options(monkeypatch):
    real, searches = scheduler.ranked, []
    monkeypatch.setattr(scheduler, "ranked", lambda problem: searches.append(0) or real(problem))

    def compiled(width=64, **settings):
        searches.clear()
        model = torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.Softmax(-1))
        program = npucc.compile(model, (torch.ones(96, 64),), "edge", weights=False, **settings)
        return program.binary.code, len(searches)

    code, count = compiled()
    assert count and compiled() == (code, 0) and compiled(cache=False) == (code, count)
    for change in ({"width": 32}, {"overrides": {"dram.channels": 1}}, {"disable": "pack"}):
        assert compiled(**change) == compiled(**change, cache=False)


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty", "not ours", "misplaced"])
def test_a_damaged_entry_is_made_again(run, captures, cache_folder, damage):
    wanted = run(GEMM)
    for path in cache_folder.glob("*/*"):
        data = path.read_bytes()
        path.write_bytes(
            {
                "cut": data[:-9],
                "flipped": data[:40] + bytes([data[40] ^ 1]) + data[41:],
                "empty": b"",
                "not ours": gzip.compress(path.name.encode() + b'\n["os:system","true",[0,1]]'),
                "misplaced": gzip.compress(b"another key\n[1]"),
            }[damage]
        )
    assert run(GEMM) == run(GEMM) == wanted and len(captures) == 2


def test_a_folder_that_cannot_be_written_costs_only_time(run, cache_folder):
    cache_folder.parent.mkdir(exist_ok=True)
    cache_folder.write_text("a file")
    assert run(GEMM) == run(GEMM, "--no-cache")


def test_the_least_recently_used_entries_go_first(monkeypatch, cache_folder):
    monkeypatch.setattr(store, "MAX_BYTES", 3500)
    for age, key in enumerate("abc"):
        store.write("workloads", key, os.urandom(1000))
        os.utime(cache_folder / "workloads" / key, (age, age))
    store.read("workloads", "a")
    store.write("schedules", "d", os.urandom(1000))
    assert sorted(path.name for path in cache_folder.glob("*/*")) == ["a", "c", "d"]


def test_a_reader_sees_a_whole_entry_while_others_write():
    def write_and_read(number):
        store.write("workloads", "key", bytes([number]) * 100_000)
        return store.read("workloads", "key")

    with ThreadPoolExecutor(4) as pool:
        assert all(len(set(data)) == 1 for data in pool.map(write_and_read, range(40)))


def test_the_codec_keeps_what_equality_would_confuse():
    value = (1, True, 1.0, 0.0, -0.0, "1", None, [2], (2,), {"a": frozenset({3})}, np.int64(7))
    assert repr(codec.decode(codec.encode(value))) == repr((*value[:-1], 7))


def test_the_command_shows_and_empties_it(cli, run, cache_folder):
    run(GEMM)
    shown = cli("cache").out
    assert str(cache_folder) in shown and shown.count("in 1 file\n") == 2
    assert cli("cache", "--clear").out.count("0 B in 0 files") == 4


def test_a_model_that_does_not_fit_is_refused_alike_from_the_cache(cli, run):
    save_llama()
    run("hf:llama", "--phase=decode")
    small = ("run", "hf:llama", "--phase=decode", "--no-weights", "--set=dram.capacity=16KiB")
    assert cli(*small) == cli(*small, "--no-cache")


def test_a_cached_model_needs_no_torch(tmp_path, run, cache_folder):
    run(GEMM)
    script = f"""
import pathlib, sys
from npucc.tools.cli import main
from npucc.tools.run.cache import store
store.folder = lambda: pathlib.Path({str(cache_folder)!r})
assert main(["run", {GEMM!r}, "-c", "tpuv3", "--no-weights"]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
