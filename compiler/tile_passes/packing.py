"""Weights laid out tile by tile, in the order in which `Window.packed_load` finds them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from npucc.compiler.scheduling.structure import Structure
from npucc.ir.box import Box
from npucc.ir.evaluate import view_array
from npucc.ir.graph import LazyArray
from npucc.ir.schedule import Schedule
from npucc.ir.view import Value, View


class Packer:
    def __init__(self, constants: Mapping[Value, LazyArray]) -> None:
        self.constants = dict(constants)  # and their packed forms
        self._forms: dict[Value, dict[object, Value]] = defaultdict(dict)

    def pack(
        self, structure: Structure, schedule: Schedule, values: Mapping[Value, Value]
    ) -> dict[Value, Value]:
        """Return the packed form of each constant that the schedule wants packed.

        `structure` may be that of an equal kernel, whose values `values` maps to this one's.
        """
        tiles, packed = structure.extents | dict(schedule.tiles), {}
        for load in (structure.numbered_loads[number] for number in schedule.packed):
            box = replace(load, value=values[load.value])
            forms = self._forms[box.value]
            layout = (box.offset, *((a.limit, a.stride, a.size(tiles)) for a in box.axes))
            if layout not in forms:
                name = f"{box.value.name}.packed{len(forms) or ''}"
                forms[layout], data = _packed(name, box, tiles, self.constants[box.value])
                self.constants[forms[layout]] = data
            packed[box.value] = forms[layout]
        return packed


def _packed(
    name: str, box: Box, tiles: Mapping[str, int], data: LazyArray
) -> tuple[Value, LazyArray]:
    """Return a constant with the axes (tile numbers..., places in a tile...).

    Ragged tiles are padded.
    """
    extents, sizes = [axis.limit for axis in box.axes], [axis.size(tiles) for axis in box.axes]
    counts = [-(-extent // size) for extent, size in zip(extents, sizes, strict=True)]
    packed = replace(box.value, name=name, shape=(*counts, *sizes))
    if data is None:
        return packed, None

    def load() -> np.ndarray:
        view = View(box.value, box.offset, tuple(extents), tuple(axis.stride for axis in box.axes))
        array = view_array(view, {box.value: data()})
        padding = [
            (0, n * size - extent) for n, size, extent in zip(counts, sizes, extents, strict=True)
        ]
        array = np.pad(array, padding) if any(after for _, after in padding) else array
        split = array.reshape([each for pair in zip(counts, sizes, strict=True) for each in pair])
        return split.transpose([*range(0, split.ndim, 2), *range(1, split.ndim, 2)])

    return packed, load
