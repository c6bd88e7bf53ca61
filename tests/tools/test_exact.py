"""`--exact`, and what fast-forwarding leaves of reports and traces."""

import json
from pathlib import Path

import pytest

import npucc

RUN = ("run", "gemm:256x128x32768", "--no-weights", "-c", "edge", "--set", "scratchpad.size=256KiB")


def report(cli, *words):
    result = cli(*words, "--json", "r.json")
    assert result.status == 0, result.err
    return json.loads(Path("r.json").read_text())


def test_exact_takes_effect_and_the_work_is_the_same(cli):
    fast, exact = report(cli, *RUN), report(cli, *RUN, "--exact")
    assert (fast["fast_forwarded"], exact["fast_forwarded"]) == (True, False)
    assert ["fast-forwarded" in cli(*RUN, *flag).out for flag in ([], ["--exact"])] == [True, False]
    assert fast["cycles"] != exact["cycles"]
    assert fast["cycles"] == pytest.approx(exact["cycles"], rel=0.03)
    assert fast["macs"] == exact["macs"]
    assert fast["dram"]["requested_bytes"] == exact["dram"]["requested_bytes"]


def test_traces_are_whole_end_with_the_report_and_change_no_figure(cli):
    plain = report(cli, *RUN)
    traced = report(cli, *RUN, "--trace", "fast.json", "--html", "r.html")
    report(cli, *RUN, "--trace", "exact.json", "--exact")
    ignored = dict.fromkeys(("host", "timeline"))
    assert traced | ignored == plain | ignored

    def slices(name):
        events = json.loads(Path(name).read_text())["traceEvents"]
        return [event for event in events if event["ph"] == "X"]

    fast, exact = slices("fast.json"), slices("exact.json")
    matmuls = [sum(event["args"].get("macs", 0) > 0 for event in each) for each in (fast, exact)]
    assert matmuls[0] == matmuls[1] > 100
    end_microseconds = max(event["ts"] + event["dur"] for event in fast)
    assert end_microseconds == pytest.approx(plain["seconds"] * 1e6, abs=0.002)


def test_a_dram_trace_holds_every_access(cli):
    cli("compile", *RUN[1:], "-o", "p.npu")
    cycles = report(cli, "sim", "p.npu", "--dram-trace", "fast.txt")["cycles"]
    assert cycles == report(cli, "sim", "p.npu")["cycles"]
    assert cycles != report(cli, "sim", "p.npu", "--dram-trace", "exact.txt", "--exact")["cycles"]
    assert Path("fast.txt").read_text().count("\n") == Path("exact.txt").read_text().count("\n")


@pytest.mark.parametrize("channels", [([0, 1], [2, 3]), (None, None)], ids=["private", "shared"])
def test_a_slowdown_near_1_holds_no_error_of_fast_forwarding(channels):
    tenant = {"model": RUN[1], "weights": False}
    tenants = [tenant | {"name": n, "channels": own} for n, own in zip("ab", channels, strict=True)]
    chip = {"extends": "edge", "cores": 2, "scratchpad.size": "256KiB", "array.count": 16}
    fast, exact = (
        npucc.colocate({"config": chip, "tenants": tenants}, exact=way).to_dict()
        for way in (False, True)
    )
    ours, theirs = (each["tenants"][0]["slowdown"] for each in (fast, exact))
    assert fast["fast_forwarded"] == (channels[0] is None) and not exact["fast_forwarded"]
    assert ours == (1 if channels[0] else pytest.approx(theirs, rel=0.03))
