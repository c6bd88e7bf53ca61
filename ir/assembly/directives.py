"""Directives: everything in a binary but its code.

A tensor without an address is placed here, and is live throughout.
"""

from collections import defaultdict
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pydantic

from npucc.configs.load import load_config
from npucc.configs.schema import Config
from npucc.errors import Error, version_fault
from npucc.ir import scalar, version1
from npucc.ir.affine import Affine
from npucc.ir.assembly.syntax import Node, kind
from npucc.ir.assembly.values import ValueReader
from npucc.ir.binary import Binary, check_fits_dram
from npucc.ir.dtypes import DType
from npucc.ir.isa import MAX_ARGUMENT
from npucc.ir.manifest import FORMAT_VERSION, Allocation, Argument, Entry, Layer, Manifest, Tensor
from npucc.ir.space import Space
from npucc.ir.text.source import SourceError
from npucc.ir.tile import SCRATCHPAD_ALIGNMENT_BYTES
from npucc.ir.verify_manifest import manifest_faults
from npucc.ir.view import row_major_strides
from npucc.version import VERSION

Record = TypeVar("Record", bound=pydantic.BaseModel)

_ALIGNMENT_BYTES = 256
_PORTS = {".input": "inputs", ".output": "outputs", ".state": "state"}
_OWN_DIRECTIVES = (
    "format_version",
    "config",
    "inputs",
    "outputs",
    "state",
    "arguments",
    "entries",
    "allocations",
    "layers",
)


