"""Building the models of the catalogue."""

import pkgutil
import re
from collections.abc import Mapping

import psutil
import torch

from npucc.errors import Error, suggestion
from npucc.tools.workloads.catalogue import (
    BUILT_INS,
    DEFAULT_OPTIONS,
    GEMM,
    LANGUAGE_MODELS,
    BuiltIn,
)
from npucc.tools.workloads.llm.loading import load_decoder
from npucc.tools.workloads.models.other_files import READ, explain_unread
from npucc.tools.workloads.request import Model, Objective, Request
from npucc.tools.workloads.seeding import Blueprint, draw_weights

_MAX_GEMM_SIZE = 2**30


def load_named(request: Request) -> Model:
    """Build a model of the catalogue, whatever the case and punctuation of its name."""
    entries = BUILT_INS | LANGUAGE_MODELS
    for name, entry in entries.items():
        if entry is not GEMM and _bare(name) == _bare(request.spec):
            return (_build if name in BUILT_INS else load_decoder)(entry, request)
    hint = suggestion(request.spec.lower(), entries)
    unknown = f"Unknown model '{request.spec}'.{hint} Give {READ}."
    raise Error(explain_unread(request.spec) or unknown)


def load_gemm(request: Request) -> Model:
    """Build the matrix product that `gemm:MxKxN` names."""
    sizes = re.split(r"\s*[xX×]\s*", request.spec.partition(":")[2].strip())
    if len(sizes) != 3 or not all(
        re.fullmatch(r"[0-9]{1,10}", size) and 1 <= int(size) <= _MAX_GEMM_SIZE for size in sizes
    ):
        raise Error(
            f"'{request.spec}' is not a GEMM. Write gemm:MxKxN with three sizes from 1 to "
            f"{_MAX_GEMM_SIZE:,}, such as gemm:512x768x3072."
        )
    m, k, n = map(int, sizes)
    return _build(GEMM, request, m=m, k=k, n=n, is_int8=request.dtype == "int8")


def _bare(name: str) -> str:
    return re.sub(r"[-_]", "", name.lower())


def _build(entry: BuiltIn, request: Request, **arguments: object) -> Model:
    request.refuse_options_but(entry.options)
    options = {name: request.options.get(name, DEFAULT_OPTIONS[name]) for name in entry.options}
    builder = pkgutil.resolve_name(f"{__package__}.{entry.builder}")
    with torch.device("meta"):
        blueprint: Blueprint = builder(**entry.arguments, **options, **arguments)
    return realise(blueprint, request, options)


def realise(blueprint: Blueprint, request: Request, options: Mapping[str, int]) -> Model:
    """Draw the weights and inputs, unless the request is for none."""
    examples, count = (*blueprint.inputs, *blueprint.labels), len(blueprint.inputs)
    inputs = tuple(example.meta() for example in examples)
    if request.weights:
        tensors = (*inputs, *blueprint.module.state_dict().values())
        _refuse_if_beyond_host_memory(request.spec, sum(tensor.nbytes for tensor in tensors))
        draw_weights(blueprint, request.seed)
        inputs = tuple(example.draw(request.seed, i) for i, example in enumerate(examples))
    objective = Objective(blueprint.loss, inputs[count:]) if blueprint.labels else None
    return Model(blueprint.module.eval(), inputs[:count], options=options, objective=objective)


def _refuse_if_beyond_host_memory(spec: str, needed_bytes: int) -> None:
    host_bytes = psutil.virtual_memory().total
    if needed_bytes > host_bytes:
        raise Error(
            f"The weights and inputs of {spec} take {needed_bytes / 2**30:,.1f} GiB, and this "
            f"computer has {host_bytes / 2**30:,.1f} GiB. Use --no-weights to time it without them."
        )
