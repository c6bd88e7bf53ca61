"""From MODEL, as a user types it, to a module and its example inputs."""

import re
from collections.abc import Callable
from numbers import Integral

from npucc.errors import Error
from npucc.tools.workloads.models.built_in import load_gemm, load_named
from npucc.tools.workloads.models.exported import load_exported
from npucc.tools.workloads.models.function import load_function
from npucc.tools.workloads.models.hub import load_hub
from npucc.tools.workloads.models.scalesim import load_topology
from npucc.tools.workloads.request import Model, Request

_MAX_OPTION = 2**24
_MAX_SEED = 2**32 - 1

# The first pattern that matches the whole of MODEL picks its loader.
_KINDS: tuple[tuple[str, Callable[[Request], Model]], ...] = (
    (r"(?i)gemm(:(?![a-z_]\w*$).*|:mxkxn)?", load_gemm),
    (r"(?i)hf:.*", load_hub),
    (r"(?i).*\.pt2", load_exported),
    (r"(?i).*\.[ct]sv", load_topology),
    (r".*:.*|.*\.py", load_function),
    (r"(?s).*", load_named),
)


def load_model(
    spec: str,
    *,
    batch: int | None = None,
    seq: int | None = None,
    seed: int = 0,
    weights: bool = True,
    dtype: str | None = None,
    phase: str | None = None,
    context: int | None = None,
    weight_dtype: str | None = None,
    chips: int = 1,
) -> Model:
    """Build a model. Built-in ones are in eval mode; a user's keeps the mode it came in.

    With `weights=False`, the module and its inputs are on the meta device. `dtype` is the
    one that the model is about to be given; a loader may build it so at once. Only a language
    model is split over `chips`.
    """
    options: dict[str, int | str] = {
        name: _whole_number(name, value, 1, _MAX_OPTION)
        for name, value in (("batch", batch), ("seq", seq), ("context", context))
        if value is not None
    }
    options |= {
        name: word for name, word in (("phase", phase), ("weight-dtype", weight_dtype)) if word
    }
    seed = _whole_number("seed", seed, 0, _MAX_SEED)
    request = Request(spec.strip(), options, seed, weights, dtype, chips)
    loader = next(loader for pattern, loader in _KINDS if re.fullmatch(pattern, request.spec))
    return loader(request)


def _whole_number(option: str, value: object, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise Error(f"--{option} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)
