"""Captures a module as functional ATen operators, leaving whole the ones that have a lowering."""

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from traceback import extract_tb
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental import _config as symbol_config
from torch.utils._pytree import tree_map_only

from npucc import progress
from npucc.compiler.frontend.assertions import drop_assertions
from npucc.compiler.frontend.blocks.copying import write_out
from npucc.compiler.frontend.blocks.finding import likely_blocks
from npucc.compiler.frontend.blocks.recording import Recorder
from npucc.compiler.frontend.blocks.shrinking import shrink
from npucc.compiler.frontend.dynamic import exchanges, gated, grouped, paged, rules, selecting  # noqa: F401
from npucc.compiler.frontend.dynamic.calls import RULES
from npucc.compiler.frontend.geometric import fixed_self_loops
from npucc.compiler.frontend.locations import is_users_file
from npucc.compiler.frontend.ops import LOWERINGS
from npucc.compiler.frontend.ops.grouped import traceable_grouped_mm
from npucc.compiler.frontend.ops.quantized import pt2e_decompositions
from npucc.compiler.frontend.ops.registry import DECOMPOSITIONS
from npucc.compiler.frontend.refusals import DEPENDS_ON_VALUES, VALUE_DEPENDENCE
from npucc.compiler.frontend.state.exporting import export_with_state
from npucc.compiler.frontend.tracing import quietly
from npucc.errors import Error

_OWN_FOLDER = str(Path(__file__).parent)


def export(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """Capture `module`. Equal blocks are traced once, but the program holds each in full."""
    call = _unshared((tuple(args), dict(kwargs or {})))

    def attempt() -> ExportedProgram:
        if paths := likely_blocks(module):
            # Whatever stops this, the plain export below does without it or says what is wrong.
            with suppress(Exception):
                return export_blocks_once(module, call, paths, dynamic_shapes)
        try:
            return whole()
        except torch._dynamo.exc.TorchDynamoException:
            torch._dynamo.reset()  # which has kept something of an earlier `cond` or `while_loop`
            return whole()
        except RuntimeError as error:
            if "modified inplace" not in str(error):
                raise
        with torch.no_grad():  # only autograd forbids those changes to views
            return whole()

    def whole() -> ExportedProgram:
        return decompose(_traced(module, call, dynamic_shapes))

    with progress.task("Exporting from PyTorch"), fixed_self_loops(), traceable_grouped_mm():
        exported = export_with_state(module, call, attempt, explained)
    drop_assertions(exported.graph_module)
    return exported


def _traced(module: torch.nn.Module, call: Any, dynamic_shapes: Any) -> ExportedProgram:
    # Sizes that happen to be equal would share a symbol, and `cond` then refuses its strides.
    with (
        torch._dynamo.config.patch(automatic_dynamic_shapes=False),
        symbol_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        return torch.export.export(module, *call, dynamic_shapes=dynamic_shapes)


def export_blocks_once(
    module: torch.nn.Module,
    call: Any,
    paths: Collection[str],
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """Export and decompose `module`, tracing once what the submodules at `paths` do alike."""
    recorder = Recorder(paths)
    with recorder.watching(module):
        traced = _traced(module, call, dynamic_shapes)
    removed = shrink(traced, recorder.sites)
    exported = decompose(traced)
    write_out(exported, removed)
    return exported


def _unshared(call: Any) -> Any:
    """Examples that share memory are cloned, or they would be traced as one input."""
    storages = set()

    def own(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout is not torch.strided:
            return tensor
        is_shared = tensor.untyped_storage() in storages
        storages.add(tensor.untyped_storage())
        return tensor.detach().clone() if is_shared else tensor

    return tree_map_only(torch.Tensor, own, call)


def decompose(exported: ExportedProgram) -> ExportedProgram:
    table = torch.export.default_decompositions()
    for operator in (*LOWERINGS, *DECOMPOSITIONS, *RULES):
        if not isinstance(operator, str) and operator in table:
            table.pop(operator)
    table.update(pt2e_decompositions())
    return exported.run_decompositions(table)


def runnable(exported: ExportedProgram) -> torch.nn.Module:
    """The program as a module that PyTorch can run, cast and export again."""
    with warnings.catch_warnings(action="ignore"):
        return exported.module(check_guards=False)


def operator_table() -> dict[str, str]:
    """How each operator that npucc knows of reaches the NPU."""
    decomposed = dict.fromkeys(
        map(str, torch.export.default_decompositions()), "decomposed by PyTorch"
    )
    decomposed |= dict.fromkeys(map(str, DECOMPOSITIONS), "decomposed")
    return decomposed | dict.fromkeys(map(str, (*LOWERINGS, *RULES)), "lowered")


@contextmanager
def explained() -> Iterator[None]:
    """Turn a failure to export into one message."""
    try:
        with quietly():
            yield
    except Error:
        raise
    except Exception as error:
        frames = [f for f in extract_tb(error.__traceback__) if is_users_file(f.filename)]
        frames = [frame for frame in frames if not frame.filename.startswith(_OWN_FOLDER)]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        cause = next(iter(str(error).strip().splitlines()), "").rstrip(".")
        if isinstance(error, DEPENDS_ON_VALUES):
            raise Error(f"PyTorch cannot export the model{where}: {VALUE_DEPENDENCE}") from error
        raise Error(
            f"PyTorch cannot export the model{where}: {type(error).__name__}: {cause}. It must run "
            "on its example inputs, with no Python branch that depends on their values."
        ) from error
