"""Records what each block does during an export, so that only distinct recordings are traced.

All of a block's Python runs, hooks included, but its calls into PyTorch are only noted. Two
recordings are equal if they make the same calls, with the same constants, on tensors of the same
layouts, wired in the same way. Nothing else about a block can reach the graph.
"""

import sys
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from operator import getitem
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node, Proxy
from torch.fx.experimental.proxy_tensor import (
    disable_proxy_modes_tracing,
    get_proxy_mode,
    get_proxy_slot,
    track_tensor,
)
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _device

from npucc.compiler.frontend.blocks.markers import (
    BODY,
    STORE,
    CannotCopy,
    Site,
    block_body,
    block_call,
    block_input,
)
from npucc.compiler.frontend.blocks.shapes import (
    QUERIES,
    Call,
    Calls,
    Layout,
    layout_of_fake,
    mark_derived,
    storage_of,
)
from npucc.compiler.frontend.locations import ANNOTATION, location_at
from npucc.ir.graph import Location

_ROOT = "_export_root."  # export's prefix to the paths of modules
_MIN_CALLS = 4  # a shorter recording is traced more quickly than it is copied
_COPY = torch.ops.aten.copy_.default
_GRADIENTS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


class _Recording:
    """A recording is a run of calls. Its tensors are numbered as they appear."""

    def __init__(self) -> None:
        self.calls: list[tuple[Call, tuple[int, ...]]] = []  # each with the numbers of its tensors
        self.locations: list[Location] = []
        self.inputs: dict[int, Tensor] = {}  # the tensors that were there before it
        self.changed: set[int] = set()  # those of the inputs that it writes to
        self._tensors: list[weakref.ref[Tensor]] = []
        self._layouts: list[Layout] = []
        self._owners: list[int] = []  # for each tensor, the first one in the same memory
        self._numbers: dict[int, int] = {}  # by `id`, which a later tensor may take over

    def layout_of(self, tensor: Tensor) -> Layout:
        number = self._number(tensor)
        return layout_of_fake(tensor) if number is None else self._layouts[number]

    def add(self, call: Call, tensors: list[Tensor], results: list[Tensor], at: Location) -> None:
        numbers = [self._given(tensor) for tensor in tensors]
        self.calls.append((call, tuple(numbers)))
        self.locations.append(at)
        self.changed |= {self._owners[numbers[n]] for n in call.changed} & self.inputs.keys()
        for tensor, (layout, storage, is_argument) in zip(results, call.results, strict=True):
            if is_argument:
                numbers.append(numbers[storage])
            else:
                owner = self._owners[numbers[storage]] if storage < len(numbers) else None
                numbers.append(self._new(tensor, layout, owner))

    def outputs(self) -> dict[int, Tensor]:
        """Return the results that the model still holds, whether it returned or stored them."""
        held = ((number, reference()) for number, reference in enumerate(self._tensors))
        return {n: tensor for n, tensor in held if tensor is not None and n not in self.inputs}

    def can_stand_alone(self, outputs: Collection[int]) -> bool:
        """Tell whether nothing is lost if inputs and outputs each have memory of their own."""
        owners = {self._owners[number] for number in outputs}
        if len(owners) < len(outputs) or not owners.isdisjoint(self.inputs):
            return False
        storages = {number: storage_of(tensor) for number, tensor in self.inputs.items()}
        return all([*storages.values()].count(storages[number]) == 1 for number in self.changed)

    def require_layouts(self, tensors: dict[int, Tensor]) -> None:
        """Raise unless these traced tensors are laid out as their stand-ins were."""
        for number, tensor in tensors.items():
            if layout_of_fake(tensor)[:5] != self._layouts[number][:5]:
                raise CannotCopy("a call gave another layout than its trial")

    def _number(self, tensor: Tensor) -> int | None:
        number = self._numbers.get(id(tensor))
        return number if number is not None and self._tensors[number]() is tensor else None

    def _given(self, tensor: Tensor) -> int:
        if (number := self._number(tensor)) is None:
            number = self._new(tensor, layout_of_fake(tensor), None)
            self.inputs[number] = tensor
        return number

    def _new(self, tensor: Tensor, layout: Layout, owner: int | None) -> int:
        number = self._numbers[id(tensor)] = len(self._tensors)
        self._tensors.append(weakref.ref(tensor))
        self._layouts.append(layout)
        self._owners.append(number if owner is None else owner)
        return number


