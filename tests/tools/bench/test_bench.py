import csv
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
import yaml

SAMPLES = Path(__file__).parents[4] / "shared" / "samples" / "benchmarks"
SPEED = {"throughput": {"regexp": r"speed: (\S+)"}}


def suite(**benchmarks):
    Path("suite.yml").write_text(yaml.safe_dump(benchmarks, sort_keys=False))


def printing(*lines, err=(), **keys):
    """A benchmark that prints these lines."""
    name = f"prints_{len(os.listdir())}.py"
    out, messages = "\n".join(lines), "\n".join(err)
    Path(name).write_text(f"import sys; print({messages!r}, file=sys.stderr); print({out!r})")
    return {"cmd": f"python3 {name}", "data": SPEED, **keys}


def results():
    data = json.loads(Path("logs/benchmark_results.json").read_text())
    return {record["variant_name"]: record for records in data.values() for record in records}


@pytest.fixture
def bench(cli):
    return lambda *more: cli("bench", "suite.yml", "--log-dir", "logs", *more)


@pytest.fixture
def listed(cli):
    def run(*arguments):
        outcome = cli("bench", *arguments, "--list", "--json", "-")
        assert outcome.status == 0, outcome.err
        return {row["variant_name"]: row["command"] for row in json.loads(outcome.out)}

    return run


def test_templates_merges_and_both_forms_of_parameters(listed):
    Path("a.yml").write_text(
        """
common_options: &a {cmd: never}
base: &b {parameters: {z: "1,2", a: [x, y]}}
grid:
  <<: [*b, *a]
  cmd: >-
    python3 run.py
        --z={z} {a}
rows:
  Parameters: [[n, b], [1, 010], [2]]
  CMD: run {n} '{{"k":1}}' ${HOME}
long_conv: {cmd: old}
"""
    )
    Path("b.yml").write_text("long_conv: {cmd: new}")
    assert list(listed("a.yml").items()) == [
        ("grid_a_x_z_1", "python3 run.py --z=1 x"),
        ("grid_a_x_z_2", "python3 run.py --z=2 x"),
        ("grid_a_y_z_1", "python3 run.py --z=1 y"),
        ("grid_a_y_z_2", "python3 run.py --z=2 y"),
        ("rows_b_010_n_1", "run 1 '{\"k\":1}' ${HOME}"),
        ("rows_n_2", "run 2 '{\"k\":1}' ${HOME}"),
    ]
    assert listed("a.yml", "b.yml", "--include-convergence")["long_conv"] == "new"
    named = listed("a.yml", "--benchmark", "long_conv", "--benchmark", "rows")
    assert list(named) == ["long_conv", "rows_b_010_n_1", "rows_n_2"]
    assert sorted(os.listdir()) == ["a.yml", "b.yml"]


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the shared samples")
@pytest.mark.parametrize(
    ("name", "count", "with_convergence"),
    [("bert", 22, 27), ("mpnn", 3, 3), ("tgn", 1, 1), ("unet_medical", 3, 3), ("yolo_v4", 8, 8)],
)
def test_real_suites_expand(listed, name, count, with_convergence):
    assert len(listed(SAMPLES / f"{name}.yml")) == count
    assert len(listed(SAMPLES / f"{name}.yml", "--include-convergence")) == with_convergence


def test_the_projects_own_suite_names_scripts_that_exist(listed):
    folder = Path(__file__).parents[3] / "benchmarks"
    scripts = {command.split()[1] for command in listed(folder / "benchmarks.yml").values()}
    assert all((folder / script).is_file() for script in scripts if script != "-m")
    assert "roofline.py" in scripts


def test_reductions_and_derived_metrics(bench):
    data = {
        name: {"regexp": r"v=(\d+)", "reduction_type": kind, "skip": 1}
        for name, kind in {
            "throughput": "mean",
            "latency": "mean",
            "last": "final",
            "first": "value",
            "least": "min",
            "most": "max",
        }.items()
    }
    derived = {
        "each": {"expr": "{throughput} / {n} + max(1, -2 ** 2)"},
        "twice": {"expr": "2 * {each}", "reduction_type": "p99"},
    }
    keys = {"data": data, "derived": derived, "parameters": {"n": 2}}
    shown = [["[bold]rate", "throughput"], ["N", "n"]]
    suite(check=printing("v=5 v=1", "v=9", err=["v=4"], output=shown, **keys))
    outcome = bench()
    assert outcome.status == 0
    assert results()["check_n_2"]["results"] == {
        "throughput": {"mean": 6},
        "latency": {"mean": pytest.approx(10 / 3)},
        "last": {"final": 4},
        "first": {"value": 5},
        "least": {"min": 1},
        "most": {"max": 9},
        "each": {"mean": 4},
        "twice": {"p99": 8},
    }
    assert outcome.out.split()[:5] == ["Variant", "Result", "[bold]rate", "N", "latency"]
    assert Path("logs/check_n_2/stderr").read_text() == "v=4\n"


