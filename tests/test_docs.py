"""Runs the commands of every page of the manual, in order, in a folder that holds only `examples`.

- In a `console` block, each `$ ` line is a command, with `|` and `>` as in a shell. It must succeed
  unless the lines below it show an error.
- Those lines must all be in its output, in order. `...` stands for any text within a line, and
  lines that are not shown are skipped.
- A block with `title="NAME"` is first written to the file NAME.
- A page with `<!-- long -->` goes in the long suite. Blocks of any other kind are not run.
"""

import io
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest

from npucc.compiler.frontend.ops import LOWERINGS

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(\w+)(?: title=\"([^\"]+)\")?\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PATHS = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
TEXTS = {path: path.read_text(encoding="utf-8") for path in PATHS}
PAGES = [
    pytest.param(text, id=path.stem, marks=[pytest.mark.long] * ("<!-- long -->" in text))
    for path, text in TEXTS.items()
    if "```console\n" in text
]


@pytest.fixture
def shell(cli, capsys, monkeypatch):
    """Runs a command line; `npucc` and `python` run in this process, to import torch only once."""

    def program(words, given):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(given.encode())))
        if words[0] == "npucc":
            result = cli(*words[1:])
            return result.status, result.out, result.err
        if words[0] == "python":
            monkeypatch.setattr(sys, "argv", words[1:])
            runpy.run_path(words[1], run_name="__main__")
            return 0, *capsys.readouterr()
        done = subprocess.run(words, input=given, capture_output=True, encoding="utf-8")
        return done.returncode, done.stdout, done.stderr

    def run(line):
        words, target, out, messages = shlex.split(line), None, "", ""
        if ">" in words:
            *words, _, target = words
        for stage in (list(group) for is_pipe, group in groupby(words, "|".__eq__) if not is_pipe):
            status, out, err = program(stage, out)
            messages += err
            if status:
                return status, messages + out
        if target:
            Path(target).write_text(out, encoding="utf-8")
        return 0, messages + ("" if target else out)

    lowerings = dict(LOWERINGS)  # a page may register some
    yield run
    LOWERINGS.clear()
    LOWERINGS.update(lowerings)


def first_missing(shown, output):
    lines = (" ".join(line.split()) for line in output.splitlines())
    for wanted in (" ".join(line.split()) for line in shown if line.strip() not in ("", "...")):
        pattern = ".*".join(re.escape(part.strip()) for part in wanted.split("..."))
        if not any(re.fullmatch(pattern, line) for line in lines):
            return wanted
    return None


@pytest.mark.parametrize("text", PAGES)
def test_commands(text, shell):
    shutil.copytree(ROOT / "examples", "examples")
    for language, title, block in BLOCK.findall(text):
        if title:
            Path(title).write_text(block, encoding="utf-8")
        elif language == "console":
            for entry in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
                command, *shown = entry.splitlines()
                status, output = shell(command)
                shows_error = any(re.search(r"error:|FAILED|has .* hazard", s) for s in shown)
                assert bool(status) == shows_error, f"$ {command}\n{output}"
                assert first_missing(shown, output) is None, f"$ {command}\n{output}"


def test_shown_lines_must_come_in_order():
    assert first_missing(["a ... c", "...", "e"], "a b c\nd\ne") is None
    assert first_missing(["e", "a ... c"], "a b c\nd\ne") == "a ... c"


def anchors(text):
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_every_page_is_in_the_readme():
    broken = []
    for path, text in TEXTS.items():
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", text)):
            file, _, anchor = link.partition("#")
            target = (path.parent / file).resolve() if file else path
            if not target.exists() or (anchor and anchor not in anchors(TEXTS[target])):
                broken.append(f"{path.name}: {link}")
    assert broken == []
    readme = TEXTS[ROOT / "README.md"]
    assert [path.name for path in PATHS if path.name not in readme] == ["README.md"]
