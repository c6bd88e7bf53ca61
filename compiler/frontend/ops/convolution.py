"""Convolutions of one to three axes: grouped, strided, dilated and transposed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd, prod

from npucc.compiler.frontend.builder import Builder, Region, at
from npucc.compiler.frontend.ops.contraction import with_bias
from npucc.compiler.frontend.ops.registry import ResultType, aten, lowers, per_axis
from npucc.ir.affine import Affine
from npucc.ir.view import View

Ints = Sequence[int]
_PLACES, _TAPS = "dhw", "qrs"


def window_loops(
    sizes: Ints, taps: Ints, stride: Ints, padding: Ints, dilation: Ints
) -> tuple[dict[str, int], dict[str, int], list[Affine]]:
    """Return a sliding window's output loops, tap loops and input coordinates."""
    rank = len(sizes)
    places = dict(zip(_PLACES[-rank:], sizes, strict=True))
    window = dict(zip(_TAPS[-rank:], per_axis(taps, rank), strict=True))
    steps, pads, spreads = (per_axis(each, rank) for each in (stride, padding, dilation))
    coords = [
        Affine.of(place) * step + Affine.of(tap) * spread - pad
        for place, tap, step, pad, spread in zip(places, window, steps, pads, spreads, strict=True)
    ]
    return places, window, coords


def _channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def per_channel(b: Builder, values: View | None, rank: int) -> View | None:
    """Return one value for each channel, to broadcast along a tensor's second axis."""
    return values and b.reshape(values, (values.size, *[1] * (rank - 2)))


def grouped(loop: str, size: int) -> Affine:
    return Affine.of("g") * size + Affine.of(loop)


@lowers(aten.convolution.default)
def convolution(
    b: Builder,
    result: ResultType,
    x: View,
    weight: View,
    bias: View | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> View:
    if transposed:
        return transposed_convolution(b, result, x, weight, bias, stride, padding, dilation, groups)
    batch, channels, *sizes = result.shape
    places, taps, coords = window_loops(sizes, weight.shape[2:], stride, padding, dilation)
    inputs, outputs = weight.shape[1], channels // groups
    output = b.new(result.shape, x.dtype.accumulator, _channels_last(x.rank))
    sums = b.contract(
        {"n": batch} | places | {"g": groups, "o": outputs} | taps | {"c": inputs},
        at(x, ["n", grouped("c", inputs), *coords]),
        at(weight, [grouped("o", outputs), "c", *taps]),
        at(output, ["n", grouped("o", outputs), *places]),
    )
    return with_bias(b, sums, per_channel(b, bias, x.rank), result.dtype)


@dataclass(frozen=True)
class Phase:
    """The outputs of a transposed convolution that the same taps reach along one axis."""

    outputs: range
    loops: dict[str, int]
    source: Affine  # the coordinates in the input, the weight and `outputs`
    tap: Affine
    output: Affine


def stride_phases(
    axis: int, size: int, taps: int, step: int, pad: int, spread: int
) -> Iterator[Phase]:
    place, tap = _PLACES[axis], _TAPS[axis]
    at_place, at_tap = Affine.of(place), Affine.of(tap)
    if (taps, pad, spread, size % step) == (step, 0, 1, 0):
        # Each input has a patch of outputs to itself, so all phases read alike.
        loops = {place: size // step, tap: taps}
        yield Phase(range(size), loops, at_place, at_tap, at_place * step + at_tap)
        return
    period = step // gcd(step, spread)
    for start in range(min(step, size)):
        outputs = range(start, size, step)
        reaching = [r for r in range(taps) if (start + pad - r * spread) % step == 0]
        first = reaching[0] if reaching else 0
        shift = (start + pad - first * spread) // step
        source = at_place + shift - at_tap * (period * spread // step)
        loops = {place: len(outputs), tap: len(reaching)}
        yield Phase(outputs, loops, source, at_tap * period + first, at_place)


def transposed_convolution(
    b: Builder,
    result: ResultType,
    x: View,
    weight: View,
    bias: View | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> View:
    """Run a plain convolution for each phase of the stride, so that no inserted zero is multiplied.

    This is also a convolution's gradient with respect to its input.
    """
    batch, channels, *sizes = result.shape
    inputs, outputs, rank = x.shape[1] // groups, channels // groups, len(sizes)
    geometry = (per_axis(each, rank) for each in (stride, padding, dilation))
    axes = map(stride_phases, range(-rank, 0), sizes, weight.shape[2:], *geometry)

    def part(phases: Sequence[Phase]) -> Region:
        shape = (batch, channels, *(len(phase.outputs) for phase in phases))
        loops = {loop: extent for phase in phases for loop, extent in phase.loops.items()}
        output = b.new(shape, x.dtype.accumulator, _channels_last(x.rank))
        sums = b.contract(
            {"n": batch} | loops | {"g": groups, "o": outputs, "c": inputs},
            at(x, ["n", grouped("c", inputs), *(phase.source for phase in phases)]),
            at(weight, [grouped("c", inputs), "o", *(phase.tap for phase in phases)]),
            at(output, ["n", grouped("o", outputs), *(phase.output for phase in phases)]),
        )
        places = {axis: phase.outputs for axis, phase in enumerate(phases, 2)}
        return places, with_bias(b, sums, per_channel(b, bias, x.rank), result.dtype)

    every_phase = list(product(*axes))
    if len(every_phase) == 1:
        return part(every_phase[0])[1]
    if prod(weight.shape[2:]) > 1:  # a phase skips taps, so its weights would come one by one
        weight = b.copy(weight, [*range(2, weight.rank), 0, 1])
    return b.assembled(result.shape, result.dtype, _channels_last(x.rank), map(part, every_phase))
