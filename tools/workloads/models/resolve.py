"""From MODEL, as a user types it, to a module and its example inputs."""

import re
from collections.abc import Callable
from typing import Any

from npucc.tools.run.options import BUILD_OPTIONS, ModelOptions
from npucc.tools.workloads.models.built_in import load_gemm, load_named
from npucc.tools.workloads.models.exported import load_exported
from npucc.tools.workloads.models.function import load_function
from npucc.tools.workloads.models.hub import load_hub
from npucc.tools.workloads.models.scalesim import load_topology
from npucc.tools.workloads.request import Model, Request

# The first pattern that matches the whole of MODEL picks its loader.
_KINDS: tuple[tuple[str, Callable[[Request], Model]], ...] = (
    (r"(?i)gemm(:(?![a-z_]\w*$).*|:mxkxn)?", load_gemm),
    (r"(?i)hf:.*", load_hub),
    (r"(?i).*\.pt2", load_exported),
    (r"(?i).*\.[ct]sv", load_topology),
    (r"(?i)https?://.*", load_named),
    (r".*:.*|.*\.py", load_function),
    (r"(?s).*", load_named),
)


def load_model(spec: str, *, chips: int = 1, train: bool = False, **keywords: Any) -> Model:
    """Build a model under the `ModelOptions` that the keywords give.

    Built-in ones are in eval mode; a user's keeps the mode it came in.
    Without weights, the module and its inputs are on the meta device. The dtype is the one that the
    model is about to be given; a loader may build it so at once. Only a language model is split
    over `chips`. To `train`, a Hugging Face model gets labels and is in training mode.
    """
    options = ModelOptions(**keywords)
    given = {name: value for name in BUILD_OPTIONS if (value := getattr(options, name)) is not None}
    request = Request(
        spec.strip(), given, options.seed, options.weights, options.dtype, chips, train
    )
    loader = next(loader for pattern, loader in _KINDS if re.fullmatch(pattern, request.spec))
    return loader(request)
