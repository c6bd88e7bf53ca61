"""Takes the weights and state that only `block_call`s use out of a traced program.

Decomposing costs about as much for each parameter as for each operator, and nothing that it does
to a call depends on them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx import Node

from npucc.compiler.frontend.blocks.markers import STORE, Site, block_call
from npucc.compiler.frontend.blocks.shapes import storage_of


@dataclass(frozen=True)
class Withheld:
    """This is what must go back into the program once it is decomposed."""

    inputs: Sequence[tuple[InputSpec, Node]]
    constants: dict[str, Any]  # the contents of those that are not in the state dict
    order: dict[str | None, int]  # the position that each parameter and buffer had


def withhold(traced: ExportedProgram, sites: Sequence[Site]) -> Withheld:
    """Remove such inputs from `traced`, and note in each site where they belong."""
    graph, specs = traced.graph, traced.graph_signature.input_specs
    inputs = list(zip(specs, graph.find_nodes(op="placeholder"), strict=True))
    examples = (node.meta.get("val") for _, node in inputs)
    sharers = Counter(storage_of(each) for each in examples if isinstance(each, Tensor))
    order = {spec.target: n for n, spec in enumerate(specs) if spec.target}
    paths: dict[Node, Any] = {
        node: spec.target
        for spec, node in inputs
        if _is_for_calls_alone(spec, node) and sharers[storage_of(node.meta["val"])] == 1
    }
    for call in graph.find_nodes(op="call_function", target=block_call):
        body, arguments, site = call.args
        sites[site].withheld.update((n, paths[a]) for n, a in enumerate(arguments) if a in paths)
        call.args = body, [each for each in arguments if each not in paths], site
    for node in paths:
        for store in list(node.users):
            content: Any = store.args[1]
            graph.erase_node(store)
            graph.erase_node(content)
        graph.erase_node(node)
    specs[:] = [spec for spec, node in inputs if node not in paths]
    constants = {
        path: traced.constants[path] for path in paths.values() if path in traced.constants
    }
    return Withheld([(spec, node) for spec, node in inputs if node in paths], constants, order)


def _is_for_calls_alone(spec: InputSpec, node: Node) -> bool:
    def is_own(user: Node) -> bool:
        is_store = STORE in user.meta.get("custom", {}) and not user.users
        return user.target is block_call or (is_store and spec.kind is InputKind.BUFFER)

    is_held = spec.kind in (InputKind.PARAMETER, InputKind.BUFFER)
    return is_held and bool(node.users) and all(map(is_own, node.users))
