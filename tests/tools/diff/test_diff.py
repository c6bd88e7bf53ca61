import json
from pathlib import Path

import pytest


def benchmark(seconds_by_ranks, model="resnet50", batch=32):
    """As PyTorch's benchmark writes it: first the row without DDP."""
    rows = [(1, 0.097), *seconds_by_ranks.items()]
    result = [{"ranks": [*range(n)], "measurements": [time] * 10 * n} for n, time in rows]
    return {"model": model, "batch_size": batch, "result": result}


def write(path, *benchmarks, **keys):
    head = {"pytorch_version": "1.4.0", "distributed_backend": "nccl", "bucket_size": 25}
    Path(path).write_text(json.dumps(head | keys | {"benchmark_results": benchmarks}))


def test_pytorchs_files_come_out_in_its_layout_and_sign(cli):
    write("a.json", benchmark({1: 0.1, 16: 0.104}), cuda_version="10.0")
    write("b.json", benchmark({1: 0.101, 16: 0.1}), bucket_size=1)
    result = cli("diff", "a.json", "b.json")
    assert result.status == 0
    for line in (
        "bucket_size:                           25  vs                     1",
        "cuda_version:                        10.0  vs                     -",
        "Benchmark: resnet50 with batch size 32",
        "                  sec/iter    ex/sec      diff        sec/iter    ex/sec      diff",
        "   1 GPUs:  p75:    0.101s     316/s     -1.0%  p95:    0.101s     316/s     -1.0%",
        "  16 GPUs:  p75:    0.100s     320/s     +3.8%  p95:    0.100s     320/s     +3.8%",
    ):
        assert line in result.out.splitlines()


@pytest.mark.parametrize(("threshold", "status"), [("9.9", 1), ("10%", 0), ("-1", 2), ("nan", 2)])
def test_a_threshold_fails_only_on_a_larger_regression(cli, threshold, status):
    write("a.json", benchmark({1: 0.1, 2: 0.2}))
    write("b.json", benchmark({1: 0.11, 2: 0.1}))
    result = cli("diff", "a.json", "b.json", "--threshold", threshold)
    assert result.status == status
    assert ("REGRESSED: Benchmark: resnet50 with batch size 32: 1 GPUs" in result.out) == (
        status == 1
    )


def test_rows_pair_by_name_and_the_others_are_named(cli):
    write("a.json", benchmark({1: 0.1}, "other"), benchmark({1: 0.1, 2: 0.1, 4: 0.2}))
    write("b.json", benchmark({1: 0.1, 4: 0.1, 8: 0.1}))
    diff = json.loads(cli("diff", "a.json", "b.json", "--json", "-").out)
    changes = {row["name"]: row["figures"]["p95"]["diff_percent"] for row in diff["rows"]}
    assert changes == {"no ddp": 0, "1 GPUs": 0, "4 GPUs": 50}
    assert [row["name"] for row in diff["only_baseline"]] == ["no ddp", "1 GPUs", "2 GPUs"]
    text = cli("diff", "a.json", "b.json").out
    assert "Only in the test: Benchmark: resnet50 with batch size 32: 8 GPUs" in text
    write("b.json", benchmark({1: 0.1}, batch=64))
    assert "share no figure" in cli("diff", "a.json", "b.json", "--threshold", 5).err


def test_runs_compare_layer_by_layer(cli):
    for name, channels in (("a", 4), ("b", 1)):
        options = ("--no-weights", "--set", f"dram.channels={channels}", "--json", f"{name}.json")
        assert cli("run", "gemm:16x512x512", "-c", "edge", *options).status == 0
    before, after = (json.loads(Path(f"{name}.json").read_text()) for name in "ab")
    result = cli("diff", "a.json", "b.json", "--threshold", 5)
    assert result.status == 1 and "config.dram.channels:" in result.out
    (one,), (other,) = before["layers"], after["layers"]
    (line,) = (line for line in result.out.splitlines() if line.startswith(one["name"]))
    assert f"{1 - other['seconds'] / one['seconds']:+.1%}" in line
    assert cli("diff", "b.json", "a.json", "--threshold", 0).status == 0
    assert "1 of 1 row(s) are equal" in cli("diff", "a.json", "a.json").out


def test_a_point_that_becomes_infeasible_is_a_regression(cli):
    sweep = ("sweep", "gemm:64x64x64", "-cedge", "-j1", "--vary=array.rows=8,16")
    assert cli(*sweep, "--json=a.json").status == 0
    report = json.loads(Path("a.json").read_text())
    report["rows"][1] |= {"status": "infeasible", "seconds": None, "total_joules": None}
    Path("b.json").write_text(json.dumps(report))
    result = cli("diff", "a.json", "b.json", "--threshold", 50)
    assert result.status == 1 and "REGRESSED: Point: gemm:64x64x64, array.rows 16" in result.out
    assert cli("diff", "b.json", "a.json", "--threshold", 50).status == 0


def test_tenants_and_kinds_without_an_entry_compare_too(cli):
    tenants = [{"name": f"t{n}", "model": "gemm:16x512x512", "cores": [n]} for n in range(2)]
    Path("s.yaml").write_text(json.dumps({"config": "tpuv3", "tenants": tenants}))
    for name, channels in (("a", 32), ("b", 2)):
        options = ("--no-weights", "--set", f"dram.channels={channels}", "--json", f"{name}.json")
        assert cli("colocate", "s.yaml", *options).status == 0
    assert "REGRESSED: Tenant: t1, shared" in cli("diff", "a.json", "b.json", "--threshold", 5).out
    for name, lines in (("c", 1), ("d", 2)):
        Path("trace").write_text("R 0 65536\n" * lines)
        assert cli("dram", "trace", "--device", "hbm2_1pc", "--json", f"{name}.json").status == 0
    assert "REGRESSED: Field: cycles" in cli("diff", "c.json", "d.json", "--threshold", 5).out
    assert "a colocate report, and c.json a dram report" in cli("diff", "a.json", "c.json").err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "is no report"),
        ('{"a": 1}', "is no report of npucc"),
        ('{"kind": "ddp", "format_version": 2}', "format version 2"),
        ('{"benchmark_results": [{"model": "m"}]}', "has no field 'result'"),
        (json.dumps({"benchmark_results": [benchmark({2: 0})]}), "times above 0"),
        (json.dumps({"benchmark_results": [benchmark({2: "1"})]}), "times above 0"),
    ],
)
def test_a_bad_file_is_named(cli, text, message):
    write("a.json", benchmark({1: 0.1}))
    Path("b.json").write_text(text)
    result = cli("diff", "a.json", "b.json")
    assert result.status == 2 and "b.json" in result.err and message in result.err
