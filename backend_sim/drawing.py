"""Stand-ins for the data that decide how long loops run, when a launch has no values."""

from collections import Counter
from math import prod

import numpy as np

from npucc.backend_sim import sequencer
from npucc.backend_sim.launch import Launch
from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.manifest import Draw

_COMMANDS_AT_ONCE = 4096
_MOST_KEYS = 2**24  # random numbers that are held at once


def drawn_stream(launch: Launch) -> np.ndarray:
    """Follow the first core, and fill each table that it loads from what is given or drawn."""
    binary, source = launch.binary, _Source(launch)
    code, state = sequencer.tabulate(binary.code), np.empty(sequencer.STATE_WORDS, np.int64)
    rows = np.zeros((_COMMANDS_AT_ONCE + 1, sequencer.COMMAND_WORDS), np.int64)
    to_table = np.array([type(each) is isa.Load and each.to_table for each in binary.code])
    sequencer.reset(state, launch, 0)
    while True:
        count, reason = sequencer.advance_many(code, state, rows)
        for command in rows[:count][to_table[rows[:count, sequencer.PC]]].tolist():
            code = sequencer.extend_table(code, state, source.integers(command))
        if reason == sequencer.FAULTED:
            raise sequencer.fault(rows[count], rows[count, sequencer.PC], binary.manifest)
        if reason == sequencer.ENDED:
            return sequencer.table_stream(code, state)


class _Source:
    def __init__(self, launch: Launch) -> None:
        self._launch, self._manifest = launch, launch.binary.manifest
        self._draws = {draw.name: (n, draw) for n, draw in enumerate(self._manifest.draws)}
        self._taken: Counter[str] = Counter()
        self._counts: dict[str, np.ndarray] = {}

    def integers(self, command: list[int]) -> np.ndarray:
        """Give what a LOAD to the table finds."""
        load = self._launch.binary.code[command[sequencer.PC]]
        assert isinstance(load, isa.Load)
        layer = self._manifest.layers[command[sequencer.LAYER]]
        name = layer.tensors.get(load.tensor.buffer, load.tensor.buffer)
        count = prod(command[sequencer.EXTENTS :][: len(load.axes)])
        if count > isa.MAX_TABLE:
            raise Error(f"Layer '{layer.name}' loads more than {isa.MAX_TABLE:,} table entries.")
        if (given := self._launch.given_tables.get(name)) is not None:
            return np.pad(given.ravel()[:count], (0, max(count - given.size, 0)))
        if name not in self._draws:
            raise Error(
                f"The values of '{name}' decide how long layer '{layer.name}' runs, and the binary "
                "says nothing of them. Execute it on inputs."
            )
        number, draw = self._draws[name]
        if draw.values:
            self._taken[name] += count
            return np.take(
                draw.values, range(self._taken[name] - count, self._taken[name]), mode="wrap"
            )
        if len(self._counts.get(name, ())) != count:
            random = np.random.default_rng([self._manifest.origin.seed or 0, number])
            rows = draw.rows * prod(self._launch.argument_values[n] for n in draw.rows_times)
            self._counts[name] = _picked_counts(draw, rows, count, random)
        return self._counts[name]


def _picked_counts(draw: Draw, rows: int, count: int, random: np.random.Generator) -> np.ndarray:
    """Count how often each of `count` elements is picked. The largest Gumbel keys are the picks."""
    log_weights = -draw.skew * np.log(random.permutation(count) + 1)
    counts, picks = np.zeros(count, np.int64), min(draw.picks, count)
    step = max(_MOST_KEYS // max(count, 1), 1)
    for first in range(0, rows if count else 0, step):
        keys = log_weights + random.gumbel(size=(min(step, rows - first), count))
        counts += np.bincount(np.argpartition(keys, -picks)[:, -picks:].ravel(), minlength=count)
    return counts
