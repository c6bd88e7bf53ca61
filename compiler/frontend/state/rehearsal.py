"""Calls a model twice without values, to find what one call hands on to the next.

A program repeats the first call for ever, with the tensors that it replaced or changed as state.
That is right if the second call computes the same expressions and leaves the same Python values.
"""

import random
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce
from operator import is_, or_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

from npucc.compiler.frontend.state.numbering import UNKNOWN, Content, Numbering, memory_of
from npucc.compiler.frontend.state.rebinding import rebind, tracked_rebinding
from npucc.compiler.frontend.state.snapshot import Snapshot
from npucc.compiler.frontend.user_code import in_place_of
from npucc.errors import Error

_INPUT = 2  # the source of every input
_NAMES_SHOWN = 4
_RANDOM = "Python's or numpy's random numbers"
_USE_STATE = (
    "A program carries only tensors from one call to the next: create each in __init__ as a buffer "
    "or attribute of the module, in the shape and type that it keeps (zeros in place of None, "
    "torch.tensor(0) for a counter), and use it in tensor operators only."
)


@dataclass(frozen=True)
class State:
    """The paths of the tensors that a call hands on to the next."""

    assigned: tuple[str, ...]  # each gets another tensor
    changed: tuple[str, ...]  # each keeps its tensor, which changes in place or through `.data`
    notes: tuple[str, ...]  # what to warn of

    def warn(self) -> None:
        for note in self.notes:
            warnings.warn(note, stacklevel=2)


def random_state() -> Hashable:
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position


def find_state(module: nn.Module, call: Any, run: Callable[[Any], Any], trains: bool) -> State:
    """Return the state of `run(call)`, or raise an error that names what cannot be state."""
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    with Snapshot(module) as original, fake_mode, ExitStack() as undo:
        return _Rehearsal(module, call, run, trains, original, undo).state()


@dataclass(frozen=True)
class _Call:
    before: Snapshot
    after: Snapshot
    results: list[Any]
    rebound: dict[int, tuple[Tensor, Tensor]]


