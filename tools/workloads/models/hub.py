"""Hugging Face models: `hf:ID`, where ID is a hub id or a folder. Their code is never run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from npucc.compiler.frontend.user_code import user_code
from npucc.errors import Error
from npucc.tools.workloads.catalogue import DEFAULT_OPTIONS
from npucc.tools.workloads.llm.loading import hub_step, refuse_unfit_hub_model
from npucc.tools.workloads.models.hub_inputs import example_call
from npucc.tools.workloads.precision import FLOATS
from npucc.tools.workloads.request import Model, Request

_NAMES_SHOWN = 3


def load_hub(request: Request) -> Model:
    """The class that the model was saved from, on example inputs that suit it."""
    config = load_config(request)
    module = build(config, request)
    is_step = request.chips > 1 or not request.options.keys() <= DEFAULT_OPTIONS.keys()
    # A bad option is refused before the weights are fetched.
    (refuse_unfit_hub_model if is_step else example_call)(module, request)
    if request.weights:
        module = load_weights(type(module), config, request)
    return (hub_step if is_step else example_call)(module.eval(), request)


def load_config(request: Request) -> Any:
    """Fetches the config and nothing else."""
    with _transformers(f"Reading the config of {request.spec}") as transformers:
        source = _source(request)
        try:
            settings, _ = transformers.PreTrainedConfig.get_config_dict(source)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise Error(
                f"Cannot read the config of {request.spec}: {cause}. ID is a model on the hub, "
                "such as google-bert/bert-base-uncased, or a folder with a config.json."
            ) from error
        kind = settings.get("model_type")
        if kind not in transformers.CONFIG_MAPPING:
            raise Error(
                f"{request.spec} has no config.json with a model_type that transformers "
                f"{transformers.__version__} knows (found: {kind}), and npucc never runs code from "
                "a model's repository. Build it yourself in FILE.py:FUNCTION."
            )
        if settings.get("quantization_config"):
            raise Error(
                f"{request.spec} is stored quantised. Name the original, and use --dtype int8."
            )
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    _without_cache(config)
    return config


def _without_cache(config: Any) -> None:
    """One forward pass keeps no cache. A config may also name an attention kernel on the hub."""
    if hasattr(config, "use_cache"):
        config.use_cache = False
    config._attn_implementation = None
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            _without_cache(part)


def build(config: Any, request: Request) -> nn.Module:
    """The model on the meta device."""
    with _transformers(f"Building {request.spec}") as transformers, torch.device("meta"):
        dtype = FLOATS[request.dtype] if request.dtype else config.dtype
        for name in config.architectures or ():
            kind: Any = getattr(transformers, name, None)
            if transformers.PreTrainedModel in getattr(kind, "__mro__", ()):
                return kind._from_config(config, dtype=dtype)
        return transformers.AutoModel.from_config(config, dtype=dtype, trust_remote_code=False)


def load_weights(kind: Any, config: Any, request: Request) -> nn.Module:
    """Transformers would fill in at random what a checkpoint lacks; here that is an error."""
    with _transformers(f"Loading the weights of {request.spec}"):
        try:
            module, found = kind.from_pretrained(
                _source(request),
                config=config,
                dtype=config.dtype or "auto",
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        except OSError as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise Error(
                f"Cannot load the weights of {request.spec}: {cause}. Use --no-weights to time "
                "it from its config alone."
            ) from error
    faults = sorted({*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])})
    if faults:
        more = f" and {len(faults) - _NAMES_SHOWN} more" if len(faults) > _NAMES_SHOWN else ""
        raise Error(
            f"The checkpoint of {request.spec} does not fit {kind.__name__}: it lacks, or has in "
            f"another shape, {', '.join(faults[:_NAMES_SHOWN])}{more}. Correct its config.json, "
            "or use --no-weights."
        )
    return module


def _source(request: Request) -> str:
    source = os.path.expanduser(request.spec.partition(":")[2].strip())
    if not source:
        raise Error("Name a model, as in hf:google-bert/bert-base-uncased or hf:FOLDER.")
    if (os.path.isabs(source) or source.startswith(".")) and not os.path.isdir(source):
        raise Error(f"{source} is not a folder. Name the one that holds the model's config.json.")
    return source


@contextmanager
def _transformers(doing: str) -> Iterator[Any]:
    """The library, without its own logs and progress bars."""
    try:
        import transformers
    except ImportError as error:
        raise Error("hf: models need transformers. Install it: pip install transformers") from error
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with user_code(doing):
            yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