class Directives:
    """Reads them kind by kind, so their order matters only among those of one kind."""

    def __init__(
        self,
        reader: ValueReader,
        statements: list[Node],
        labels: Mapping[str, int],
        overrides: Mapping[str, Any],
    ) -> None:
        self._reader, self._labels, self._overrides = reader, labels, overrides
        self._is_version1 = True  # as a file without .version is
        self._config: Config | None = None
        self._manifest: dict[str, Node] = {}
        self._lists: dict[str, list[Any]] = defaultdict(list)
        self._ends = dict.fromkeys(Space, 0)
        self._tile_bytes = 0
        self._statements = statements
        self.constants = bytearray()

    def read(self) -> Manifest:
        handlers = {
            ".version": self._version,
            ".config": self._chip,
            ".manifest": self._plain_fields,
            ".define": self._define,
            ".layer": self._layer,
            ".constant": self._constant,
            ".allocation": self._allocation,
            ".input": self._port,
            ".output": self._port,
            ".state": self._port,
            ".tile": self._tile,
            ".argument": self._argument,
            ".entry": self._entry,
        }
        for statement in self._statements:
            if (name := statement.children[0].lower()) not in handlers:
                raise self._reader.unknown(statement, "directive", name, list(handlers))
        for name, handler in handlers.items():
            for statement in self._statements:
                try:
                    if statement.children[0].lower() == name:
                        handler(statement)
                except pydantic.ValidationError as error:
                    first = error.errors()[0]
                    cause = f"{first['loc'][0]}: {first['msg'].lower()}"
                    raise self._reader.error(statement, cause) from error
        if self._config is None:
            raise self._reader.source.error(0, "name the chip, as in: .config edge")
        return self._finished(self._config)

    def _finished(self, config: Config) -> Manifest:
        known = {
            "npucc_version": VERSION,
            "origin": {"model": Path(self._reader.source.name).name},
            "config": config.to_dict(derived=False),
            "constant_bytes": len(self.constants),
            "dram_bytes": self._ends[Space.DRAM],
            "scratchpad_bytes": self._tile_bytes,
            "shared_bytes": self._ends[Space.SHARED],
            **{name: entries for name, entries in self._lists.items() if entries},
        }
        data = known | self._data(self._manifest)
        try:
            data = version1.upgrade_manifest(data) if self._is_version1 else data
        except (ValueError, Error) as error:
            raise self._reader.error(self._statements[0], str(error)) from error
        manifest = self._validated(Manifest, self._statements[0], self._manifest, data)
        for cause in manifest_faults(manifest, config):
            raise self._reader.error(self._statements[0], cause)
        try:
            check_fits_dram(Binary(manifest, ()).chip_dram_bytes, config)
        except Error as error:
            raise self._reader.error(self._statements[0], str(error)) from error
        return manifest

    def _version(self, statement: Node) -> None:
        (node,) = self._exactly(statement, "number")
        if fault := version_fault(self._reader.integer(node), FORMAT_VERSION):
            raise self._reader.error(node, f"it {fault}")
        self._is_version1 = self._reader.integer(node) == 1

    def _fields(self, statement: Node, model: type[Record]) -> dict[str, Node]:
        """Read a directive's values, by the names that the record has in this file's version."""
        own = _OWN_DIRECTIVES if model is Manifest else ()
        names = [name for name in model.model_fields if name not in own]
        if self._is_version1:
            names = version1.field_names(model, names)
        return self._reader.arguments(statement, names)

    def _data(self, given: Mapping[str, Node]) -> dict[str, Any]:
        return {name: self._reader.data(node) for name, node in given.items()}

    def _argument(self, statement: Node) -> None:
        self._require_version2(statement)
        given = self._fields(statement, Argument)
        self._lists["arguments"].append(self._validated(Argument, statement, given, {}))

    def _entry(self, statement: Node) -> None:
        self._require_version2(statement)
        name, label = self._exactly(statement, "name", "label")
        if (word := self._reader.name(label)) not in self._labels:
            raise self._reader.unknown(label, "label", word, list(self._labels))
        self._lists["entries"].append(Entry(name=self._reader.name(name), pc=self._labels[word]))

    def _require_version2(self, statement: Node) -> None:
        if self._is_version1:
            raise self._reader.error(statement, f"{statement.children[0]} needs '.version 2'")

    def _chip(self, statement: Node) -> None:
        reader, arguments = self._reader, statement.children[1:]
        if self._config:
            raise reader.error(statement, "the chip is named twice")
        try:
            if arguments and kind(arguments[0]) != "keyed":
                name = reader.name(arguments[0])
                beside = Path(reader.source.name).parent / name
                keys = reader.mapping(arguments[1:]) | dict(self._overrides)
                self._config = load_config(
                    beside if name.endswith((".yaml", ".yml")) else name, keys
                )
            else:
                self._config = load_config(reader.mapping(arguments), self._overrides)
        except SourceError:
            raise
        except Error as error:
            raise reader.error(statement, str(error)) from error

    def _plain_fields(self, statement: Node) -> None:
        self._manifest |= self._fields(statement, Manifest)
        if "constant_bytes" in self._manifest:
            self._ends[Space.DRAM] = self._size(self._manifest["constant_bytes"])

    def _define(self, statement: Node) -> None:
        name, value = self._exactly(statement, "name", "value")
        self._new_symbol(name, self._reader.affine(value))

    def _tile(self, statement: Node) -> None:
        name, size = self._exactly(statement, "name", "size_bytes")
        address = self._tile_bytes + -self._tile_bytes % SCRATCHPAD_ALIGNMENT_BYTES
        self._new_symbol(name, Affine(address))
        self._tile_bytes = address + self._size(size)
        if self._config and self._tile_bytes > (capacity := self._config.scratchpad.size_bytes):
            cause = f"the tiles need {self._tile_bytes:,} bytes and the scratchpad has {capacity:,}"
            raise self._reader.error(size, cause)

    def _layer(self, statement: Node) -> None:
        given = version1.upgrade_layer(self._fields(statement, Layer))
        self._lists["layers"].append(self._validated(Layer, statement, given, {}).model_dump())

    def _constant(self, statement: Node) -> None:
        reader = self._reader
        if "constant_bytes" in self._manifest:
            raise reader.error(statement, ".constant cannot add to a compiled program's weights")
        name, dtype_node, values = self._exactly(statement, "name", "dtype", "values")
        dtype = reader.enum(dtype_node, DType)
        literals = [reader.literal(item, dtype) for item in reader.items(values)]
        data = np.array([scalar.from_literal(each, dtype) for each in literals], dtype.numpy)
        address = self._place(name, data.nbytes)
        self.constants += bytes(address - len(self.constants))
        self.constants += data.tobytes()

    def _allocation(self, statement: Node) -> None:
        reader = self._reader
        given = reader.arguments(statement, list(Allocation.model_fields))
        space = reader.enum(given.pop("space"), Space) if "space" in given else Space.DRAM
        known = {"space": space, "address": self._next_address(space)}
        known |= {key: n for key, n in self._whole_life().items() if key not in given}
        sizes = {
            key: self._size(given.pop(key)) for key in ("address", "size_bytes") if key in given
        }
        allocation = self._validated(Allocation, statement, given, known | sizes)
        if "address" in sizes:
            reader.symbols.setdefault(allocation.name, Affine(allocation.address))
        else:
            self._new_symbol(given["name"], Affine(allocation.address))
        self._add(allocation)

    def _port(self, statement: Node) -> None:
        reader = self._reader
        given = self._fields(statement, Tensor)
        for needed in ("name", "dtype", "shape"):
            if needed not in given:
                raise reader.error(statement, f"{statement.children[0]} needs '{needed}'")
        dtype, shape = reader.enum(given["dtype"], DType), self._sizes(given["shape"])
        strides = self._sizes(given["strides"]) if "strides" in given else row_major_strides(shape)
        if len(strides) != len(shape):
            raise reader.error(given["strides"], "there must be one stride for each axis")
        name, ports = reader.name(given["name"]), self._lists[_PORTS[statement.children[0].lower()]]
        if any(port["name"] == name for port in ports):
            raise reader.error(given["name"], f"{name!r} is defined twice")
        if "address" in given:
            address = self._size(given["address"])
            reader.symbols.setdefault(name, Affine(address))
        else:
            address = self._place(given["name"], prod(shape) * dtype.size_bytes)
        carried = given.pop("argument", None)  # only version 1 has it here
        argument = None if carried is None else self._size(carried)
        if carried is not None and not (
            dtype is DType.I64 and prod(shape) == 1 and (argument or 0) <= MAX_ARGUMENT
        ):
            raise reader.error(carried, "the launch argument is one i64, below 2^31")
        updates = reader.name(given["updates"]) if "updates" in given else ""
        known = {"name": name, "dtype": dtype, "shape": shape, "strides": strides}
        known |= {"address": address, "updates": updates}
        tensor = self._validated(Tensor, statement, given, known)
        ports.append(tensor.model_dump() | ({} if argument is None else {"argument": argument}))
        self._ends[Space.DRAM] = max(self._ends[Space.DRAM], address + tensor.size_bytes)

    def _place(self, name: Node, size_bytes: int) -> int:
        address = self._next_address(Space.DRAM)
        self._new_symbol(name, Affine(address))
        where = {"name": self._reader.name(name), "address": address, "size_bytes": size_bytes}
        self._add(Allocation.model_validate(where | self._whole_life()))
        return address

    def _next_address(self, space: Space) -> int:
        return self._ends[space] + -self._ends[space] % _ALIGNMENT_BYTES

    def _add(self, allocation: Allocation) -> None:
        self._lists["allocations"].append(allocation)
        end = allocation.address + allocation.size_bytes
        self._ends[allocation.space] = max(self._ends[allocation.space], end)
        if allocation.space is Space.SCRATCHPADS and self._config and allocation.size_bytes:
            capacity_bytes = self._config.scratchpad.size_bytes
            self._tile_bytes = max(self._tile_bytes, (end - 1) % capacity_bytes + 1)

    def _whole_life(self) -> dict[str, Any]:
        return {"first_layer": -1, "last_layer": max(len(self._lists["layers"]), 1)}

    def _new_symbol(self, node: Node, value: Affine) -> None:
        name = self._reader.name(node)
        if name in self._reader.symbols:
            raise self._reader.error(node, f"{name!r} is already a register or a symbol")
        self._reader.symbols[name] = value

    def _size(self, node: Node) -> int:
        if (size := self._reader.integer(node)) < 0:
            raise self._reader.error(node, "this cannot be negative")
        return size

    def _sizes(self, node: Node) -> tuple[int, ...]:
        return tuple(map(self._size, self._reader.items(node)))

    def _exactly(self, statement: Node, *names: str) -> list[Node]:
        given = self._reader.arguments(statement, names)
        if len(given) < len(names):
            raise self._reader.error(statement, f"{statement.children[0]} takes {', '.join(names)}")
        return [given[name] for name in names]

    def _validated(
        self, model: type[Record], statement: Node, given: Mapping[str, Node], known: dict[str, Any]
    ) -> Record:
        """Make a record of the `known` values, and of the other ones that are `given`."""
        unread = {
            n: node for n, node in given.items() if n in model.model_fields and n not in known
        }
        data = self._data(unread) | known
        try:
            return model.model_validate(data)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            cause = f"'{name}': {first['msg'].lower()}"
            raise self._reader.error(given.get(name, statement), cause) from error