class Recorder(TorchFunctionMode):
    """A recorder puts one `block_call` in the traced graph for each recording."""

    def __init__(self, paths: Collection[str]) -> None:
        super().__init__()
        self.sites: list[Site] = []
        self._paths = {_ROOT + path for path in paths}
        self._calls = Calls(lambda tensor: self._recording.layout_of(tensor))
        self._recording = _Recording()
        self._bodies: dict[Hashable, tuple[int, list[Node]]] = {}
        self._is_in_block = False
        self._failure: Exception | None = None
        self._tracer: Any = None
        self._fake_mode: Any = None
        self._settings: Hashable = None  # as they are when the model is called
        self._gradient_modes: set[bool] = set()  # of the model's call, and of each recording
        self._node_count = 0  # of the traced graph when the recording began

    @contextmanager
    def watching(self, root: nn.Module) -> Iterator[None]:
        """Record the blocks of `root` while it is exported."""
        before = root.register_forward_pre_hook(lambda *_: self._attach())
        with before, root.register_forward_hook(lambda *_: self._drop_gradient_switches()):
            yield
        if self._failure:  # the model may have caught it
            raise self._failure
        if self._tracer and any(each in self._tracer.torch_fn_counts for each in _GRADIENTS):
            raise CannotCopy("the model takes a gradient, and stand-ins have none")

    def _attach(self) -> None:
        modes, proxy_mode = _get_current_function_mode_stack(), get_proxy_mode()
        if self._tracer or not proxy_mode:
            return
        if not all(type(mode).__module__.startswith("torch.") for mode in modes):
            return  # a mode of the user's must see every call
        self._tracer = proxy_mode.tracer
        self._settings, self._fake_mode = _settings(), torch._guards.detect_fake_mode()
        self._calls.follow_dynamic_axes(self._fake_mode)
        self._gradient_modes.add(torch.is_grad_enabled())
        call_module = self._tracer.call_module

        def watched(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if self._is_in_block:
                return call_module(module, forward, args, kwargs)
            return call_module(module, self._run_module, (forward, args, kwargs), {})

        self._tracer.call_module = watched

    def _drop_gradient_switches(self) -> None:
        """Export hides what lies between two switches in a subgraph, where notes are lost."""
        if len(self._gradient_modes) > 1:
            graph = self._tracer.graph
            for node in graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
                graph.erase_node(node)

    def _run_module(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._path() not in self._paths:
            return forward(*args, **kwargs)
        self._is_in_block = True
        try:
            with self:
                return forward(*args, **kwargs)
        finally:
            self._is_in_block = False
            self._finish()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in QUERIES and all(kind.__module__.startswith("torch") for kind in types):
            with torch._C.DisableTorchFunction():
                return func(*args, **kwargs)
        if _settings() == self._settings:
            with torch._C.DisableTorchFunction(), disable_proxy_modes_tracing():
                call, tensors = self._calls.find(func, args, kwargs)
                if call:
                    if not self._recording.calls:
                        self._node_count = len(self._tracer.graph.nodes)
                    results = call.stand_ins(tensors, self._fake_mode)
                    self._recording.add(call, tensors, results, self._location())
                    return call.nested(results)
        self._finish()
        return func(*args, **kwargs)

    def _path(self) -> str:
        stack = self._tracer.module_stack
        return next(reversed(stack.values()))[0] if stack else ""

    def _location(self) -> Location:
        """Return the module and line that export would note: only `forward` frames count."""
        frame: FrameType | None = sys._getframe(2)
        path = self._path().removeprefix(_ROOT)
        while frame:
            code = frame.f_code
            if code.co_name == "forward" and (at := location_at(code.co_filename, frame.f_lineno)):
                return Location(path, "", *at)
            frame = frame.f_back
        return Location(path)

    def _finish(self) -> None:
        """Put the recording in the graph, and tie the stand-ins that live on to its results."""
        recording, self._recording = self._recording, _Recording()
        if not recording.calls:
            return
        self._gradient_modes.add(torch.is_grad_enabled())
        try:
            traced_since = islice(self._tracer.graph.nodes, self._node_count, None)
            is_unchanged = len(self._tracer.graph.nodes) == self._node_count or all(
                isinstance(node.meta.get("val"), torch.SymInt) for node in traced_since
            )
            if _settings() != self._settings or not is_unchanged:
                raise CannotCopy("something was traced or set that the recording does not show")
            outputs = recording.outputs()
            is_worth_it = len(recording.calls) >= _MIN_CALLS and (outputs or recording.changed)
            if is_worth_it and recording.can_stand_alone(outputs):
                nodes = self._add_call(recording, outputs)
            else:
                notes = [{ANNOTATION: location} for location in recording.locations]
                traced = self._replayed(recording, recording.inputs, notes)
                nodes = [self._node_of(traced[number]) for number in outputs]
            with torch._C.DisableTorchFunction():
                for tensor, node in zip(outputs.values(), nodes, strict=True):
                    track_tensor(
                        tensor, Proxy(node, self._tracer), constant=None, tracer=self._tracer
                    )
                mark_derived(list(outputs.values()))
        except Exception as error:
            self._failure = error
            raise

    def _add_call(self, recording: _Recording, outputs: dict[int, Tensor]) -> list[Node]:
        """Add a `block_call`, and its body if that is new. Return the node of each output."""
        number, body = self._body(recording, list(outputs))
        inputs = {n: self._node_of(tensor) for n, tensor in recording.inputs.items()}
        examples = [node.meta["val"] for node in body]
        call = self._add(block_call, (body, [*inputs.values()], len(self.sites)), examples)
        self.sites.append(Site(number, recording.locations))
        items = [self._add(getitem, (call, n), example) for n, example in enumerate(examples)]
        for changed, item in zip(sorted(recording.changed), items[len(outputs) :], strict=True):
            store = self._add(_COPY, (inputs[changed], item), item.meta["val"])
            store.meta["custom"] = {STORE: True, ANNOTATION: recording.locations[-1]}
        return items[: len(outputs)]

    def _body(self, recording: _Recording, outputs: list[int]) -> tuple[int, list[Node]]:
        """Return the number and results of this recording's body, which is traced only once."""
        inputs, changed = recording.inputs, sorted(recording.changed)
        # A body reads parameters directly, and all else through a marker that shows its edge.
        is_direct = {n: isinstance(t, nn.Parameter) and n not in changed for n, t in inputs.items()}
        work = tuple([(call.work, numbers) for call, numbers in recording.calls])
        key = work, tuple(outputs), tuple(is_direct.values())
        if key not in self._bodies:
            body, positions = len(self._bodies), {number: n for n, number in enumerate(inputs)}
            own = {
                n: tensor if is_direct[n] else block_input(tensor, body, positions[n])
                for n, tensor in inputs.items()
            }
            notes = [{BODY: (body, n)} for n in range(len(recording.calls))]
            with self._noted(notes[-1]):
                traced = self._replayed(recording, own, notes)
                results = [traced[number] for number in (*outputs, *changed)]
                ends = block_body(results, [*own.values()], [positions[n] for n in changed], body)
            self._bodies[key] = body, [self._node_of(tensor) for tensor in ends]
        return self._bodies[key]

    def _node_of(self, tensor: Tensor) -> Node:
        slot = get_proxy_slot(tensor, self._tracer, None)
        return slot.proxy.node if slot else self._tracer.create_arg(tensor)

    def _add(self, target: Any, args: tuple[Any, ...], example: Any) -> Node:
        """Add a node directly, which is many times quicker than tracing it."""
        node = self._tracer.graph.call_function(target, args)
        node.meta.update(val=example, nn_module_stack={})
        return node

    def _replayed(
        self, recording: _Recording, inputs: dict[int, Tensor], notes: Sequence[dict[str, Any]]
    ) -> dict[int, Tensor]:
        """Make the recorded calls for real, so that they are traced, and return every tensor."""
        tensors, free = dict(inputs), (n for n in range(sys.maxsize) if n not in inputs)
        for (call, numbers), note in zip(recording.calls, notes, strict=True):
            with self._noted(note):
                results = call.run([tensors[number] for number in numbers])
            pairs = zip(results, call.results, strict=True)
            tensors.update((next(free), tensor) for tensor, each in pairs if not each.is_argument)
        with torch._C.DisableTorchFunction():
            recording.require_layouts(tensors)
        return tensors

    @contextmanager
    def _noted(self, note: dict[str, Any]) -> Iterator[None]:
        """Add `note` to the nodes that are traced meanwhile, unless they have such a note."""
        nodes = self._tracer.graph.nodes
        before = len(nodes)
        yield
        for _, node in zip(range(len(nodes) - before), reversed(nodes), strict=False):
            node.meta["custom"] = note | node.meta.get("custom", {})


def _settings() -> Hashable:
    """Return what changes the meaning of a call, besides its arguments."""
    return (
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._functorch.maybe_current_level(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        _device.CURRENT_DEVICE,
    )
