"""A unit in each core that takes over softmax.

npucc run examples/plugins/models.py:attend -c edge --plugin examples/plugins/softmax_unit.py
"""

import numpy as np

import npucc


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


unit = npucc.Unit(
    name="softmax",
    operators=["softmax"],
    function=softmax,
    rate=64,  # elements in a cycle
    latency_cycles=40,
    joules=2e-12,  # for each element
    area_mm2=0.15,
)