def test_each_failure_has_its_reason_and_the_others_run(bench, cli):
    loss = {"loss": {"regexp": r"loss: *(\d*\.\d*)", "reduction_type": "final"}}
    cases = {
        "exits": ({"cmd": "python3 -c 'raise SystemExit(\"\\x1b<no>\")'"}, "status 1: \x1b<no>"),
        "silent": (printing("hello"), "nothing printed matches"),
        "few": (printing("v1", data={"v": {"regexp": "v(.)", "skip": 1}}), "only 1 match"),
        "nan": (printing("speed: 1", "speed: nan"), "not a finite number"),
        "diverged": (printing("loss: 0.5", "loss: NaN", data=loss), "in 'loss: NaN'"),
        "word": (printing("speed: high"), "'high' is not a number"),
        "zero": (printing("speed: 0", derived={"t": {"expr": "1/{throughput}"}}), "by zero"),
        "huge": (printing("speed: 9", derived={"t": {"expr": "9**9**9**9"}}), "no 't'"),
        "unset": ({"cmd": "python3 a.py $NO_SUCH_THING/x"}, "$NO_SUCH_THING, which is not set"),
        "absent": ({"cmd": "no-such-program"}, "cannot start 'no-such-program'"),
        "lost": (printing(location="nowhere"), "does not exist"),
    }
    suite(**{name: entry for name, (entry, _) in cases.items()}, good=printing("speed: 3"))
    outcome = bench("--html", "page.html")
    assert outcome.status == 1
    assert "1 passed, 11 failed." in outcome.out
    assert "\x1b" not in outcome.out + outcome.err
    for name, (_, reason) in cases.items():
        assert reason in results()[name]["reason"]
        assert results()[name]["exitcode"] == 1
    junit = ElementTree.parse("logs/benchmark_results.xml")
    assert (len(junit.findall(".//testcase")), len(junit.findall(".//failure"))) == (12, 11)
    rows = list(csv.DictReader(Path("logs/benchmark_results.csv").read_text().splitlines()))
    assert (rows[-1]["Variant name"], rows[-1]["throughput"]) == ("good", "3.0")
    assert cli("report", "logs/benchmark_results.json", "-o", "again.html").status == 0
    page = Path("page.html").read_text()
    assert page == Path("again.html").read_text()
    assert "&lt;no&gt;" in page
    assert bench("--stop-on-error").status == 1
    assert list(results()) == ["exits"]


def test_diff_judges_each_metric_in_its_own_direction(bench, cli):
    def run(name, *values):
        metrics = ("throughput", "latency", "score", "other")
        data = {metric: {"regexp": f"{metric} (.*)"} for metric in metrics}
        data["score"]["better"] = "lower"
        suite(a=printing(*map("{} {}".format, metrics, values), data=data))
        bench("--json", name)

    def regressed(name):
        outcome = cli("diff", "base.json", name, "--threshold", 5)
        found = re.findall(r"REGRESSED: a: a: (\w+)", outcome.out)
        assert outcome.status == bool(found)
        return found

    run("base.json", 10, 10, 10, 10)
    run("up.json", 20, 20, 20, 20)
    run("down.json", 5, 5, 5, 5)
    run("failed.json", 10, 10, 10)
    assert regressed("base.json") == []
    assert regressed("up.json") == ["latency", "score"]
    assert regressed("down.json") == ["throughput"]
    assert regressed("failed.json") == ["result"]
    newer = Path("up.json").read_text().replace('"format_version": 1', '"format_version": 2')
    Path("up.json").write_text(newer)
    assert "has format version 2" in cli("diff", "base.json", "up.json").err


def test_a_pattern_that_cuts_off_an_exponent_is_reported(bench):
    suite(a=printing("loss: 1.2e-05", data={"loss": {"regexp": r"loss: (\d*\.\d*)"}}))
    assert "cuts the exponent off" in bench().err


def test_commands_get_their_folder_and_variables_but_no_shell(bench):
    Path("base/sub").mkdir(parents=True)
    Path("base/sub/show.py").write_text(
        "import json, os, sys\n"
        "print(json.dumps([sys.executable, os.getcwd(), os.environ['B'], *sys.argv[1:]]))"
    )
    entry = {"cmd": "python3 show.py {x} ; $(ls) * $A '${{A}} b' $$A > out", "location": "sub"}
    suite(**{"../a": entry | {"env": {"A": 1, "B": "{x}"}, "parameters": {"x": "p/../../q"}}})
    assert bench("--cwd", "base").status == 0
    (record,) = results().values()
    log = Path(record["log_paths"]["out"])
    assert log.resolve().parent.parent == Path("logs").resolve()
    assert json.loads(log.read_text()) == [
        sys.executable,
        str(Path("base/sub").resolve()),
        *("{x}", "p/../../q", ";", "$(ls)", "*", "1", "1 b", "$A", ">", "out"),
    ]


