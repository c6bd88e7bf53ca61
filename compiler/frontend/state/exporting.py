"""Exports a module with every tensor that it hands on to its next call as a mutated buffer."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch._export.utils import _compiling_state_context
from torch.export import ExportedProgram
from torch.nn.modules.module import _global_buffer_registration_hooks

from npucc.compiler.frontend.layouts import ONE_OWNER, SHARED_MEMORY, overlapping
from npucc.compiler.frontend.state.carrying import ChangesState, call_with_state, trace_with_state
from npucc.compiler.frontend.state.rehearsal import State, find_state
from npucc.compiler.frontend.user_code import named_tensors
from npucc.errors import Error


def export_with_state(
    module: nn.Module,
    call: Any,
    export: Callable[[], ExportedProgram],
    explained: Callable[[], AbstractContextManager[None]],
) -> ExportedProgram:
    """Return `export()` of `module` on `call`, with state named by its path in the module.

    Whatever runs the model does so in an `explained()` block.
    """

    def rehearse() -> State:
        with explained(), _compiling_state_context():
            return find_state(module, call, lambda each: module(*each[0], **each[1]), trains=False)

    def trace(state: State | None) -> ExportedProgram:
        with _attributes_kept(module):
            paths = _register_as_buffers(module, state) if state else {}
            vars(module)["_call_impl"] = _carrying_call(module, state)
            with _failures_on_state(module, state), explained():
                return _renamed(export(), paths)

    return trace_with_state(module, trace, rehearse)


@contextmanager
def _attributes_kept(module: nn.Module) -> Iterator[None]:
    """PyTorch's export leaves copies in place of the lists and dicts that modules hold."""
    saved = [(each, dict(each)) for each in (*map(vars, module.modules()), module._buffers)]
    try:
        yield
    finally:
        for attributes, contents in saved:
            attributes.clear()
            attributes.update(contents)


@contextmanager
def _failures_on_state(module: nn.Module, state: State | None) -> Iterator[None]:
    """Recognise the two ways in which export itself fails on a change that it cannot show."""
    try:
        yield
    except Error as error:
        if state is None and "is mutated in the forward method" in str(error):
            raise ChangesState from error
        tensors = named_tensors(module) if "compiled_fn" in str(error) else {}
        for pair in overlapping(tensors, set(map(id, tensors.values()))):
            raise Error(f"The NPU cannot run {SHARED_MEMORY.format(*pair)}. {ONE_OWNER}") from error
        raise


def _register_as_buffers(module: nn.Module, state: State) -> dict[str, str]:
    """Make buffers of the state that is none, and return the path that each stands for."""
    tensors, paths = named_tensors(module), {}
    registered = set(map(id, _registered(module).values()))
    for number, path in enumerate((*state.assigned, *state.changed)):
        if path in tensors and id(tensors[path]) not in registered:
            registered.add(id(tensors[path]))
            module._buffers[f"npucc_state_{number}"] = tensors[path]
            paths[f"npucc_state_{number}"] = path
    return paths


def _registered(module: nn.Module) -> dict[str, Tensor]:
    return dict((*module.named_parameters(), *module.named_buffers()))


def _carrying_call(module: nn.Module, state: State | None) -> Callable[..., Any]:
    """Wrap the module's call, which export makes with stand-ins for parameters and buffers."""
    real, plain_call, is_running = _registered(module), module._call_impl, False

    def carrying_call(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_running
        run = partial(plain_call, *args, **kwargs)
        if is_running:
            return run()
        stand_ins = {id(real[name]): t for name, t in _registered(module).items() if name in real}
        # Export's own hook mishandles a buffer of a submodule, or two that swap contents.
        with patch.dict(_global_buffer_registration_hooks, clear=True):
            is_running = True
            try:
                return call_with_state(run, module, (args, kwargs), stand_ins, state)
            finally:
                is_running = False

    return carrying_call


def _renamed(exported: ExportedProgram, paths: dict[str, str]) -> ExportedProgram:
    signature = exported.graph_signature
    specs: list[Any] = [*signature.input_specs, *signature.output_specs]
    for spec in specs:
        spec.target = paths.get(spec.target, spec.target)
    for name, path in paths.items():
        exported.state_dict[path] = exported.state_dict.pop(name)
    return exported