class _Rehearsal:
    def __init__(
        self,
        module: nn.Module,
        call: Any,
        run: Callable[[Any], Any],
        trains: bool,
        original: Snapshot,
        undo: ExitStack,
    ) -> None:
        self._module, self._example, self._run, self._undo = module, call, run, undo
        self._trains, self._numbering = trains, Numbering()
        real = {id(t): t for t in original.tensors.values() if t.layout is torch.strided}
        stand_ins = {
            key: self._stand_in(tensor, Content(key, _INPUT << number))
            for number, (key, tensor) in enumerate(real.items(), 1)
        }
        self._first = {id(t): self._numbering.content(t) for t in stand_ins.values()}
        original.replace_tensors(stand_ins)
        self._registered = set(map(id, (*module.parameters(), *module.buffers())))

    def state(self) -> State:
        drawn = random_state()
        first = self._call()
        has_drawn = random_state() != drawn
        held = {p: t for p, t in first.before.tensors.items() if id(t) in self._first}
        changed = [
            p for p, t in held.items() if self._is_written(first, t) or id(t) in first.rebound
        ]
        assigned = self._assigned(first, held)
        self._refuse_unfit(first, held, assigned, changed)
        state = {path: held[path] for path in (*assigned, *changed)}
        outcome = self._outcome(first, state)
        left = {id(t): self._numbering.describe(t) for t in first.after.tensors.values()}
        others = [p for p in first.before.differences(first.after, is_) if p not in state]
        dropped = [
            path
            for path, tensor in first.after.tensors.items()
            if path in others and self._numbering.content(tensor).sources & _INPUT
        ]

        self._write_back(first, held, state, assigned)
        second = self._call()
        differences = first.after.differences(
            second.after, lambda old, new: left[id(old)] == self._numbering.describe(new)
        )
        unsettled = [path for path in differences if path not in state]
        if unsettled or self._outcome(second, state) != outcome:
            causes = unsettled or others or first.before.streams
            if has_drawn and not causes:
                raise Error(
                    f"The model draws {_RANDOM}, which a program would draw only once. Draw them "
                    "with torch.rand in training, or pass them as an input."
                )
            raise Error(
                f"The model changes {_listed(causes or state)} when it is called, so its next "
                f"call would differ from the one that is compiled. {_USE_STATE}"
            )
        notes = [f"The model draws {_RANDOM}; the program repeats one draw."] * has_drawn
        if dropped:
            notes.append(
                f"The model stores results in {_listed(dropped)}, which no later call reads. The "
                "program does not store them; return them to get them."
            )
        return State(tuple(assigned), tuple(changed), tuple(notes))

    def _stand_in(self, tensor: Tensor, content: Content) -> Tensor:
        device = "cpu" if self._trains else tensor.device
        new = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        self._numbering.store(new, content)
        return in_place_of(tensor, new)

    def _call(self) -> _Call:
        numbers = iter(range(len(tree_leaves(self._example))))
        call = tree_map_only(
            Tensor, lambda t: self._stand_in(t, Content(next(numbers), _INPUT)), self._example
        )
        before = self._undo.enter_context(Snapshot(self._module, call))
        inputs = tree_leaves(call)
        with self._numbering, tracked_rebinding() as rebound:
            results = tree_leaves(self._run(call))
        return _Call(before, Snapshot(self._module, call), [*results, *inputs], rebound)

    def _is_written(self, call: _Call, tensor: Tensor) -> bool:
        """Tell whether the memory that `tensor` began with was written in place."""
        _, memory = call.rebound.get(id(tensor), (tensor, tensor))
        return self._numbering.content(memory) != self._first[id(tensor)]

    def _assigned(self, call: _Call, held: dict[str, Tensor]) -> list[str]:
        """Return the paths that got a like tensor, but for those that only cache some weights."""
        after, content = call.after.tensors, self._numbering.content
        moved = [new for path, new in after.items() if new is not held.get(path)]
        kept = (content(t).sources for t in (*moved, *call.results) if isinstance(t, Tensor))
        read = reduce(or_, kept, self._numbering.read)
        replaced = {
            id(old)
            for path, old in held.items()
            if (new := after.get(path, old)) is not old
            and _is_like(new, old)
            and path not in call.before.outside
            and (
                id(old) in self._registered
                or read & self._first[id(old)].sources
                or content(new).sources & _INPUT
            )
        }
        # Where places begin with one tensor, an assignment from one to another does not show.
        return [
            path
            for path, old in held.items()
            if id(old) in replaced
            and path not in call.before.outside
            and _is_like(after.get(path), old)
        ]

    def _is_trained(self, tensor: Tensor) -> bool:
        return self._trains and isinstance(tensor, nn.Parameter) and tensor.requires_grad

    def _refuse_unfit(
        self, call: _Call, held: dict[str, Tensor], assigned: list[str], changed: list[str]
    ) -> None:
        inside = {id(t) for path, t in held.items() if path not in call.before.outside}
        if paths := [path for path in changed if id(held[path]) not in inside]:
            raise Error(f"The model changes {_listed(paths)} in place. {_USE_STATE}")
        for path, tensor in call.before.tensors.items():
            _, old = call.rebound.get(id(tensor), (tensor, tensor))
            if not _is_like(tensor, old):
                raise Error(f"The model changes the shape or type of '{path}'. {_USE_STATE}")
        if paths := [path for path in assigned if self._is_trained(held[path])]:
            raise Error(
                f"The model replaces the parameter {_listed(paths)}, so no optimizer would see "
                "it. Assign to its .data."
            )
        written = {
            path
            for path, tensor in held.items()
            if self._is_written(call, tensor) or self._is_trained(tensor)
        }
        moved = [*assigned, *(path for path in changed if id(held[path]) in call.rebound)]
        finals = {path: tensor for path, tensor in call.after.tensors.items() if path in held}
        holders = Counter(map(id, held.values()))
        for path in (path for path in moved if path in finals):
            memory = memory_of(finals[path])
            sharing = [other for other, t in finals.items() if memory_of(t) == memory]
            was_shared = path in assigned and holders[id(held[path])] > 1 and path in written
            is_shared = len({id(held[other]) for other in sharing}) > 1
            if was_shared or (is_shared and written.intersection(sharing)):
                raise Error(
                    f"The model lets {_listed(sharing)} share memory with a tensor that changes "
                    "in place. Give each a tensor of its own, with .clone()."
                )

    def _outcome(self, call: _Call, state: Collection[str]) -> list[Hashable]:
        handed_on = (call.after.values.get(path) for path in state)
        return [self._numbering.describe(each) for each in (*call.results, *handed_on)]

    def _write_back(
        self, call: _Call, held: dict[str, Tensor], state: dict[str, Tensor], assigned: list[str]
    ) -> None:
        """Number the state as before the call. What else came from variables is out of date."""
        numbering = self._numbering
        variables = [*state.values(), *filter(self._is_trained, held.values())]
        sources = reduce(or_, (self._first[id(t)].sources for t in variables), _INPUT | UNKNOWN)
        for memory, content in numbering.contents.items():
            if content.sources & sources:
                numbering.contents[memory] = Content(hash((content.number, "old")), sources)
        renewed = {id(held[p]): self._stand_in(held[p], self._first[id(held[p])]) for p in assigned}
        for path in assigned:
            call.after.put(path, renewed[id(held[path])])
        kept = {id(t) for path, t in held.items() if path not in assigned}
        for tensor in (tensor for tensor in held.values() if id(tensor) in kept):
            rebind(*call.rebound.get(id(tensor), (tensor, tensor)))
            numbering.store(tensor, self._first[id(tensor)])


def _is_like(new: Tensor | None, old: Tensor) -> bool:
    return new is not None and (new.shape, new.dtype) == (old.shape, old.dtype)


def _listed(paths: Iterable[str]) -> str:
    """Name some paths, leaving out those that are only parts of others."""
    paths = list(paths)
    names = [f"'{path}'" for path in paths if path.rpartition(".")[0] not in paths]
    hidden = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")
