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
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule, Interpreter
from torch.fx.traceback import preserve_node_meta
from torch.nn.attention import SDPBackend, sdpa_kernel

from npucc.compiler.codegen.link import Metadata
from npucc.compiler.frontend.importer import import_graph
from npucc.compiler.frontend.tensors import to_array, to_tensor
from npucc.compiler.frontend.tracing import trace
from npucc.compiler.frontend.user_code import user_code
from npucc.configs.load import DEFAULT_PRESET, load_config
from npucc.configs.schema import Config
from npucc.ir.view import View
from npucc.tools.run.options import Caching, CompileOptions, Options, option_names, options_from
from npucc.tools.run.program import Program
from npucc.tools.run.stopwatch import HostSeconds, timed
from npucc.tools.run.workload import Workload
from npucc.tools.torch_compile import recording

_OPTIONS = ("config", "overrides", *option_names(CompileOptions, Caching))
_VARIANTS_PER_FUNCTION = 256


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What the `npucc` entry point of `torch_dynamo_backends` names."""
    _never_fall_back_to_eager()
    settings = _Settings(dict(options or {}) | ({"mode": mode} if mode else {}))

    def compiler(graph: GraphModule, _: object) -> _CompiledGraph:
        return _CompiledGraph(graph, settings)

    # The host's fused attention has a layout and a backward pass of its own.
    with sdpa_kernel(SDPBackend.MATH):
        return aot_autograd(fw_compiler=compiler, bw_compiler=compiler)(graph, example_inputs)


def _never_fall_back_to_eager() -> None:
    """After eight variants of a function Dynamo runs it on the host, where no report sees it."""
    config: Any = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _VARIANTS_PER_FUNCTION)
    config.fail_on_recompile_limit_hit = not config.suppress_errors


@dataclass(frozen=True)
class _Settings:
    """Read at the first call: Dynamo would wrap an error raised earlier in one of its own."""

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
        self._variants: dict[tuple[Any, ...], tuple[Program, list[Any]]] = {}
        for node in graph.graph.nodes:
            stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
            node.meta["nn_module_stack"] = {
                key: (_module_path(path), kind) for key, (path, kind) in stack.items()
            }

    def __call__(self, arguments: list[Any]) -> list[Any]:
        key = tuple(
            (each.shape, each.stride(), each.dtype, each.device) if torch.is_tensor(each) else each
            for each in arguments
        )
        if key not in self._variants:
            self._variants[key] = self._compile(arguments)
        program, results = self._variants[key]
        arrays = [to_array(each) for each in arguments if torch.is_tensor(each)]
        seconds: HostSeconds = {}
        with timed("execute", seconds):
            execution = program.execute(arrays)
        recording.note_run(program, execution.launch, seconds)
        outputs = map(to_tensor, execution.outputs)
        return [next(outputs) if isinstance(each, View) else each for each in results]

    def _compile(self, arguments: Sequence[Any]) -> tuple[Program, list[Any]]:
        """Tracing again with these arguments fixes the sizes that Dynamo left symbolic."""

        def function(*tensors: torch.Tensor) -> Any:
            given = iter(tensors)
            values = (next(given) if torch.is_tensor(each) else each for each in arguments)
            return Interpreter(self._graph).run(*values)

        chip, options = self._settings.target
        seconds: HostSeconds = {}
        with timed("export", seconds), preserve_node_meta(), user_code("Tracing a graph"):
            traced = trace(function, [each.detach() for each in arguments if torch.is_tensor(each)])
        with timed("compile", seconds):
            imported = import_graph(traced)
        workload = Workload("torch.compile", options, imported.graph, Metadata(), seconds)
        return workload.compile(chip), imported.results


def _module_path(path: str) -> str:
    """`L['self']._modules['layers'][0].linear` as `layers.0.linear`."""
    parts = re.findall(r"\w+", re.sub(r"^(getattr\()*[LG]\[('args'\]\[0|'\w+')\]", "", path))
    return ".".join(part for part in parts if part not in ("_modules", "_orig_mod"))
