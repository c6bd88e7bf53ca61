import csv
import json
import re
import shutil
from html import unescape
from io import StringIO
from pathlib import Path

import pytest
import torch

import npucc
from npucc.tools.cli import main
from npucc.tools.reports.plots import Marker
from npucc.tools.reports.report import Report
from npucc.tools.studies.saved import kind_of
from npucc.tools.studies.sweep.page import pareto_front

SCRIPT, FORMULA = "</script><script>alert(1)</script>", "=cmd()"
KINDS = ("run", "layers only", "colocate", "sweep", "ddp")


def page(data):
    return Report(data, kind_of(data)).to_html()


@pytest.fixture(scope="module")
def program():
    model = torch.nn.Sequential()
    model.add_module(SCRIPT, torch.nn.Linear(64, 32))
    model.add_module("plain", torch.nn.Linear(32, 512))
    model.add_module(FORMULA, torch.nn.Linear(512, 2))
    return npucc.compile(model, (torch.ones(300, 64),), "edge", weights=False, optimize=0)


@pytest.fixture(scope="module")
def shared(program):
    tenants = [{"name": n, "model": program, "cores": [c]} for c, n in enumerate((SCRIPT, FORMULA))]
    return npucc.colocate({"tenants": tenants}, "edge", {"cores": 2}, timeline=True)


@pytest.fixture(scope="module")
def reports(program, shared, tmp_path_factory):
    path = tmp_path_factory.mktemp("sweep") / "r.json"
    varied = ["--vary=array.rows=0,8,32,64", "--vary=dram.channels=1,4"]
    assert main(["sweep", "gemm:128x128x128", "-cedge", "-j1", *varied, f"--json={path}"]) == 0
    sweep = json.loads(path.read_text())
    sweep["rows"][0]["reason"] = SCRIPT
    rows = [
        {"ranks": list(range(ranks)), "measurements": [0.1 + 0.004 * n] * ranks}
        for n, ranks in enumerate((1, 1, 2, 4, 8, 16))
    ]
    ddp = {"benchmark_results": [{"model": SCRIPT, "batch_size": 32, "result": rows}]}
    run, plain = (npucc.simulate(program, what_if=on, timeline=on) for on in (True, False))
    every = run.to_dict(), plain.to_dict(), shared.to_dict(), sweep, ddp | {"bucket_size": 25}
    return dict(zip(KINDS, every, strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_report_gives_a_page_in_which_names_stay_text(cli, reports, kind):
    Path("r.json").write_text(json.dumps(reports[kind]))
    assert cli("report", "r.json", "-o", "r.html").status == 0
    text = Path("r.html").read_text(encoding="utf-8")
    assert text == page(reports[kind])
    assert "<script>alert" not in text and SCRIPT in unescape(text)
    assert not re.search(r"https?:|\bsrc=|url\(", text)


def test_no_cell_is_a_formula(program, shared):
    for report, column in ((npucc.simulate(program), "name"), (shared, "tenant")):
        names = {row[column] for row in csv.DictReader(StringIO(report.to_csv()))}
        assert {SCRIPT, f"'{FORMULA}"} <= names and FORMULA not in names


def test_a_notebook_gets_the_page_in_a_frame(program):
    report = npucc.simulate(program)
    (inner,) = re.findall(r'^<iframe [^>]*srcdoc="([^"]*)"', report._repr_html_())
    assert unescape(inner) == report.to_html()


def test_commands_write_pages_and_layers(cli, program):
    program.save("m.npu")
    assert cli("sim", "m.npu", "--html=a.html", "--json=r.json", "--csv=r.csv").status == 0
    assert cli("report", "r.json", "-o", "-").out == Path("a.html").read_text(encoding="utf-8")
    cycles = [int(row["cycles"]) for row in csv.DictReader(StringIO(Path("r.csv").read_text()))]
    assert sum(cycles) == json.loads(Path("r.json").read_text())["cycles"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "is not JSON"),
        ("[]", "is no report"),
        ('{"kind": "dram"}', "no report of a kind"),
        ('{"kind": "run", "format_version": 2}', "format version 2"),
        ('{"kind": "run"}', "has no field"),
    ],
)
def test_bad_reports(cli, text, words):
    Path("r.json").write_text(text)
    result = cli("report", "r.json", "-o", "r.html")
    assert result.status == 2 and words in result.err and not Path("r.html").exists()


def test_the_pareto_front():
    points = [Marker(*each) for each in ((3, 1), (1, 5), (2, 5), (2, 3), (4, 2), (1, 6))]
    assert [point[:2] for point in pareto_front(points)] == [(1, 5), (2, 3), (3, 1)]


def test_the_manual_names_every_field_of_a_run_report(reports):
    manual = (Path(__file__).parents[3] / "docs" / "reference/reports.md").read_text(
        encoding="utf-8"
    )
    manual = manual.partition("## The JSON report")[2]
    named = {word for code in re.findall("`([^`]+)`", manual) for word in re.findall(r"\w+", code)}

    def keys(value):
        if isinstance(value, list):
            return set().union(*map(keys, value))
        if not isinstance(value, dict):
            return set()
        inner = (v for k, v in value.items() if k not in ("config", "options", "set", "macs"))
        return set(value).union(*map(keys, inner))

    assert keys(reports["run"]) - named == set()


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=quiet)


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("kind", KINDS)
def test_in_a_browser(browser, reports, tmp_path, kind, scheme):
    (path := tmp_path / "r.html").write_text(page(reports[kind]), encoding="utf-8")
    tab, trouble, requests = browser.new_page(color_scheme=scheme), [], []
    for event in ("console", "pageerror", "dialog"):
        tab.on(event, lambda what: trouble.append(what))
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto(path.as_uri())
    assert SCRIPT in tab.inner_text("main")
    red = int(re.findall(r"\d+", tab.evaluate("getComputedStyle(document.body).color"))[0])
    assert (red > 128) == (scheme == "dark")

    table = tab.locator("table").last
    for descending in (True, False):
        table.locator("th:nth-child(5)").click()
        cells = table.locator("td:nth-child(5)[data-number]")
        numbers = cells.evaluate_all("cells => cells.map(cell => +cell.dataset.number)")
        assert len(set(numbers)) > 1 and numbers == sorted(numbers, reverse=descending)

    if kind not in ("sweep", "ddp"):
        check_zooming(tab, tab.locator(".timeline-part"), reports[kind]["cycles"])
    with tab.expect_download() as saved:
        tab.get_by_text("Save SVG").last.click()
    assert Path(saved.value.path()).read_text(encoding="utf-8").startswith("<svg xmlns")
    assert (trouble, requests) == ([], [path.as_uri()])
    tab.close()


def check_zooming(tab, timeline, cycles):
    def view():
        return tuple(float(timeline.get_attribute(f"data-{name}")) for name in ("from", "span"))

    whole = timeline.locator("svg").inner_html()
    timeline.get_by_text("Zoom in").click()
    assert view() == (cycles / 4, cycles / 2) and timeline.locator("svg").inner_html() != whole
    box = timeline.locator("svg").bounding_box()
    tab.mouse.move(box["x"] + 400, box["y"] + 50)
    tab.mouse.down()
    tab.mouse.move(box["x"] + 300, box["y"] + 50)
    tab.mouse.up()
    assert view()[0] > cycles / 4
    timeline.get_by_text("All", exact=True).click()
    assert view() == (0, cycles)