def test_throughput_is_over_all_the_processes_of_mpirun(bench):
    Path("mpirun").write_text('#!/bin/sh\nshift 2\nexec "$@"\n')
    Path("mpirun").chmod(0o755)
    entry = printing("speed: 10")
    suite(a=entry | {"cmd": f"./mpirun --np 4 {entry['cmd']}"})
    assert bench().status == 0
    assert results()["a"]["results"]["throughput"] == {"mean": 40}


def hanging():
    """A benchmark whose child leaves the process group, and ignores polite requests."""
    Path("hang.sh").write_text(
        "setsid sh -c 'trap \"\" TERM; echo $$ > pid.tmp; mv pid.tmp pid; exec sleep 100' &\nwait\n"
    )
    return {"cmd": "sh hang.sh"}


def has_ended(pid):
    for _ in range(100):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="uses setsid")
@pytest.mark.parametrize(("own", "given"), [(1, 1000), ("1000s", 1)])
def test_the_smaller_timeout_ends_the_whole_tree(bench, own, given):
    suite(a=hanging() | {"timeout": own})
    assert bench("--timeout", given).status == 1
    assert results()["a"]["reason"] == "stopped at the timeout of 1 s"
    assert has_ended(int(Path("pid").read_text()))


@pytest.mark.skipif(sys.platform != "linux", reason="uses setsid")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_loses_nothing_finished(cli, number):
    suite(a=printing("speed: 2"), b=hanging(), c=printing("speed: 3"))
    words = [sys.executable, "-m", "npucc", "bench", "suite.yml", "--log-dir", "logs"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        while not Path("pid").exists() and run.poll() is None:
            time.sleep(0.05)
        run.send_signal(number)
        out, err = run.communicate(timeout=30)
    assert run.returncode == 128 + number
    assert "1 passed" in out
    assert "Traceback" not in err
    assert list(results()) == ["a"]
    assert has_ended(int(Path("pid").read_text()))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected the names of benchmarks"),
        ("a: 3", "line 1: 'a' is no benchmark"),
        ("a_options: {cmd: x}", "no benchmark to run"),
        ("a_conv: {cmd: x}", "--include-convergence"),
        ("a: {cmnd: x}", "the key 'cmd' is missing"),
        ("format_version: 2\na: {cmd: x}", "format version 2"),
        ("a:\n  cmd: x {n}", "line 2: in 'cmd', '{n}' is not a parameter"),
        ("a:\n  cmd: x {n.__class__}\n  parameters: {n: 1}", "is not a parameter"),
        ("a:\n  cmd: x '", "a quote is left open"),
        ("a: {notebook: x.ipynb}", "runs no notebook"),
        ("a: {cmd: x, timeout: -1}", "'timeout' cannot be"),
        ("a: {cmd: x, parameters: 3}", "'parameters' takes"),
        ("a: {cmd: x, parameters: {n: '1,1'}}", "two variants are named 'a_n_1'"),
        ("a: {cmd: x, parameters: [[n], [1, 2]]}", "2 values for 1 names"),
        ("a: {cmd: x, parameters: {a: &n [0,1,2,3,4,5,6], b: *n, c: *n, d: *n, e: *n}}", "10,000"),
        ("a: {cmd: x, data: {m: {regexp: '(a)(b)'}}}", "it has 2 groups"),
        ("a: {cmd: x, data: {m: {regexp: '('}}}", "not a regular expression"),
        ("a: {cmd: x, data: {m: {regexp: a, reduction_type: p99}}}", "expected 'mean'"),
        ("a: {cmd: x, data: {m: }}", "line 1: expected lines of 'key: value'"),
        ("a: {cmd: x, derived: {m: {expr: '{n}'}}}", "'n' is neither"),
        ("a: {cmd: x, derived: {m: {expr: \"open('f', 'w')\"}}}", "use numbers"),
        ("a: {cmd: x, derived: {m: {expr: '(1).real'}}}", "use numbers"),
    ],
)
def test_a_faulty_suite_is_refused_before_anything_runs(bench, text, message):
    Path("suite.yml").write_text(text)
    outcome = bench()
    assert outcome.status == 2
    assert message in outcome.err
    assert os.listdir() == ["suite.yml"]


def test_unknown_names_and_keys_are_reported(bench):
    suite(alpha=printing("speed: 1", timeot=3))
    assert "Did you mean 'alpha'?" in bench("--benchmark", "alpa").err
    assert "'timeot' has no effect. Did you mean 'timeout'?" in bench().err
