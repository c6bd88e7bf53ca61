"""How often each instruction runs."""

from dataclasses import replace

import numpy as np

from npucc.backend_sim import sequencer
from npucc.backend_sim.launch import Launch
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType

_COMMANDS_AT_ONCE = 4096
_NOWHERE = isa.Operand("", Affine(), DType.F32, ())
_PROBE = isa.Matmul((), (), _NOWHERE, _NOWHERE, _NOWHERE, Affine())


def executed_counts(launch: Launch) -> list[int]:
    """Count how often each instruction runs, on all cores together."""
    binary = launch.binary
    # The sequencer shows only commands, so every instruction gets an empty one in front.
    probed: list[isa.Instruction] = []
    for each in binary.code:
        probed += [
            _PROBE,
            replace(each, target=2 * each.target) if type(each) is isa.Call else each,
        ]
    code = sequencer.tabulate(probed)._replace(table=launch.table)
    counts = np.zeros(len(probed), np.int64)
    state = np.empty(sequencer.STATE_WORDS, np.int64)
    rows = np.zeros((_COMMANDS_AT_ONCE + 1, sequencer.COMMAND_WORDS), np.int64)
    for core in range(binary.config.cores):
        sequencer.reset(state, launch, core, 2 * launch.entry_pc)
        reason = sequencer.PAUSED
        while reason != sequencer.ENDED:
            count, reason = sequencer.advance_many(code, state, rows)
            np.add.at(counts, rows[:count, sequencer.PC], 1)
            if reason in (sequencer.FAULTED, sequencer.NEEDS_TABLE):
                raise sequencer.fault(rows[count], rows[count, sequencer.PC] // 2)
    return counts[::2].tolist()
