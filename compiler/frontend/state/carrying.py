"""Traces a call so that the tensors which it hands on are written back to where they came from."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from operator import is_
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from npucc.compiler.frontend.state.numbering import memory_of
from npucc.compiler.frontend.state.rebinding import rebind, tracked_rebinding
from npucc.compiler.frontend.state.rehearsal import State, random_state
from npucc.compiler.frontend.state.snapshot import Snapshot

T = TypeVar("T")


class ChangesState(BaseException):
    """Ends a first trace early. Like an interrupt, it must pass every handler of failures."""


def trace_with_state(
    module: nn.Module, trace: Callable[[State | None], T], rehearse: Callable[[], State]
) -> T:
    """Return `trace(None)` for a model that changes nothing, and else `trace(rehearse())`.

    `trace` must run the model through `call_with_state`.
    """
    try:
        return trace(None)
    except ChangesState:
        pass
    state = rehearse()
    state.warn()
    with Snapshot(module) as snapshot:
        tensors = snapshot.tensors
        for path in state.assigned:  # places that begin with one tensor may end with several
            snapshot.put(path, _alone(tensors[path], tensors))
        return trace(state)


def _alone(tensor: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
    sharing = sum(memory_of(other) == memory_of(tensor) for other in tensors.values())
    return tensor.detach().clone() if sharing > 1 or 0 in tensor.stride() else tensor


def call_with_state(
    run: Callable[[], T],
    module: nn.Module,
    call: Any,
    stand_ins: Mapping[int, Tensor],
    state: State | None,
) -> T:
    """Trace `run()`, write `state` back, and leave the model's Python objects as they were.

    `stand_ins` take the place of real tensors, by their `id`, wherever the model holds them.
    """
    with ExitStack() as undo:
        before = undo.enter_context(Snapshot(module, call))
        if before.replace_tensors(stand_ins):
            before = undo.enter_context(Snapshot(module, call))
        if state is None:
            return _watched(run, module, call, before)
        with tracked_rebinding() as rebound:
            result = run()
        old, new = before.tensors, Snapshot(module, call).tensors
        updates = {id(old[path]): (old[path], new[path]) for path in state.assigned}
        for key, (tensor, memory) in rebound.items():
            if any(tensor is each for each in old.values()):
                updates[key] = (memory, updates.get(key, (tensor, tensor))[1])
        # Whatever still lies in the memory that is about to be overwritten is copied out first.
        overwritten = {memory_of(target) for target, _ in updates.values()}
        if any(isinstance(each, Tensor) for each in tree_leaves(result)):
            result = tree_map_only(
                Tensor,
                lambda t: t.clone() if memory_of(t) in overwritten or id(t) in updates else t,
                result,
            )
        contents = [source.detach().clone() for _, source in updates.values()]
        for (target, _), content in zip(updates.values(), contents, strict=True):
            target.detach().copy_(content)
        for key in updates.keys() & rebound.keys():
            rebind(*rebound[key])
        return result


def _watched(run: Callable[[], T], module: nn.Module, call: Any, before: Snapshot) -> T:
    """Trace `run()`, and stop if it changes anything that the trace does not show."""
    tensors = before.tensors.values()
    untraced = {id(t): t for t in tensors if not isinstance(t, FakeTensor)}

    def on_data(tensor: Tensor, is_assignment: bool) -> None:
        if is_assignment or id(tensor) in untraced:  # `.data` has a version of its own
            raise ChangesState

    drawn = random_state()
    with _kept_unchanged(untraced.values()), tracked_rebinding(on_data):
        result = run()
    if before.streams or drawn != random_state():
        raise ChangesState
    if not before.is_intact() and before.differences(Snapshot(module, call), is_):
        raise ChangesState
    return result


@contextmanager
def _kept_unchanged(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Undo changes in place to real tensors, which a trace carries out if all operands are real."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        aliases = [tensor.detach() for tensor in tensors if not tensor.is_inference()]
        saved = [(alias, alias._version, alias.clone()) for alias in aliases]
    try:
        yield
    finally:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            changed = [(alias, old) for alias, version, old in saved if alias._version != version]
            for alias, old in changed:
                alias.copy_(old)
    if changed:
        raise ChangesState
