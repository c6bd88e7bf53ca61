"""From `--phase`, `--context` and `--weight-dtype` to a step and its example inputs."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from npucc.compiler.frontend.user_code import user_code
from npucc.errors import Error
from npucc.tools.workloads.catalogue import DEFAULT_OPTIONS, BuiltIn
from npucc.tools.workloads.llm.decoder import Decoder, Shape
from npucc.tools.workloads.llm.experts import RoutedExperts
from npucc.tools.workloads.llm.parallel import ShardedStep
from npucc.tools.workloads.llm.plan import Split
from npucc.tools.workloads.llm.step import LanguageStep
from npucc.tools.workloads.llm.weights import BITS, Quantized, QuantizedLinear
from npucc.tools.workloads.precision import FLOATS
from npucc.tools.workloads.request import Model, Request
from npucc.tools.workloads.seeding import Input

_CACHED_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
_AS_FORWARD_PASS = (
    "Leave out --phase, --context, --weight-dtype and --chips, to run it as one forward pass."
)


def load_decoder(entry: BuiltIn, request: Request) -> Model:
    """Build a step of a built-in shape, which never has weights."""
    arguments: Any = entry.arguments
    with torch.device("meta"):
        decoder = Decoder(Shape(**arguments))
    decoder.to(FLOATS[request.dtype or "fp32"])
    return as_step(LanguageStep, decoder, decoder.shape.vocabulary, request)


def hub_step(module: Any, request: Request) -> Model:
    """Make a step of a Hugging Face causal model that has its types. The module is changed."""
    from npucc.tools.workloads.llm import hub

    if towers := hub.remove_towers(module):
        warnings.warn(
            f"Prefill and decode run only the text of {request.spec}: {' and '.join(towers)} is "
            "left out, with any images or audio. Without --phase, --context, --weight-dtype and "
            "--chips, the whole model runs as one forward pass.",
            stacklevel=2,
        )
    _replace_modules(module, lambda _, each: hub.as_linear(each))
    vocabulary = module.config.get_text_config().vocab_size
    return as_step(hub.HubStep, module, vocabulary, request)


def is_causal_with_cache(module: Any) -> bool:
    """Tell whether a Hugging Face model can run as prefill and decode."""
    return _why_no_step(module) is None


def _why_no_step(module: Any) -> str | None:
    if module.config.is_encoder_decoder or not module.can_generate():
        return f"is a {type(module).__name__}, not a causal language model"
    kinds = getattr(module.config.get_text_config(), "layer_types", None) or ()
    if others := set(kinds) - _CACHED_LAYERS:
        return f"has layers of the kind '{min(others)}', whose state is not keys and values"
    return None


def refuse_unfit_hub_model(module: Any, request: Request) -> None:
    """Refuse a step that the model cannot run, before its weights are fetched."""
    if reason := _why_no_step(module):
        raise Error(f"{request.spec} {reason}. {_AS_FORWARD_PASS}")
    config = module.config.get_text_config()
    context, limit = _options(request)["context"], getattr(config, "max_position_embeddings", None)
    if limit and context > limit:
        raise Error(
            f"{request.spec} has {limit:,} positions. Keep --context and --seq within that."
        )
    if request.chips > 1:
        from npucc.tools.workloads.llm.hub import plan_of

        plan_of(module)


def as_step(
    kind: type[LanguageStep],
    module: nn.Module,
    vocabulary: int,
    request: Request,
) -> Model:
    """Make a prefill or decode step of a module that is in the request's dtype.

    With weights, a decode step's cache holds what PyTorch makes of the tokens before it.
    """
    options, chips = _options(request), request.chips
    step, seq = kind(module, options["context"]), options["seq"]
    if plan := step.plan() if chips > 1 else None:
        plan.require_even(module, chips, request.spec)
        plan.warn_of_whole_weights(module, chips, request.spec)
    if bits := BITS.get(request.options.get("weight_dtype", "")):

        def quantized(name: str, each: nn.Module) -> nn.Module | None:
            is_cut = plan and plan.split_of(name, each) in (Split.INPUTS, Split.EXPERTS)
            return _quantized(name, each, bits, chips if is_cut else 1)

        _replace_modules(module, quantized)
    step.eval()
    example = Input((options["batch"], seq), vocabulary)
    is_meta = next(module.parameters()).is_meta
    tokens = example.meta() if is_meta else example.draw(request.seed, 0)
    is_decode = options["phase"] == "decode"
    with user_code(f"Running {request.spec} with a cache of keys and values"):
        step.fill_cache(tokens[:, : max(seq - 1, 1) if is_decode else 1])
    if not step.cache:
        raise Error(f"{request.spec} keeps no keys and values. {_AS_FORWARD_PASS}")
    parts = ShardedStep(step, chips) if plan else None
    if not is_decode:
        return Model(step, (tokens,), options=options, parts=parts, dtype=request.dtype)
    inputs = tokens[:, -1:].clone(), torch.tensor(seq - 1, device=tokens.device)
    return Model(step, inputs, options=options, argument=seq - 1, parts=parts, dtype=request.dtype)


def _options(request: Request) -> dict[str, Any]:
    if request.dtype == "int8":
        raise Error(
            "Prefill and decode keep activations in floating point. In place of --dtype int8, "
            "use --weight-dtype int8."
        )
    given = request.options
    seq = given.get("seq", given.get("context", DEFAULT_OPTIONS["seq"]))
    context = given.get("context", seq)
    if seq > context:
        raise Error(f"--seq {seq} does not fit in a cache of --context {context}. Raise --context.")
    batch = given.get("batch", DEFAULT_OPTIONS["batch"])
    return {"phase": given.get("phase", "prefill"), "batch": batch, "seq": seq, "context": context}


def _quantized(name: str, module: nn.Module, bits: int, input_parts: int) -> nn.Module | None:
    if type(module) is nn.Linear:
        return QuantizedLinear(Quantized(module.weight, bits, name, input_parts), module.bias)
    if isinstance(module, RoutedExperts):
        stacks: Any = (module.gate_up_proj, module.down_proj)
        gate_up, down = (
            Quantized(stacks[0], bits, name),
            Quantized(stacks[1], bits, name, input_parts),
        )
        return RoutedExperts(gate_up, down, module.act_fn)
    return None


def _replace_modules(
    root: nn.Module, replacement: Callable[[str, nn.Module], nn.Module | None]
) -> None:
    for name, module in list(root.named_modules()):
        if (new := replacement(name, module)) is not None:
            root.set_submodule(name, new)
