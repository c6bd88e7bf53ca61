"""PyTorch's own value for every node of an exported program."""

from collections.abc import Sequence
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.fx import Interpreter, Node

from npucc.compiler.frontend.locations import locate
from npucc.compiler.frontend.tensors import to_array, to_tensor
from npucc.ir.graph import Location


def node_values(exported: ExportedProgram, inputs: Sequence[np.ndarray]) -> dict[Node, np.ndarray]:
    """In the order in which they are computed."""
    given = (to_tensor(array).clone() for array in inputs)
    state = {**exported.constants, **exported.state_dict}
    arguments: list[Any] = []
    for spec in exported.graph_signature.input_specs:
        if isinstance(spec.arg, ConstantArgument):
            arguments.append(spec.arg.value)
        else:
            is_given = spec.kind is InputKind.USER_INPUT
            arguments.append(next(given) if is_given else state[spec.target or spec.arg.name])
    interpreter = Interpreter(exported.graph_module, garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run(*arguments, enable_io_processing=False)
    results = interpreter.env.items()
    return {node: to_array(value) for node, value in results if isinstance(value, torch.Tensor)}


def origin(node: Node) -> Location:
    """Picking one of an operator's results counts as that operator."""
    return locate(node.all_input_nodes[0] if node.target is getitem else node)
