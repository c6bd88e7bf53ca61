"""A binary as text that assembles back to the same code and manifest."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from npucc.ir import isa
from npucc.ir.assembly.instructions import spell_fields
from npucc.ir.assembly.syntax import spell_data, spell_name
from npucc.ir.binary import Binary
from npucc.ir.manifest import Entry, Manifest

# The manifest's lists, with the directive that gives one entry.
LISTS = {
    "inputs": ".input",
    "outputs": ".output",
    "state": ".state",
    "arguments": ".argument",
    "allocations": ".allocation",
    "layers": ".layer",
}

_WIDTH = 100
_CALLERS_SHOWN = 4


def disassemble(binary: Binary, layers: Collection[int] | None = None) -> str:
    """Spell the whole program; or, for reading only, the code that the numbered `layers` run."""
    listing = _Listing(binary)
    parts = [listing.lines(layers)]
    if layers is None:
        parts[:0] = [_directives(binary.manifest, listing.labels)]
    return "".join(f"{line}\n" for part in parts for line in part)


def _directives(manifest: Manifest, labels: Mapping[int, str]) -> Iterator[str]:
    data = manifest.model_dump(mode="json", exclude_defaults=True)
    data.pop("format_version", None)
    yield f".version {manifest.format_version}"
    yield from _wrapped(".config ", _pairs(data.pop("config")))
    lists = {directive: data.pop(name, []) for name, directive in LISTS.items()}
    data.pop("entries", None)
    yield from _wrapped(".manifest ", _pairs(data))
    for entry in _stated_entries(manifest):
        yield f".entry {spell_name(entry.name)}, {labels[entry.pc]}"
    for directive, records in lists.items():
        yield from [""] * bool(records)
        for record in records:
            yield from _wrapped(f"{directive} ", [spell_name(record.pop("name")), *_pairs(record)])
    yield ""


def _stated_entries(manifest: Manifest) -> tuple[Entry, ...]:
    return () if manifest.entries == Manifest.model_fields["entries"].default else manifest.entries


def _pairs(data: dict[str, Any]) -> list[str]:
    return [f"{spell_name(key)}={spell_data(value)}" for key, value in data.items()]


def _wrapped(head: str, entries: Sequence[str], comment: str = "") -> Iterator[str]:
    line, indent = head, " " * len(head)
    for number, entry in enumerate(entries):
        if number and len(line) + len(entry) >= _WIDTH:
            yield line.rstrip()
            line = indent
        line += entry + (", " if number < len(entries) - 1 else "")
    yield f"{line.rstrip():<40}  ; {_printable(comment)}" if comment else line.rstrip()


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


class _Listing:
    def __init__(self, binary: Binary) -> None:
        self._code, self._manifest = binary.code, binary.manifest
        self._addresses = {each.name: each.address for each in binary.manifest.allocations}
        self._callers: dict[int, set[int]] = defaultdict(set)  # the layers, by entry point
        self._layers_at: list[set[int]] = []
        targets = {each.target for each in self._code if isinstance(each, isa.Call)}
        layers = {0}
        for pc, instruction in enumerate(self._code):
            if isinstance(instruction, isa.Layer):
                layers = {instruction.number}
            elif pc in targets and pc:
                layers = self._callers[pc]
            if isinstance(instruction, isa.Call):
                self._callers[instruction.target] |= layers
            self._layers_at.append(layers)
        self.labels = {pc: self._label(n, pc) for n, pc in enumerate(sorted(targets))}
        self._first_function = min(targets, default=0)
        for number, entry in enumerate(_stated_entries(binary.manifest)):
            self.labels.setdefault(entry.pc, f"entry{number}")

    def lines(self, wanted: Collection[int] | None) -> Iterator[str]:
        depth = 0
        for pc, instruction in enumerate(self._code):
            depth -= isinstance(instruction, isa.End)
            if wanted is None or not self._layers_at[pc].isdisjoint(wanted):
                if pc in self.labels:
                    yield ""
                    yield from _wrapped(f"{self.labels[pc]}:", [], self._called_by(pc))
                head = f"{pc:>6}:  {'  ' * depth}{type(instruction).__name__.lower()} "
                yield from _wrapped(head, spell_fields(instruction, self.labels), self._note(pc))
            depth += isinstance(instruction, isa.Loop)

    def _label(self, number: int, pc: int) -> str:
        operators = self._manifest.layers[min(self._callers[pc], default=0)].operators
        stem = "".join(operators[:1]) or "kernel"
        return f"{re.sub('[^A-Za-z0-9_]|^[0-9]', '_', stem)}_{number}"

    def _called_by(self, pc: int) -> str:
        names = [self._manifest.layers[number].name for number in sorted(self._callers[pc])]
        more = len(names) - _CALLERS_SHOWN
        return ", ".join(names[:_CALLERS_SHOWN]) + (f" and {more} more" if more > 0 else "")

    def _note(self, pc: int) -> str:
        match self._code[pc]:
            case isa.Layer(number):
                layer = self._manifest.layers[number]
                return layer.name + (f" ({', '.join(layer.operators)})" if layer.operators else "")
            case isa.Set(left=left) if not left.terms and self._is_launching(pc):
                tensors = self._manifest.layers[min(self._layers_at[pc])].tensors
                return ", ".join(
                    f"{label} is {name}"
                    for label, name in tensors.items()
                    if self._addresses.get(name) == left.constant
                )
        return ""

    def _is_launching(self, pc: int) -> bool:
        return pc < self._first_function
