"""The closed form for the arrays, against a model that moves every operand from PE to PE."""

from itertools import product
from math import ceil

import numpy as np
import pytest

from npucc.ir.cycles import DATAFLOWS, matmul_cycles


def closed_form(m, k, n, rows, cols, dataflow, overlap):
    parts = matmul_cycles(1, m, n, k, rows, cols, 1, DATAFLOWS.index(dataflow), overlap, 1.0)
    return int(sum(parts))


def blocks(matrix, rows, cols):
    """Array-sized blocks with their corners, padded with zeros."""
    for top, left in product(range(0, matrix.shape[0], rows), range(0, matrix.shape[1], cols)):
        part = matrix[top : top + rows, left : left + cols]
        yield top, left, np.pad(part, [(0, rows - part.shape[0]), (0, cols - part.shape[1])])


class Grid:
    """Registers that hand their contents one PE on in each cycle, fed through a skew."""

    def __init__(self, lines, length):
        self.skews = [[None] * line for line in range(lines)]
        self.lines = [[None] * length for _ in range(lines)]

    def tick(self, wave):
        for number, (skew, line) in enumerate(zip(self.skews, self.lines, strict=True)):
            skew.insert(0, wave and wave[number])
            line.insert(0, skew.pop())
            line.pop()

    def will_be_empty(self):
        return not any(map(any, self.skews)) and not any(any(line[:-1]) for line in self.lines)


def stationary_operand(streamed, held, rows, cols, overlap):
    """Cycles and result of streamed @ held, with `held` in the PEs and sums moving down.

    Weights enter a row a cycle, skewed like the data, into a PE's spare register. The first
    operand of a fold makes the PE take its spare one, which is then free for the next fold.
    """
    streamed = np.pad(streamed, [(0, 0), (0, rows)])
    result = np.zeros((len(streamed), held.shape[1] + cols), int)
    to_load, to_stream = list(blocks(held, rows, cols)), []
    data, loads = Grid(rows, cols), Grid(cols, 1)
    spare, weights, sums = (np.zeros((rows, cols), int) for _ in range(3))
    loaded_rows = cycles = 0
    while to_load or to_stream or not data.will_be_empty():
        was_idle = not to_stream and data.will_be_empty()
        wave = load = None
        if not to_stream and loaded_rows == rows:
            top, left, _ = to_load.pop(0)
            to_stream, loaded_rows = [(i, top, left) for i in range(len(streamed))], 0
            was_idle = False
        if to_stream:
            i, top, left = to_stream.pop(0)
            wave = [(streamed[i, top + row], i, left) for row in range(rows)]
        if to_load and loaded_rows < rows and (overlap or was_idle):
            load = [(loaded_rows, value) for value in to_load[0][2][loaded_rows]]
            loaded_rows += 1
        data.tick(wave)
        loads.tick(load)
        for row, col in product(reversed(range(rows)), range(cols)):
            if operand := data.lines[row][col]:
                value, i, left = operand
                if i == 0:
                    weights[row, col] = spare[row, col]
                sums[row, col] = value * weights[row, col] + (sums[row - 1, col] if row else 0)
                if row == rows - 1:
                    result[i, left + col] += sums[row, col]
        for col, (arrival,) in enumerate(loads.lines):
            if arrival:
                spare[arrival[0], col] = arrival[1]
        cycles += 1
    return cycles, result[:, : held.shape[1]]


def stationary_output(a, b, rows, cols, overlap):
    """Cycles and result of a @ b, with sums in the PEs, `a` moving right and `b` down.

    A finished sum leaves by its column's bus, which takes one a cycle. A fold may therefore not
    end sooner than `rows` cycles after the one before.
    """
    (m, k), n = a.shape, b.shape[1]
    a, b = np.pad(a, [(0, rows), (0, 0)]), np.pad(b, [(0, 0), (0, cols)])
    result, sums = np.zeros((m + rows, n + cols), int), np.zeros((rows, cols), int)
    steps = list(product(range(0, m, rows), range(0, n, cols), range(k)))
    across, down = Grid(rows, cols), Grid(cols, rows)
    cycles, bus_free = 0, 0
    while steps or not across.will_be_empty():
        waves = None, None
        if steps:
            top, left, step = steps[0]
            may_start = step > 0 or overlap or across.will_be_empty()
            if may_start and (step < k - 1 or cycles >= bus_free):
                steps.pop(0)
                bus_free = cycles + rows if step == k - 1 else bus_free
                waves = (
                    [(a[top + row, step], top + row, step) for row in range(rows)],
                    [(b[step, left + col], left + col) for col in range(cols)],
                )
        across.tick(waves[0])
        down.tick(waves[1])
        for row, col in product(range(rows), range(cols)):
            if across.lines[row][col]:
                (x, i, step), (y, j) = across.lines[row][col], down.lines[col][row]
                sums[row, col] += x * y
                if step == k - 1:
                    result[i, j], sums[row, col] = sums[row, col], 0
        cycles += 1
    return cycles, result[:m, :n]


def pe_by_pe(a, b, rows, cols, dataflow, overlap):
    if dataflow == "os":
        return stationary_output(a, b, rows, cols, overlap)
    if dataflow == "ws":
        return stationary_operand(a, b, rows, cols, overlap)
    cycles, transposed = stationary_operand(b.T, a.T, rows, cols, overlap)
    return cycles, transposed.T


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("dataflow", DATAFLOWS)
@pytest.mark.parametrize(
    ("rows", "cols", "sizes"), [(4, 4, range(1, 10)), (5, 2, (1, 4, 11)), (2, 3, (1, 3, 7))]
)
def test_the_closed_form_equals_a_pe_by_pe_model(rows, cols, sizes, dataflow, overlap):
    random = np.random.default_rng(0)
    for m, k, n in product(sizes, repeat=3):
        a, b = random.integers(1, 99, (m, k)), random.integers(1, 99, (k, n))
        cycles, result = pe_by_pe(a, b, rows, cols, dataflow, overlap)
        assert (result == a @ b).all()
        assert closed_form(m, k, n, rows, cols, dataflow, overlap) == cycles, (m, k, n)


@pytest.mark.parametrize(("rows", "cols"), [(4, 4), (32, 32), (128, 128), (16, 64)])
def test_without_overlap_it_is_one_more_than_scale_sim(rows, cols):
    """SCALE-Sim 3.0.0 reports the number of the last cycle, counted from 0."""
    for m, k, n in product((1, 17, 32, 100, 129, 300), repeat=3):
        scale_sim = {
            "ws": ceil(k / rows) * ceil(n / cols) * (2 * rows + cols + m - 2) - 1,
            "is": ceil(k / rows) * ceil(m / cols) * (2 * rows + cols + n - 2) - 1,
            "os": ceil(m / rows) * ceil(n / cols) * (rows + cols + k - 2) - 1,
        }
        for dataflow, cycles in scale_sim.items():
            assert closed_form(m, k, n, rows, cols, dataflow, False) == cycles + 1


@pytest.mark.parametrize(
    ("sizes", "measured"),
    [
        ((100, 130, 70, 32, 32), {"ws": 2909, "os": 2303, "is": 3279}),
        ((257, 129, 33, 128, 128), {"ws": 1277, "os": 1148, "is": 2489}),
        ((1, 96, 200, 16, 64), {"ws": 2279, "os": 695, "is": 1763}),
        ((1024, 1024, 1024, 128, 128), {"ws": 89983}),
    ],
)
def test_runs_of_scale_sim(sizes, measured):
    assert {flow: closed_form(*sizes, flow, False) - 1 for flow in measured} == measured
