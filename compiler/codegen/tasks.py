"""Where each task of a pipeline lies in the code, and which tensors enter and leave it."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from npucc.compiler.tile_passes.allocate import buffer_lifetimes
from npucc.ir import isa
from npucc.ir.exchanges import written_by
from npucc.ir.manifest import Task
from npucc.ir.tile import TileProgram


def find_tasks(program: TileProgram, code: Sequence[isa.Instruction]) -> Iterator[Task]:
    launches, lives, written = program.launches, buffer_lifetimes(program), written_by(program)
    pcs = [pc for pc, each in enumerate(code) if isinstance(each, isa.Layer)]
    pcs.append(code.index(isa.Return()))
    for number, group in groupby(range(len(launches)), lambda n: launches[n].layer.task):
        layers = list(group)
        first, last = layers[0], layers[-1]
        used = dict.fromkeys(name for n in layers for name in launches[n].arguments)
        made = dict.fromkeys(name for n in layers for name in written[n])
        yield Task(
            number=number,
            pc=pcs[first],
            end_pc=pcs[last + 1],
            first_layer=first,
            last_layer=last,
            reads=tuple(name for name in used if lives[name][0] < first),
            writes=tuple(name for name in made if lives[name][1] > last),
        )
