"""Weights as codes, scales and positions, and the op that expands them on chip."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import gcd, prod
from typing import Any

import numpy as np

from npucc.compiler.formats.choice import WHOLE_ROW, Codes, Storage
from npucc.compiler.formats.sides import Side, add
from npucc.compiler.frontend.builder import Builder, at
from npucc.compiler.frontend.scalars import Scalar, apply, select
from npucc.errors import Error
from npucc.ir import minifloats
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.evaluate import view_array
from npucc.ir.formats import Element, Encoding, Format
from npucc.ir.graph import Access, LazyArray
from npucc.ir.scalar import OPERATIONS
from npucc.ir.view import View

SMALLEST_SCALE = 2.0**-60  # stands in where all elements are zero
_LEAST_GROUP = 16
_ROW, _BLOCK, _WORD, _GROUP, _PLACE = "row", "block", "word", "group", "place"
_WORDS = (DType.I8, DType.I16, DType.I32)


def rounded(x: np.ndarray, element: Element) -> np.ndarray:
    rounding = OPERATIONS[element.rounding].function
    assert rounding is not None
    return np.clip(rounding(x), -element.largest, element.largest)


def block_of(length: int, storage: Storage | None, among: int = 1) -> int:
    """Give the elements of a sum of this length that share a scale: whole groups of `among`."""
    most = (storage.block or storage.format.block) if storage else 0
    if most in (0, WHOLE_ROW) or length <= most:
        return length + -length % among
    if storage and not storage.block and storage.format.scale_dtype is None:
        fitting = (n for n in range(most, _LEAST_GROUP - 1, -max(among, 2)) if length % n == 0)
        return next(fitting, most)
    return most


@dataclass(frozen=True)
class Layout:
    """How a weight's longest summed loop is cut: into blocks, words, groups and places.

    A block has a scale. A group stores `kept` of its `among` places, and a word of positions says
    which, for some groups. Without sparsity, a group is the one or two codes of a byte.
    """

    storage: Storage | None
    sparsity: tuple[int, ...]
    length: int  # with padding
    block: int

    @property
    def element(self) -> Element | None:
        return self.storage.format.element if self.storage else None

    @property
    def has_nibbles(self) -> bool:
        count = self.sparsity[0] if self.sparsity else self.block
        return bool(self.element and self.element.bits == 4 and count % 2 == 0)

    @property
    def position_bits(self) -> int:
        return (self.sparsity[1] - 1).bit_length()

    @property
    def loops(self) -> dict[str, int]:
        among, groups = 1 + self.has_nibbles, 1
        if self.sparsity:
            kept, among = self.sparsity
            groups = gcd(max(8 // (kept * self.position_bits), 1), self.block // among)
        words = self.block // (groups * among)
        return {_BLOCK: self.length // self.block, _WORD: words, _GROUP: groups, _PLACE: among}


@dataclass(frozen=True)
class Weight:
    """The constants of an encoded weight. Their first axes are `outer`, and then the layout's."""

    layout: Layout
    outer: tuple[str, ...]
    parts: Mapping[str, View]  # codes, and those of scales, zeros, factor and positions that it has


def encode_weight(
    b: Builder,
    side: Side,
    along: str,
    layout: Layout,
    load: LazyArray,
    given: Callable[[], Codes] | None = None,
) -> Weight:
    """Add the constants of a weight. `given` has its codes, if it came with them."""
    view, lookup, storage = side.source.view, side.source.lookup, layout.storage
    axes = {x: (n, s) for x, n, s in zip(side.loops, view.shape, view.strides, strict=True) if s}
    axes = {_ROW: (lookup.limit, lookup.stride)} | axes if lookup else axes
    outer = tuple(sorted(axes.keys() - {along}, key=lambda x: (x in side.summed, [*axes].index(x))))
    matrix = View(view.value, view.offset, *zip(*(axes[x] for x in (*outer, along)), strict=True))
    summed = tuple(n for n, x in enumerate(outer) if x in side.summed)
    is_by_output = bool(storage and not (storage.block or storage.format.block))

    def blocks(array: np.ndarray, mode: Any = "constant") -> np.ndarray:
        rows = view_array(matrix, {view.value: array}).astype(np.float32)
        rows = np.pad(rows, [(0, 0)] * len(outer) + [(0, layout.length - rows.shape[-1])], mode)
        return rows.reshape(*rows.shape[:-1], -1, layout.block)

    @cache
    def arrays() -> dict[str, np.ndarray]:
        assert load is not None
        values, found = blocks(load()), {}
        if given:
            found = _as_given(given(), blocks, values, view)
        if layout.sparsity:
            values, order = _pruned(values, *layout.sparsity)
            found["positions"] = _position_words(order, layout)
        if storage and not given:
            found |= _quantized(values, storage, view, (*summed, -1) if is_by_output else (-1,))
        found["codes"] = _packed(found.get("codes", values), layout)
        return {n: x.reshape(shapes[n]).astype(types[n].numpy) for n, x in found.items()}

    shapes, types = _shapes_and_types(layout, matrix, summed if is_by_output else ())

    def part(name: str) -> View:
        data = (lambda: arrays()[name]) if load else None
        return b.constant(shapes[name], types[name], data, f"{view.value.name}.{name}")

    return Weight(layout, outer, {name: part(name) for name in shapes})


