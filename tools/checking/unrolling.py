"""Writing out a graph's while loops for the rounds that a chip took, so that each can be judged."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from npucc.ir.graph import Graph, Kernel
from npucc.ir.view import Value


def unrolled(
    graph: Graph, visits: Mapping[Value, list[np.ndarray]]
) -> tuple[Graph, dict[Value, np.ndarray]]:
    """Give a graph without loops, and what the chip stored of its values.

    `visits` has what the chip stored of each value, every time that it made it.
    """
    left = {value: deque(arrays) for value, arrays in visits.items()}
    named = {op.result.name: op.result for op in graph.ops()}
    loops = dict(zip(graph.loop_ranges(), graph.while_loops, strict=True))
    current: dict[Value, Value] = {}
    kernels: list[Kernel] = []
    stored: dict[Value, np.ndarray] = {}

    def write_out(numbers: range, suffix: str) -> None:
        number = numbers.start
        while number < numbers.stop:
            span = next((each for each in loops if each.start == number and each != numbers), None)
            if span is None:
                for value in (op.result for op in graph.kernels[number].stages):
                    current[value] = replace(value, name=value.name + suffix)
                    if left.get(value):
                        stored[current[value]] = left[value].popleft()
                kernels.append(graph.kernels[number].renamed(current))
                number += 1
                continue
            carries, rounds = loops[span].carries, 0
            condition = named[carries[-1].start]
            while stored[current[condition]].all():
                write_out(span, f"{suffix}.round{rounds}")
                current.update({named[c.inside]: current[named[c.after]] for c in carries})
                condition, rounds = named[carries[-1].next], rounds + 1
            current.update({named[c.after]: current[named[c.inside]] for c in carries})
            number = span.stop

    write_out(range(len(graph.kernels)), "")
    return replace(graph, kernels=tuple(kernels), while_loops=()), stored
