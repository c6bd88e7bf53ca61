"""Programs as lists of layers: to cut some out, or to draw them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from npucc.compiler.pipeline import IR
from npucc.errors import Error, suggestion
from npucc.ir.graph import Graph, Kernel, Port
from npucc.ir.text.writing import definition
from npucc.ir.tile import TileProgram, commands
from npucc.ir.view import Value, View


@dataclass(frozen=True)
class _Layer:
    """A kernel or a launch."""

    names: tuple[str, ...]  # its own first, then those of what is fused into it
    operators: tuple[str, ...]
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]


def _layers(program: IR) -> list[_Layer]:
    return (
        list(map(_of_kernel, program.kernels))
        if isinstance(program, Graph)
        else _of_launches(program)
    )


def _of_kernel(kernel: Kernel) -> _Layer:
    places = [kernel.location, *(op.location for op in kernel.stages)]
    return _Layer(
        names=tuple({place.module or place.operator or "kernel": None for place in places}),
        operators=tuple({name: None for place in places[1:] for name in place.operators}),
        reads=(*kernel.operands, *(constant for constant, _ in kernel.prefetches)),
        writes=(*kernel.results, *(copy for _, copy in kernel.prefetches)),
    )


def _of_launches(program: TileProgram) -> list[_Layer]:
    values = {buffer.name: buffer.value for buffer in program.buffers}
    are_written = {}
    for function in program.functions:
        written = {each.buffer for command in commands(function.body) for each in command.writes}
        are_written[function.name] = [name in written for name in function.parameters]
    layers = []
    for launch in program.launches:
        pairs = list(zip(launch.arguments, are_written[launch.function], strict=True))
        reads, writes = (tuple(values[n] for n, w in pairs if w is side) for side in (False, True))
        layers.append(_Layer((launch.layer.name,), launch.layer.operators, reads, writes))
    return layers


def matching(names: Sequence[Collection[str]], pattern: str) -> list[int]:
    """Return the numbers of the layers with a name that matches, with or without its `#2`."""
    found = [
        number
        for number, own in enumerate(names)
        if any(fnmatchcase(n, pattern) or fnmatchcase(n.partition("#")[0], pattern) for n in own)
    ]
    if not found:
        hint = suggestion(pattern, (name for own in names for name in own))
        raise Error(f"No layer matches '{pattern}'.{hint} In a pattern, * stands for anything.")
    return found


def only_layers(program: IR, pattern: str) -> IR:
    """Return a program of the matching layers, with what crosses the cut as its ports."""
    layers = _layers(program)
    numbers = matching([layer.names for layer in layers], pattern)
    reads = {value: None for number in numbers for value in layers[number].reads}
    writes = {value: None for number in numbers for value in layers[number].writes}
    others = set(range(len(layers))).difference(numbers)
    needed = {value for number in others for value in layers[number].reads}
    needed.update(port.view.value for port in program.outputs)

    def ports(values: list[Value], own: Sequence[Port]) -> tuple[Port, ...]:
        known = {port.view.value: Port(port.name, port.view) for port in own}  # with no updates
        return tuple(known.get(value) or Port(value.name, View.of(value)) for value in values)

    given = [value for value in reads if value not in writes and value not in program.constants]
    program = replace(
        program,
        inputs=ports(given, program.inputs),
        outputs=ports([value for value in writes if value in needed], program.outputs),
        constants={value: load for value, load in program.constants.items() if value in reads},
    )
    used = reads | writes
    if isinstance(program, Graph):
        addresses = {value: at for value, at in program.addresses.items() if value in used}
        return replace(
            program, kernels=tuple(program.kernels[n] for n in numbers), addresses=addresses
        )
    launches = tuple(program.launches[number] for number in numbers)
    called = {launch.function for launch in launches}
    return replace(
        program,
        buffers=tuple(buffer for buffer in program.buffers if buffer.value in used),
        functions=tuple(function for function in program.functions if function.name in called),
        launches=launches,
    )


def to_dot(program: IR) -> str:
    """Return the layers and the tensors between them, for Graphviz. Constants are left out."""
    lines = ['node [shape=box, fontname="sans-serif"]', 'edge [fontname="sans-serif", fontsize=10]']
    sources: dict[Value, str] = {}

    def node(name: str, label: Sequence[str], reads: Sequence[Value], style: str = "") -> None:
        lines.append(f"{name} [label={_label(*label)}{style}]")
        for value in dict.fromkeys(value for value in reads if value in sources):
            lines.append(f"{sources[value]} -> {name} [label={_label(definition(value).type)}]")

    for number, port in enumerate(program.inputs):
        node(f"input{number}", [port.name], (), ", shape=ellipse")
        sources[port.view.value] = f"input{number}"
    for number, layer in enumerate(_layers(program)):
        label = dict.fromkeys([layer.names[0], ", ".join(layer.operators) or layer.names[0]])
        node(f"layer{number}", list(label), (*layer.reads, *layer.writes))
        sources.update(dict.fromkeys(layer.writes, f"layer{number}"))
    for number, port in enumerate(program.outputs):
        node(f"output{number}", [port.name], [port.view.value], ", shape=ellipse")
    return "digraph {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _label(*lines: str) -> str:
    def escaped(character: str) -> str:
        special = {"\\": "\\\\", '"': '\\"', "&": "&amp;"}
        return special.get(character, character if character.isprintable() else " ")

    return '"' + "\\n".join("".join(map(escaped, line)) for line in lines) + '"'
