"""The backend of `torch.compile(module, backend="npucc")`.

AOTAutograd hands over each forward and backward graph as a function of plain tensors, weights
included. Each is compiled when it is called, once for every set of shapes.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.fx import GraphModule, Interpreter
from torch.fx.traceback import preserve_node_meta
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from npucc.compiler.codegen.link import Metadata
from npucc.compiler.frontend.importer import import_graph
from npucc.compiler.frontend.randomness import HashedRandomness
from npucc.compiler.frontend.tensors import to_array, to_tensor
from npucc.compiler.frontend.tracing import trace
from npucc.compiler.frontend.user_code import user_code
from npucc.configs.load import DEFAULT_PRESET, load_config
from npucc.configs.schema import Config
from npucc.tools.run.options import Caching, CompileOptions, Options, option_names, options_from
from npucc.tools.run.program import Program
from npucc.tools.run.stopwatch import HostSeconds, timed
from npucc.tools.run.workload import Workload
from npucc.tools.torch_compile import recording
from npucc.tools.torch_compile.aliases import Aliases
from npucc.tools.torch_compile.variants import never_fall_back_to_eager

_OPTIONS = ("config", "overrides", *option_names(CompileOptions, Caching))
_SEEDS = 2**31


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. The `npucc` entry of `torch_dynamo_backends` names this."""
    settings = _Settings(dict(options or {}) | ({"mode": mode} if mode else {}))

    def compiler(graph: GraphModule, _: object) -> _CompiledGraph:
        return _CompiledGraph(graph, settings)

    # The host's fused attention has a layout and a backward pass of its own.
    with sdpa_kernel(SDPBackend.MATH):
        return aot_autograd(fw_compiler=compiler, bw_compiler=compiler)(graph, example_inputs)


never_fall_back_to_eager(backend)


@dataclass(frozen=True)
class _Settings:
    """The options are read at the first call: Dynamo would wrap an earlier error in its own."""

    options: Mapping[str, Any]

    @cached_property
    def target(self) -> tuple[Config, Options]:
        given = options_from(self.options, _OPTIONS, "The npucc backend")
        chip = load_config(given.pop("config", DEFAULT_PRESET), given.pop("overrides", None))
        return chip, Options(**given)


class _CompiledGraph:
    def __init__(self, graph: GraphModule, settings: _Settings) -> None:
        # Asks for the arguments as one list. On the class, Dynamo's wrapper would not copy it.
        self._boxed_call = True
        self._graph, self._settings = graph, settings
        self._variants: dict[tuple[Any, ...], tuple[Program | None, Aliases]] = {}
        targets = [node.target for node in graph.graph.nodes]
        self._draws = any(map(_draws, targets))
        self._sees_offsets = any("as_strided" in str(target) for target in targets)
        for node in graph.graph.nodes:
            stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
            node.meta["nn_module_stack"] = {
                key: (_module_path(path), kind) for key, (path, kind) in stack.items()
            }

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if self._draws:  # from the host's generator, so that torch.manual_seed repeats a run
            arguments = [*arguments, torch.randint(_SEEDS, ())]
        key = tuple(self._form(each) if torch.is_tensor(each) else each for each in arguments)
        if key not in self._variants:
            self._variants[key] = self._compile(arguments)
        program, aliases = self._variants[key]
        tensors = [each.detach() for each in arguments if torch.is_tensor(each)]
        if program is None:
            return aliases.results(tensors, [])
        seconds: HostSeconds = {}
        with timed("execute", seconds):
            execution = program.execute([to_array(each) for each in tensors])
        recording.note_run(program, execution.launch, seconds)
        return aliases.results(tensors, [to_tensor(each) for each in execution.outputs])

    def _form(self, tensor: Tensor) -> tuple[Any, ...]:
        offset = tensor.storage_offset() if self._sees_offsets else None
        return tensor.shape, tensor.stride(), offset, tensor.dtype, tensor.device

    def _compile(self, arguments: Sequence[Any]) -> tuple[Program | None, Aliases]:
        """Trace again with these arguments, which fixes the sizes that Dynamo left symbolic.

        A graph that only makes views of its arguments needs no program.
        """
        found: list[Aliases] = []

        def function(*tensors: Tensor) -> list[Tensor]:
            given = iter(tensors)
            values = [next(given) if torch.is_tensor(each) else each for each in arguments]
            interpreter = _Interpreter(self._graph, values.pop() if self._draws else None)
            results = interpreter.run(*values)
            found.append(Aliases(tensors, tree_leaves([*interpreter.env.values()]), results))
            return found[0].outputs

        chip, options = self._settings.target
        seconds: HostSeconds = {}
        with timed("export", seconds), preserve_node_meta(), user_code("Tracing a graph"):
            traced = trace(function, [_apart(each) for each in arguments if torch.is_tensor(each)])
        if not found[0].outputs:
            return None, found[0]
        with timed("compile", seconds):
            imported = import_graph(traced)
        workload = Workload("torch.compile", options, imported.graph, Metadata(), seconds)
        return workload.compile(chip), found[0]


class _Interpreter(Interpreter):
    """Runs a graph with its random numbers hashed from `seed`, and keeps every value."""

    def __init__(self, graph: GraphModule, seed: Tensor | None) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self._seed, self._draws = seed, 0

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is run_with_rng_state:  # a checkpoint's backward pass repeats a draw
            return _drawn(args[0], args[1], args[2:], kwargs)
        if not _draws(target):
            return super().call_function(target, args, kwargs)
        assert self._seed is not None
        self._draws += 1
        seed = self._seed + self._draws
        if target is run_and_save_rng_state:
            return seed, _drawn(seed, args[0], args[1:], kwargs)
        return _drawn(seed, target, args, kwargs)


def _draws(target: Any) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
    return is_random or target is run_and_save_rng_state


def _drawn(seed: Tensor, operator: Any, args: Any, kwargs: Any) -> Any:
    with HashedRandomness(seed, torch.zeros_like(seed)):
        return operator(*args, **kwargs)


def _apart(tensor: Tensor) -> Tensor:
    """Return a tensor of the same layout that shares no memory, since later ones may not."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.new_empty(size).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _module_path(path: str) -> str:
    """Spell `L['self']._modules['layers'][0].linear` as `layers.0.linear`."""
    parts = re.findall(r"\w+", re.sub(r"^(getattr\()*[LG]\[('args'\]\[0|'\w+')\]", "", path))
    return ".".join(part for part in parts if part not in ("_modules", "_orig_mod"))
