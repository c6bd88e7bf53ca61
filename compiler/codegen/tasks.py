"""The layers of each task of a pipeline, and the tensors that enter and leave it."""

from collections.abc import Iterator
from itertools import groupby

from npucc.compiler.tile_passes.allocate import buffer_lifetimes
from npucc.ir.exchanges import written_by
from npucc.ir.manifest import Task
from npucc.ir.tile import TileProgram


def find_tasks(program: TileProgram) -> Iterator[Task]:
    launches, lives, written = program.launches, buffer_lifetimes(program), written_by(program)
    for number, group in groupby(range(len(launches)), lambda n: launches[n].layer.task):
        layers = list(group)
        first, last = layers[0], layers[-1]
        used = dict.fromkeys(name for n in layers for name in launches[n].arguments)
        made = dict.fromkeys(name for n in layers for name in written[n])
        yield Task(
            number=number,
            first_layer=first,
            last_layer=last,
            reads=tuple(name for name in used if lives[name][0] < first),
            writes=tuple(name for name in made if lives[name][1] > last),
        )
