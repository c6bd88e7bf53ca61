"""A graph's values when nothing is rounded: every floating type is taken for float64."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from npucc.backend_sim.execution.halves import convert
from npucc.ir.evaluate import ARGUMENT_VALUE, Arrays, evaluate_nest
from npucc.ir.graph import Generic
from npucc.ir.view import Value
from npucc.tools.checking.exchanges import exchanged, exchanges_by_value
from npucc.tools.checking.walk import Leaves, Walker

# Sees each op with its operands and result on one chip, and gives the result to go on with.
Visitor = Callable[[Generic, Arrays, np.ndarray], np.ndarray]


def evaluate_exactly(
    walker: Walker,
    leaves: Sequence[Leaves],
    wanted: Collection[Value],
    visit: Visitor | None = None,
) -> list[dict[Value, np.ndarray]]:
    """Give the wanted results of ops on each chip."""
    tables = [{ARGUMENT_VALUE: each(ARGUMENT_VALUE)} for each in leaves]
    exchanges = exchanges_by_value(walker.graph, len(leaves))
    for nest in walker.walk(walker.ops_for(wanted), tables, wanted):
        op, results = nest.op, []
        for table, leaf in zip(tables, leaves, strict=True):
            table.update({value: leaf(value) for value in op.reads() if value not in table})
            result = evaluate_nest(nest, table, in_float64=True, convert=widen)
            results.append(visit(op, table, result) if visit else result)
        if op.result in exchanges:
            results = exchanged(exchanges[op.result], results, walker.mesh)
        for table, result in zip(tables, results, strict=True):
            table[op.result] = result
    for table, leaf in zip(tables, leaves, strict=True):
        table.update({value: leaf(value) for value in wanted if value not in table})
    return tables


def widen(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert an array, and fp16 by way of fp32, which is many times quicker."""
    if array.dtype == np.float16 and dtype == np.float64:
        array = convert(array, np.dtype(np.float32))
    return np.asarray(array, dtype)