def _shapes_and_types(
    layout: Layout, matrix: View, shared: Sequence[int]
) -> tuple[dict[str, tuple[int, ...]], dict[str, DType]]:
    outer, storage, loops = matrix.shape[:-1], layout.storage, layout.loops
    blocks, words, groups, places = loops.values()
    kept = layout.sparsity[0] if layout.sparsity else places
    shapes = {"codes": (*outer, blocks, words, groups, kept // (1 + layout.has_nibbles))}
    types = {"codes": storage.format.element.dtype if storage else matrix.dtype}
    if layout.sparsity:
        bits = groups * kept * layout.position_bits
        shapes["positions"] = (*outer, blocks, words)
        types["positions"] = next(each for each in _WORDS if 8 * each.size_bytes >= bits)
    if storage:
        shapes["scales"] = (*(1 if n in shared else size for n, size in enumerate(outer)), blocks)
        types["scales"] = storage.scale_dtype or storage.format.scale_dtype or matrix.dtype
        if storage.has_zeros:
            shapes["zeros"], types["zeros"] = shapes["scales"], DType.I8
        if storage.format is Format.NVFP4:
            shapes["factor"], types["factor"] = (*outer[:-1], 1), DType.F32
    return shapes, types


def _pruned(values: np.ndarray, kept: int, among: int) -> tuple[np.ndarray, np.ndarray]:
    """Keep the largest of each group, the earlier of equal ones, and give their positions."""
    groups = values.reshape(*values.shape[:-1], -1, among)
    order = np.sort(np.argsort(-np.abs(groups), kind="stable")[..., :kept])
    return np.take_along_axis(groups, order, -1).reshape(*values.shape[:-1], -1), order


def _position_words(order: np.ndarray, layout: Layout) -> np.ndarray:
    fields = order.reshape(-1, layout.loops[_GROUP] * layout.sparsity[0])
    return (fields << layout.position_bits * np.arange(fields.shape[1])).sum(-1)


def _quantized(
    values: np.ndarray, storage: Storage, view: View, axes: tuple[int, ...]
) -> dict[str, np.ndarray]:
    form, found = storage.format, {}
    element, peaks = form.element, np.abs(values).max(axes, keepdims=True)
    if not np.isfinite(peaks).all():
        raise Error(f"The weight '{view.value.name}' is not finite, so it has no scale. Mend it.")
    scales = np.maximum(peaks / np.float32(element.largest), np.float32(SMALLEST_SCALE))
    factor = np.float32(1)
    if form.scale_dtype is DType.F8E8M0:
        scales = minifloats.binade(np.maximum(peaks, np.float32(SMALLEST_SCALE)))
        scales /= minifloats.binade(np.array(element.largest, np.float32))
    elif form is Format.NVFP4:
        factor = scales.max() / np.float32(Format.FP8.element.largest)
        found["factor"] = np.full((*values.shape[:-3], 1), factor)
        scales = np.maximum(rounded(scales / factor, Format.FP8.element), np.float32(2**-9))
    else:
        scales = scales.astype((form.scale_dtype or view.dtype).numpy).astype(np.float32)
    steps = np.divide(values, scales * factor, np.zeros_like(values), where=scales != 0)
    return found | {"codes": rounded(steps, element), "scales": scales}


def _as_given(
    codes: Codes, blocks: Callable[..., np.ndarray], values: np.ndarray, view: View
) -> dict[str, np.ndarray]:
    """Lay out a checkpoint's codes, and see that they are those of this weight."""
    found = {"codes": blocks(codes.elements)}
    for name, array in zip(("scales", "zeros", "factor"), codes[1:], strict=True):
        if array is not None:
            found[name] = blocks(array, "edge")[..., :1]
    is_real = blocks(np.ones_like(codes.elements)) == 1
    found["codes"] = np.where(is_real, found["codes"], found.get("zeros", 0))
    if "factor" in found:
        found["factor"] = found["factor"][..., :1, :1, :]
    made = (found["codes"] - found.get("zeros", 0)) * found["scales"] * found.get("factor", 1)
    if not np.allclose(made, values, rtol=2**-7, atol=2**-24):
        raise Error(
            f"The scales of '{view.value.name}' do not follow the axis that it is summed along, "
            "so it cannot run as it is stored. Name the original model."
        )
    return found


def _packed(codes: np.ndarray, layout: Layout) -> np.ndarray:
    if layout.element and layout.element.dtype is DType.U8:
        codes = minifloats.e2m1_code(codes)
    if not layout.has_nibbles:
        return codes
    low, high = np.moveaxis(codes.reshape(-1, 2).astype(np.int16), -1, 0)
    return (low & 15 | high << 4).astype(np.uint8).view(np.int8)


def element_of(code: Scalar, element: Element | None, shift: Scalar | int | None) -> Scalar:
    """Give the number in a stored byte. `shift` takes one half of it to where that is read."""
    if element and element.dtype is DType.U8:
        code = code if shift is None else apply("shr", code, shift)
        return apply("e2m1_value", code.to(DType.F32))
    return code if shift is None else apply("shr", apply("shl", code, shift), 4)


def shifts(element: Element) -> tuple[int, int]:
    """Give the shift for the low half of a byte, and for the high half."""
    return (0, 4) if element.dtype is DType.U8 else (4, 0)


def stored_shifts(b: Builder, element: Element, loop: str) -> Access:
    """Store those, which costs the vector unit less than working them out from the position."""
    array = np.array(shifts(element), element.dtype.numpy)
    return at(b.constant((2,), element.dtype, lambda: array, "shifts"), [loop])


def scales_of(weight: Weight, side: Side) -> Access:
    """Give the access to a weight's one scale for each output."""
    return _access(weight, side, "scales", [0])


def expanded(b: Builder, weight: Weight, side: Side, along: str, dtype: DType) -> Access:
    """Give an access to the weight in `dtype`. In the type of its codes, it is not scaled."""
    layout, element, parts = weight.layout, weight.layout.element, weight.parts
    is_scaled = bool(element and dtype is not element.dtype)
    if not (is_scaled or layout.sparsity):
        return _access(weight, side, "codes", [0, along, 0, 0])
    loops = {x: side.loops[x] for x in sorted(side.loops, key=_rank_in(weight)) if x != along}
    operands: dict[str, Any] = {}
    for number in range(parts["codes"].shape[-1]):
        operands[f"code{number}"] = _access(weight, side, "codes", [_BLOCK, _WORD, _GROUP, number])
    for name in ("scales", "zeros", "factor") if is_scaled else ():
        if name in parts:
            operands[name] = _access(weight, side, name, [] if name == "factor" else [_BLOCK])
    if layout.sparsity:
        operands["word"] = _access(weight, side, "positions", [_BLOCK, _WORD])
        operands |= {"group": Affine.of(_GROUP), "place": Affine.of(_PLACE)}
    elif element and layout.has_nibbles:
        operands["shift"] = stored_shifts(b, element, _PLACE)

    def value(*scalars: Scalar) -> Scalar:
        own = dict(zip(operands, scalars, strict=True))
        if layout.sparsity:
            number = _at_place(own, layout)
        else:
            number = element_of(own["code0"], element, own.get("shift"))
        number = number.to(DType.F32) - own["zeros"] if "zeros" in own else number
        for name in ("scales", "factor"):
            number = number * own[name] if name in own else number
        return number

    every_loop = loops | layout.loops
    made = b.new([*loops.values(), layout.length], dtype)
    split = made.reshape([*every_loop.values()])
    assert split is not None
    formats = (layout.storage.format,) if layout.storage and is_scaled else ()
    output, encoding = at(split, every_loop), Encoding(formats, layout.sparsity)
    add(b, every_loop, value, [*operands.values()], output, side.bounds, encoding)
    return side.read(made, [*loops, along])


def _at_place(own: Mapping[str, Scalar], layout: Layout) -> Scalar:
    """Give the kept element of a group whose position is this place, or else zero."""
    kept, bits, element = layout.sparsity[0], layout.position_bits, layout.element
    word, place = own["word"], own["place"].to(own["word"].dtype)
    if layout.loops[_GROUP] > 1:
        word = apply("shr", word, (own["group"] * (kept * bits)).to(word.dtype))
    number: Any = 0
    for n in range(kept):
        shift = shifts(element)[n % 2] if element and layout.has_nibbles else None
        candidate = element_of(own[f"code{n // (1 + layout.has_nibbles)}"], element, shift)
        position = (apply("shr", word, n * bits) if n else word) & (2**bits - 1)
        number = select(position.eq(place), candidate, number)
    return number


def _rank_in(weight: Weight) -> Callable[[str], int]:
    return lambda loop: weight.outer.index(loop) if loop in weight.outer else -1


def _access(weight: Weight, side: Side, name: str, inner: Sequence[str | int]) -> Access:
    view, lookup = weight.parts[name], side.source.lookup
    coords = [
        x if size > 1 else 0 for x, size in zip((*weight.outer, *inner), view.shape, strict=False)
    ]
    coords += [0] * (view.rank - len(coords))
    if not lookup or coords[0] == 0:
        return at(view, coords)
    lookup = replace(lookup, stride=prod(view.shape[1:]))
    return replace(at(view.select(0, 0), coords[1:]), lookup=lookup)
