"""Programs assembled by hand, and a chip whose times can be worked out on paper."""

from math import prod

from npucc.backend_sim.launch import Launch
from npucc.backend_sim.timing.engine import Job, simulate
from npucc.configs.load import load_config
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.binary import Binary
from npucc.ir.dtypes import DType
from npucc.ir.manifest import Layer, Manifest
from npucc.ir.scalar import Body, Step

LOAD, MATRIX, VECTOR, STORE, _ = isa.Queue

# At 1 GHz: one burst of 32 bytes a cycle, 100 cycles of latency, and no other cost of a transfer.
PAPER = {
    "launch_cycles": 0,
    "barrier_cycles": 20,
    "dma.issue_cycles": 0,
    "dma.in_flight": "64KiB",
    "scratchpad.bytes_per_cycle": 2**20,
    "vector.lanes": 64,
    "vector.alus": 1,
    "vector.latency_cycles": 4,
    "vector.costs.simple": 1,
    "array.overlap_loads": True,
    "network.latency_cycles": 0,
    "network.link_bytes_per_cycle": None,
    "dram.model": "ideal",
    "dram.bandwidth": "32GB/s",
    "dram.latency": "100ns",
}


def paper_chip(overrides=None):
    return load_config("edge", PAPER | (overrides or {}))


def binary(code, config, layers=1, dram_bytes=2**30):
    manifest = Manifest(
        npucc_version="0",
        config=config.to_dict(),
        layers=tuple(Layer(name=f"layer{number}") for number in range(layers)),
        dram_bytes=dram_bytes,
        scratchpad_bytes=0,
    )
    return Binary(manifest, (*code, isa.Return()))


def time_job(code, config=None, layers=1, **job):
    config = config or paper_chip()
    return simulate(
        [Job(Launch(binary(code, config, layers), indices=job.pop("indices", None)), **job)], config
    ).jobs[0]


def total(code, config=None, **job):
    return time_job(code, config, **job).total


def dense(shape):
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def operand(strides, address=0, dtype=DType.I8):
    return isa.Operand("", Affine.of(address), dtype, tuple(strides))


def _transfer(kind, box, shape, starts, steps, address, tile_strides, gather, **more):
    shape = shape or box
    axes = tuple(
        isa.Axis(Affine.of(extent), Affine.of(start), step, limit)
        for extent, start, step, limit in zip(
            box, starts or [0] * len(box), steps or [1] * len(box), shape, strict=True
        )
    )
    tensor, tile = operand(dense(shape), address), operand(tile_strides or dense(box))
    return kind(axes, tensor, tile, gather, **more)


def load(*box, shape=None, starts=None, steps=None, address=0, tile_strides=None):
    """A box of a dense tensor of bytes."""
    return _transfer(isa.Load, box, shape, starts, steps, address, tile_strides, None)


def store(*box, shape=None, starts=None, address=0, combiner=None):
    return _transfer(isa.Store, box, shape, starts, None, address, None, None, combiner=combiner)


def gather(rows, row_bytes, table_rows, kind=isa.Load):
    axes = tuple(isa.Axis(Affine(n), Affine(), 1, n) for n in (rows, row_bytes))
    indices = isa.Gather(operand((1, 0), dtype=DType.I32), row_bytes, table_rows)
    return kind(axes, operand((0, 1)), operand((row_bytes, 1)), indices)


def matmul(m, k, n, dtype=DType.I8, counts_macs=True):
    return isa.Matmul(
        extents=tuple(map(Affine.of, (m, k, n))),
        roles=(isa.Role.M, isa.Role.K, isa.Role.N),
        result=operand((n, 0, 1), dtype=dtype.accumulator),
        lhs=operand((k, 1, 0), dtype=dtype),
        rhs=operand((0, n, 1), dtype=dtype),
        accumulate=Affine(),
        counts_macs=counts_macs,
    )


def negate(points):
    body = Body((Step("input", DType.I8), Step("neg", DType.I8, (0,))), (1,))
    tile = operand((1,))
    return isa.Vector((Affine.of(points),), (tile,), (None,), (tile,), (), body, Affine())


def repeat(times, *body, counter="r1"):
    return [isa.Loop(counter, Affine(), Affine.of(times)), *body, isa.End()]
