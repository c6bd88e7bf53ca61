"""The public Python names and command flags. `interface.txt` may gain lines, and never loses one.

Add the new ones with: python -m tests.released.test_interface
"""

import inspect
from pathlib import Path

import click

import npucc
from npucc.tools.cli import npucc as commands
from npucc.tools.cli.reference import commands_page

PINNED = Path(__file__).with_name("interface.txt")
DOCS = Path(__file__).parents[2] / "docs"
MEMBERS = {
    "Program": ("run", "with_argument", "save", "read_state", "write_state", "reset_state"),
    "Report": ("cycles", "seconds", "to_dict", "to_json", "to_csv", "to_html"),
    "Trainer": ("__init__", "step", "lr", "read_back"),
}


def python_names():
    for name in npucc.__all__:
        value = getattr(npucc, name)
        yield from described(f"npucc.{name}", value)
        for member in MEMBERS.get(name, ()):
            yield from described(f"npucc.{name}.{member}", getattr(value, member))


def described(name, value):
    yield name
    if inspect.isfunction(value):
        for position, each in enumerate(inspect.signature(value).parameters.values()):
            place = f"{position}: " if each.kind is each.POSITIONAL_OR_KEYWORD else ""
            if each.name != "self":
                yield f"{name}({place}{each.replace(annotation=each.empty)})"


def flags():
    for name, command in commands.commands.items():
        yield f"npucc {name}"
        for each in command.params:
            is_option = isinstance(each, click.Option)
            values = " VALUE" * each.nargs if is_option and not each.is_flag else ""
            for flag in (*each.opts, *each.secondary_opts) if is_option else ["ARGUMENT"]:
                yield f"npucc {name} {flag}{values}"
                for choice in getattr(each.type, "choices", ()):
                    yield f"npucc {name} {flag} {choice}"


def current():
    return {*python_names(), *flags()}


def pinned():
    return set(PINNED.read_text().splitlines())


def test_all_that_was_promised_is_there():
    assert not pinned() - current()


def test_all_that_is_there_is_promised():
    assert not current() - pinned(), "Run: python -m tests.released.test_interface"


def test_the_manual_names_every_python_call():
    page = (DOCS / "reference/python.md").read_text()
    names = [f"npucc.{name}" for name in npucc.__all__]
    names += [f".{member}" for each in MEMBERS.values() for member in each if member != "__init__"]
    assert [name for name in names if name not in page] == []


def test_the_manual_has_the_current_commands():
    advice = "Run: python -m npucc.tools.cli.reference docs/reference/commands.md"
    assert (DOCS / "reference/commands.md").read_text() == commands_page(), advice


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | current())))
