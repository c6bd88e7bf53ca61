"""From MODEL, as a user types it, to a module and its example inputs."""

from collections.abc import Callable
from typing import Any

from npucc.tools.run.options import BUILD_OPTIONS, ModelOptions
from npucc.tools.workloads.models.built_in import load_gemm, load_named
from npucc.tools.workloads.models.exported import load_exported
from npucc.tools.workloads.models.function import load_function
from npucc.tools.workloads.models.hub import load_hub
from npucc.tools.workloads.models.scalesim import load_topology
from npucc.tools.workloads.paging import Paging
from npucc.tools.workloads.request import Model, Request
from npucc.tools.workloads.spec import ModelKind, kind_of_model

_LOADERS: dict[ModelKind, Callable[[Request], Model]] = {
    ModelKind.GEMM: load_gemm,
    ModelKind.HUB: load_hub,
    ModelKind.EXPORTED: load_exported,
    ModelKind.LAYER_TABLE: load_topology,
    ModelKind.FUNCTION: load_function,
    ModelKind.BUILT_IN: load_named,
}


def load_model(
    spec: str,
    *,
    chips: int = 1,
    train: bool = False,
    paging: Paging | None = None,
    prefers_step: bool = False,
    has_layout: bool = False,
    **keywords: Any,
) -> Model:
    """Build a model under the `ModelOptions` that the keywords give.

    Built-in ones are in eval mode; a user's keeps the mode it came in.
    Without weights, the module and its inputs are on the meta device. The dtype is the one that the
    model is about to be given; a loader may build it so at once. Only a language model is split
    over `chips`. To `train`, a Hugging Face model gets labels and is in training mode.
    """
    options = ModelOptions(**keywords)
    given = {name: value for name in BUILD_OPTIONS if (value := getattr(options, name))}
    request = Request(
        *(spec.strip(), given, options.seed, options.weights, options.dtype),
        *(chips, train, paging, prefers_step, has_layout),
    )
    return _LOADERS[kind_of_model(spec)](request)
