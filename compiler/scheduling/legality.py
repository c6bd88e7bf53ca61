"""Which schedules the emitter can follow. The search makes no others; a user might write one."""

from collections.abc import Container, Iterator, Mapping
from math import prod

from npucc.compiler.scheduling.sharing import sharers
from npucc.compiler.scheduling.skew import Skew
from npucc.compiler.scheduling.structure import Group, Structure
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir import cycles
from npucc.ir.box import Box
from npucc.ir.faults import repeated
from npucc.ir.graph import Kernel
from npucc.ir.schedule import Engine, Nest, Schedule
from npucc.ir.view import Value


def schedule_faults(
    kernel: Kernel, schedule: Schedule, config: Config, constants: Container[Value]
) -> Iterator[str]:
    """Take only the first: later checks assume that earlier ones passed."""
    structure = Structure(kernel)
    groups = {loop: group for group in structure.groups for loop in group.loops}
    yield from _engine_faults(kernel, schedule, config)
    yield from _tile_faults(structure, schedule, groups)
    yield from _nest_faults(structure, schedule, groups)
    yield from _table_faults(structure, schedule)
    if schedule.depth < 1:
        yield "depth must be at least 1"
    if (cores := prod(nest.cores for nest in schedule.nests)) > config.cores:
        yield (
            f"this schedule takes {cores} cores and '{config.name}' has {config.cores}; choose "
            "another chip, or delete the schedule to have one chosen"
        )
    summed = {loop for s in structure.stages if s.op.is_contraction for loop in s.reduced}
    for loop in (loop for loop in schedule.stepped if loop not in summed):
        yield f"no contraction sums over '{loop}', so it cannot be stepped"
    loads = structure.numbered_loads
    for number in (*schedule.retained, *schedule.packed, *schedule.sliding, *schedule.shared):
        if not 0 <= number < len(loads):
            known = ", ".join(f"{n} for %{box.value.name}" for n, box in enumerate(loads))
            yield f"there is no load {number}; this kernel has {known or 'none'}"
    for number in schedule.retained:
        yield from _retention_faults(structure, schedule, groups, loads[number])
    for box in (loads[number] for number in schedule.packed):
        reads = sum(other.value == box.value for other in loads)
        if box.value not in constants or not box.is_plain or reads > 1:
            yield f"%{box.value.name} is no constant with one plain read, so it cannot be packed"
    for box in (loads[number] for number in schedule.sliding):
        if box.is_plain or box.indices:
            yield f"%{box.value.name} is not read through a window, so it cannot slide"
    for box in (loads[n] for n in schedule.shared if not sharers(structure, schedule, loads[n])):
        yield f"no two cores load the same tiles of %{box.value.name} in step, so none can share"
    if schedule.is_skewed:
        yield from _skew_faults(structure, schedule)


def _table_faults(structure: Structure, schedule: Schedule) -> Iterator[str]:
    tiles, loops = dict(schedule.tiles), structure.table_loops & structure.extents.keys()
    outermost = [loop for nest in schedule.nests for loop in nest.loops][: len(loops)]
    for loop in sorted(loops):
        if tiles.get(loop) != 1 or loop not in outermost:
            yield f"a bound differs along '{loop}', so it needs tiles of 1, in the outermost nests"
    for loop in (loop for group in structure.groups for loop in group.uncut if loop in tiles):
        yield f"'{loop}' runs within a page, so it cannot be tiled"


def _skew_faults(structure: Structure, schedule: Schedule) -> Iterator[str]:
    skew = Skew.of(structure, [engine is not Engine.VECTOR for engine in schedule.engines])
    if skew is None:
        yield "its stages never go back to an engine, so there is nothing to skew"
    elif schedule.depth < 2:
        yield "a skewed loop needs a depth of at least 2"
    else:
        for box in (structure.numbered_loads[n] for n in (*schedule.retained, *schedule.sliding)):
            if box in skew.carried:
                yield f"the skewed stages need %{box.value.name}, so it cannot be retained or slide"


def _engine_faults(kernel: Kernel, schedule: Schedule, config: Config) -> Iterator[str]:
    if len(schedule.engines) != len(kernel.stages):
        yield f"'engines' needs one entry for each of the {len(kernel.stages)} stages"
    for op, engine in zip(kernel.stages, schedule.engines, strict=True):
        if engine is Engine.VECTOR:
            if op.is_one_hot:
                yield f"%{op.result.name} is a one-hot product, so its engine must be the array"
            continue
        if not op.is_contraction:
            yield f"%{op.result.name} is not a contraction, so its engine must be vector"
        try:
            cycles.multiplication(config, op.operand_dtype, op.encoding)
        except Error as error:
            yield str(error)


def _tile_faults(
    structure: Structure, schedule: Schedule, groups: Mapping[str, Group]
) -> Iterator[str]:
    for loop, size in schedule.tiles:
        if loop not in groups:
            yield f"'{loop}' is not a loop that can be tiled; those are ({', '.join(groups)})"
        if not 1 <= size <= structure.extents[loop]:
            yield f"a tile of '{loop}' has 1 to {structure.extents[loop]} iterations, not {size}"
    tiled = [loop for loop, _ in schedule.tiles]
    nested = [loop for nest in schedule.nests for loop in nest.loops]
    if loop := repeated(tiled) or repeated(nested) or min(set(tiled) ^ set(nested), default=""):
        yield f"'{loop}' must be once in 'tiles' and once in 'nests', or in neither"


def _nest_faults(
    structure: Structure, schedule: Schedule, groups: Mapping[str, Group]
) -> Iterator[str]:
    outer: Group | None = None
    for nest in schedule.nests:
        if not nest.loops or nest.cores < 1:
            yield "a nest needs a loop and at least one core"
        loop = nest.loops[0]
        group = groups[loop]
        for other in (other for other in nest.loops if groups[other] != group):
            yield f"'{loop}' and '{other}' move different tensors, so each needs a nest of its own"
        if nest.cores > 1 and not group.can_split:
            yield f"cores cannot share '{loop}', since its iterations write the same elements"
        if group.online and set(nest.loops) != dict(schedule.tiles).keys() & group.loops:
            yield f"the loops of a softmax must be in one nest: {', '.join(group.loops)}"
        if nest.cores > (count := _tile_count(structure, schedule, nest)):
            yield f"'{loop}' has {count} tiles, so {nest.cores} cores cannot share it"
        order = structure.groups.index
        if outer and outer.is_reduction and order(group) < order(outer):
            yield f"the nest of '{loop}' must be outside that of the reduction '{outer.loops[0]}'"
        outer = group


def _tile_count(structure: Structure, schedule: Schedule, nest: Nest) -> int:
    tiles = dict(schedule.tiles)
    return prod(-(-structure.extents[loop] // tiles[loop]) for loop in nest.loops)


def _retention_faults(
    structure: Structure, schedule: Schedule, groups: Mapping[str, Group], box: Box
) -> Iterator[str]:
    """Check the loads that a schedule retains.

    The ring holds one round of tiles, so a round must be as long on every core.
    """
    repeats = False
    for nest in schedule.nests:
        if structure.first_stage_using(box) not in groups[nest.loops[0]].scope:
            continue
        count = _tile_count(structure, schedule, nest)
        if nest.loops[0] not in box.loops:
            repeats |= count > nest.cores
        elif repeats and count % nest.cores:
            yield (
                f"%{box.value.name} cannot be retained, since {nest.cores} cores do not share the "
                f"{count} tiles of '{nest.loops[0]}' evenly"
            )
