"""A unit beside each DRAM channel that multiplies a few vectors by the weights that lie there.

npucc run llama3-8b --phase decode --dtype bf16 -c tpuv6e --plugin examples/plugins/gemv_in_dram.py
"""

import math

import npucc

MOST_ROWS = 4  # with more, the array is quicker


def linear(x, weight, bias=0, *, axis):
    return (x * weight).sum(axis, keepdims=True) + bias


unit = npucc.Unit(
    name="gemv",
    operators=["linear"],
    function=linear,
    when=lambda x, *_: math.prod(x[:-1]) <= MOST_ROWS,
    place="dram",
    rate=128,  # MACs in a cycle beside one channel, whose banks work side by side
    latency_cycles=200,
    joules=12e-12,  # for each MAC, with reading its weight
    area_mm2=0.7,
)
