"""Hugging Face models: `hf:ID`, where ID is a hub id or a folder. Their code is never run."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from npucc.compiler.frontend.user_code import user_code
from npucc.errors import Error
from npucc.tools.workloads.catalogue import DEFAULT_OPTIONS
from npucc.tools.workloads.hub_inputs import example_call
from npucc.tools.workloads.hub_types import listed_types
from npucc.tools.workloads.llm.loading import hub_step, is_causal_with_cache, refuse_unfit_hub_model
from npucc.tools.workloads.models import hub_quantized
from npucc.tools.workloads.models.checkpoints import Scheme, scheme_of
from npucc.tools.workloads.models.hub_errors import explain_hub_error, first_line
from npucc.tools.workloads.precision import FLOATS, with_types
from npucc.tools.workloads.request import Model, Request
from npucc.tools.workloads.spec import hub_source

_NAMES_SHOWN = 3
# For a config that names no class: transformers' tables of classes, in order of preference.
_STEP_HEADS = ("IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM")
_TRAINING_HEADS = (
    *("SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM"),
    *(*_STEP_HEADS, "IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION"),
)


def load_hub(request: Request) -> Model:
    """Load the class that the model was saved from, with example inputs that suit it."""
    if request.train and request.dtype:  # training keeps its weights in fp32
        request = replace(request, dtype="fp32")
    config = load_config(request)
    scheme = _take_quantization(config, request)
    module = build(config, request)
    if request.prefers_step and is_causal_with_cache(module) and not _is_step(request):
        request = replace(request, options={**request.options, "phase": "prefill"})
    # A bad option is refused before the weights are fetched.
    (refuse_unfit_hub_model if _is_step(request) else example_call)(module, request)
    stored = hub_quantized.from_config(module, scheme) if scheme else None
    if request.weights and not _is_config_alone(config, request):
        load = partial(load_weights, type(module), config, request)
        if scheme and request.chips > 1:
            raise Error(f"The codes of {request.spec} cannot be split. Add --no-weights.")
        if scheme:
            stored = hub_quantized.from_checkpoint(_source(request), request.spec, scheme, load)
        module = stored.module if stored else load()
    model = (hub_step if _is_step(request) else example_call)(module.eval(), request)
    if stored:
        model = replace(model, formats=stored.formats, checkpoint=stored.checkpoint)
    return replace(model, dtype=request.dtype)


def _is_step(request: Request) -> bool:
    """Tell whether the request is for a prefill or a decode step."""
    has_options = not request.options.keys() <= DEFAULT_OPTIONS.keys()
    return (
        (request.chips > 1 and not request.has_layout) or has_options or request.paging is not None
    )


def _is_config_alone(config: Any, request: Request) -> bool:
    """Tell, and warn, if the folder holds a config that was saved without any model."""
    folder = Path(_source(request))
    if config.architectures or not folder.is_dir():
        return False
    if any(path.suffix != ".json" and not path.name.startswith(".") for path in folder.iterdir()):
        return False
    warnings.warn(
        f"{request.spec} holds only a config, so it is timed without values.", stacklevel=2
    )
    return True


def load_config(request: Request) -> Any:
    """Fetch the model's config, and nothing else."""
    with _transformers(f"Reading the config of {request.spec}") as transformers:
        source = _source(request)
        try:
            settings, _ = transformers.PreTrainedConfig.get_config_dict(source)
        except Exception as error:  # the hub's client has errors of many kinds
            problem = explain_hub_error(error, source) or (
                f"{first_line(error)}. ID is a model on the hub, such as "
                "google-bert/bert-base-uncased, or a folder with a config.json."
            )
            raise Error(f"Cannot read the config of {request.spec}: {problem}") from error
        kind = settings.get("model_type")
        if kind not in transformers.CONFIG_MAPPING:
            raise Error(
                f"{request.spec} has no config.json with a model_type that transformers "
                f"{transformers.__version__} knows (found: {kind}), and npucc never runs code from "
                "a model's repository. Build it yourself in FILE.py:FUNCTION."
            )
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    _without_cache(config)
    return config


def _take_quantization(config: Any, request: Request) -> Scheme | None:
    """Remove a `quantization_config`, so that transformers builds the plain model."""
    parts = (config, *(getattr(config, name, None) for name in config.sub_configs))
    found = [vars(part).pop("quantization_config", None) for part in parts if part]
    if not (settings := next(filter(None, found), None)):
        return None
    if request.train:
        raise Error(f"{request.spec} is stored quantised. To train, name the original model.")
    try:
        return scheme_of(settings, request.spec)
    except (AttributeError, TypeError, ValueError) as error:
        raise Error(
            f"The quantization_config of {request.spec} is damaged: {error}. Correct config.json."
        ) from error


def _without_cache(config: Any) -> None:
    """Turn off the cache, which one forward pass does not need, and kernels from the hub."""
    if hasattr(config, "use_cache"):
        config.use_cache = False
    config._attn_implementation = None
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            _without_cache(part)


def build(config: Any, request: Request) -> nn.Module:
    """Build the model on the meta device, in the types that loading its weights would give."""
    with _transformers(f"Building {request.spec}") as transformers, torch.device("meta"):
        dtype = FLOATS[request.dtype] if request.dtype else config.dtype
        module = _model_class(transformers, config, request)._from_config(config, dtype=dtype)
        listed = listed_types(module, dtype)
        return with_types(module, listed) if listed else module


def _model_class(transformers: Any, config: Any, request: Request) -> Any:
    """Find the class that the config names, or else one with the head that the request needs."""
    for name in config.architectures or ():
        kind: Any = getattr(transformers, name, None)
        if transformers.PreTrainedModel in getattr(kind, "__mro__", ()):
            return kind
    heads = _STEP_HEADS if _is_step(request) else _TRAINING_HEADS if request.train else ()
    for name in (*(f"MODEL_FOR_{head}_MAPPING" for head in heads), "MODEL_MAPPING"):
        if kind := getattr(transformers, name).get(type(config), None):
            return kind[0] if isinstance(kind, tuple | list) else kind
    raise Error(
        f"The config.json of {request.spec} names no class of transformers. Give one under "
        '"architectures".'
    )


def load_weights(
    kind: Any, config: Any, request: Request, tensors: Any = None, dtype: Any = None
) -> nn.Module:
    """Load the checkpoint, or `tensors`. What they lack is an error, not made up."""
    with _transformers(f"Loading the weights of {request.spec}"):
        try:
            module, found = kind.from_pretrained(
                None if tensors else _source(request),
                state_dict=tensors,
                config=config,
                dtype=dtype or config.dtype or "auto",
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                use_kernels=False,  # kernels from the hub are code
            )
        except OSError as error:
            problem = explain_hub_error(error, _source(request)) or f"{first_line(error)}."
            raise Error(
                f"Cannot load the weights of {request.spec}: {problem} Use --no-weights to time "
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
    source = hub_source(request.spec)
    if not source:
        raise Error("Name a model, as in hf:google-bert/bert-base-uncased or hf:FOLDER.")
    is_path = os.path.isabs(source) or source.startswith(".") or os.path.exists(source)
    if is_path and not os.path.isdir(source):
        raise Error(f"{source} is not a folder. Name the one that holds the model's config.json.")
    return source


@contextmanager
def _transformers(doing: str) -> Iterator[Any]:
    """Import transformers, and silence its logs and progress bars within the block."""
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
