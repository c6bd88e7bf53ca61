"""From `--phase` and `--context` to a step and its example inputs."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._export.utils import _compiling_state_context
from torch.nn import functional

from npucc.compiler.frontend.user_code import copy_with, user_code, without_values
from npucc.errors import Error
from npucc.tools.workloads.catalogue import DEFAULT_OPTIONS, BuiltIn
from npucc.tools.workloads.hub_inputs import example_call, image_tokens
from npucc.tools.workloads.llm.decoder import Decoder, Shape
from npucc.tools.workloads.llm.paged import PagedStep
from npucc.tools.workloads.llm.parallel import ShardedStep
from npucc.tools.workloads.llm.step import LanguageStep
from npucc.tools.workloads.paging import Paging
from npucc.tools.workloads.precision import FLOATS
from npucc.tools.workloads.request import Model, Objective, Request
from npucc.tools.workloads.seeding import Input

# Between our cache and transformers', as a share of the largest logit, by the bytes of a weight.
_AGREEMENT = {4: 2e-3, 2: 0.15}
_LONGEST_CONTEXT = 2**17  # that is served by default, if a model states no limit
_AS_FORWARD_PASS = "Leave out --phase, --context and --chips, to run it as one forward pass."


def load_decoder(entry: BuiltIn, request: Request) -> Model:
    """Build a step of a built-in shape, which never has weights."""
    arguments: Any = entry.arguments
    with torch.device("meta"):
        decoder = Decoder(Shape(**arguments))
    if request.train and request.options.keys() <= DEFAULT_OPTIONS.keys():
        return next_token_model(decoder, {**DEFAULT_OPTIONS, **request.options})
    decoder.to(FLOATS[request.dtype or "fp32"])
    if paging := request.paging:
        paging = replace(paging, context=paging.context or _LONGEST_CONTEXT)
        return _as_paged_step(PagedStep(decoder, paging, [0] * decoder.shape.layers), request)
    return as_step(LanguageStep, decoder, decoder.shape.vocabulary, request)


def next_token_model(module: nn.Module, sizes: Mapping[str, int]) -> Model:
    """Make a model without weights that learns to predict each next token."""

    def loss(_: nn.Module, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    tokens, labels = (Input((sizes["batch"], sizes["seq"]), 1).meta() for _ in range(2))
    return Model(module, (tokens,), options=sizes, objective=Objective(loss, (labels,)))


def hub_step(module: Any, request: Request) -> Model:
    """Make a step of a Hugging Face causal model that has its types. The module is changed."""
    from npucc.tools.workloads.llm import hub

    sources = {} if request.paging else _sources(module, request)
    is_decode = request.options.get("phase") == "decode" or request.paging
    if not sources and (towers := hub.remove_towers(module)) and not is_decode:
        warnings.warn(
            f"This prefill runs only the text of {request.spec}: {' and '.join(towers)} is left "
            "out, with any images or audio. It takes an image where the config says how many "
            "tokens that has, on one chip, with a --seq of more.",
            stacklevel=2,
        )
    if request.chips > 1:
        hub.route_experts(module)
        _replace_modules(module, lambda _, each: hub.as_linear(each))
    if request.paging:
        from npucc.tools.workloads.llm.hub_paged import PagedHubStep, windows_of

        paging = replace(request.paging, context=_served_context(module, request.paging))
        return _as_paged_step(PagedHubStep(module, paging, windows_of(module)), request)
    vocabulary = module.config.get_text_config(decoder=True).vocab_size
    return as_step(hub.HubStep, module, vocabulary, request, sources)


def _sources(module: Any, request: Request) -> dict[str, Any]:
    """Make what else a prefill reads: an encoder's input, or a prompt with an image."""
    config, given = module.config, request.options
    if not config.is_encoder_decoder:
        is_prefill = given.get("phase", "prefill") == "prefill" and "cached" not in given
        fits = 0 < image_tokens(config) < _options(request)["seq"]
        if not (is_prefill and fits and request.chips == 1):
            return {}
        given = _options(request)
    sizes = {name: given[name] for name in DEFAULT_OPTIONS if name in given}
    call = dict(example_call(module, replace(request, options=sizes)).kwargs)
    return {name: x for name, x in call.items() if name not in ("use_cache", "decoder_input_ids")}


def is_causal_with_cache(module: Any) -> bool:
    """Tell whether a Hugging Face model can run as prefill and decode."""
    return _why_no_step(module) is None


def _why_no_step(module: Any) -> str | None:
    from npucc.tools.workloads.llm.hub_cache import unknown_layer

    taken = inspect.signature(module.forward).parameters
    if not module.can_generate():
        return f"is a {type(module).__name__}, not a causal language model"
    if "cache" not in taken:
        return f"is a {type(module).__name__}, which takes none of transformers' caches"
    if kind := unknown_layer(module.config):
        return f"has layers with a {kind}, whose state npucc cannot keep"
    return None


def refuse_unfit_hub_model(module: Any, request: Request) -> None:
    """Refuse a step that the model cannot run, before its weights are fetched."""
    if reason := _why_no_step(module):
        raise Error(f"{request.spec} {reason}. {_AS_FORWARD_PASS}")
    limit = _most_positions(module)
    if request.paging:
        from npucc.tools.workloads.llm.hub_paged import why_not_paged

        context, flags = _served_context(module, request.paging), "--max-model-len"
        if reason := why_not_paged(module, context):
            raise Error(f"{request.spec} {reason}, so it cannot be served. Use npucc run --phase.")
    else:
        context = _options(request, module.config.is_encoder_decoder)["context"]
        flags = "--context and --seq"
    if limit and context > limit:
        raise Error(f"{request.spec} has {limit:,} positions. Keep {flags} within that.")
    if request.chips > 1:
        from npucc.tools.workloads.llm.hub import plan_of

        plan_of(module)


def _most_positions(module: Any) -> int:
    """Give the positions that a model's config allows; 0 if it does not say."""
    config = module.config.get_text_config(decoder=True)
    limit = getattr(config, "max_target_positions", getattr(config, "max_position_embeddings", 0))
    return max(limit or 0, 0)


def _served_context(module: Any, paging: Paging) -> int:
    return paging.context or _most_positions(module) or _LONGEST_CONTEXT


def _as_paged_step(step: PagedStep, request: Request) -> Model:
    parts = _split(step.eval(), request)
    with user_code(f"Running {request.spec} with a paged cache"):
        return replace(step.as_model(), parts=parts, dtype=request.dtype)


def _split(step: LanguageStep, request: Request) -> ShardedStep | None:
    """Give the step's parts, if it runs on several chips."""
    module, chips = step.model, request.chips
    if plan := step.plan() if chips > 1 else None:
        plan.require_even(module, chips, request.spec)
        plan.warn_of_whole_weights(module, chips, request.spec)

    return ShardedStep(step, chips) if plan else None


def as_step(
    kind: type[LanguageStep],
    module: nn.Module,
    vocabulary: int,
    request: Request,
    sources: Mapping[str, Tensor] | None = None,
) -> Model:
    """Make a prefill or decode step of a module that is in the request's dtype.

    With weights, a decode step's cache holds what PyTorch makes of the tokens before it.
    """
    has_encoder = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    options, sources = _options(request, has_encoder), dict(sources or {})
    step = kind(module, options["context"]).eval()
    parts = _split(step, request)
    is_decode, positions = options["phase"] == "decode", options["positions"]
    cached, count = options["cached"] or 0, 1 if has_encoder else options["seq"]
    if is_decode:
        cached, count = max(positions or [options["context" if has_encoder else "seq"] - 1]), 1
    example = Input((options["batch"], cached + count), vocabulary)
    tokens = example.meta() if next(module.parameters()).is_meta else example.draw(request.seed, 0)
    tokens = tokens if has_encoder else sources.pop("input_ids", tokens)
    inputs: tuple[Tensor, ...] = (tokens[:, cached:].clone(),)
    if is_decode or cached:
        inputs += (torch.tensor(positions or cached, device=tokens.device),)
    step.example_positions = positions
    with user_code(f"Running {request.spec} with its cache"):
        _prepare(step, tokens, cached, inputs, sources, request)
    return Model(
        *(step, inputs, sources if len(inputs) == 1 else {}, options),
        argument=cached if len(inputs) > 1 and not positions else None,
        parts=parts,
        dtype=request.dtype,
        state=tuple(name for name, _ in step.cache.named_buffers("cache")),
    )


def _prepare(
    step: Any, tokens: Tensor, cached: int, inputs: Any, sources: Any, request: Request
) -> None:
    """Fill the cache with the tokens before the step's, and see that the model goes on from it."""
    is_ours, goes_on = isinstance(step.model, Decoder), len(inputs) > 1
    is_whole = cached and not tokens.is_meta
    step.in_pytorch(tokens[:, : cached if is_whole else None if sources else 1], **sources)
    if not step.cache:
        raise Error(f"{request.spec} keeps no state between tokens. {_AS_FORWARD_PASS}")

    if is_ours:
        return
    if goes_on and (trial := without_values(step)):
        try:
            with _compiling_state_context():  # so that the model asks for no values, as in export
                trial.in_pytorch(*without_values(inputs))
        except Exception:  # if a mask does not mend it either, export will say what is wrong
            step.needs_mask = True
    if not (tokens.is_meta or step.example_positions) and (cached or not goes_on):
        own = copy_with(step, lambda each: each if isinstance(each, nn.Parameter) else each.clone())
        got = own.in_pytorch(*inputs, **({} if goes_on else sources))
        want = step.own_logits(tokens, cached, **sources)
        if (
            want.isfinite().all()
            and not (got - want).abs().max()
            <= _AGREEMENT[step.model.dtype.itemsize] * want.abs().max()
        ):
            raise Error(
                f"{request.spec} uses its cache in a way of its own: with a cache of fixed size it "
                f"gives other logits than in transformers. {_AS_FORWARD_PASS}"
            )


def _options(request: Request, has_encoder: bool = False) -> dict[str, Any]:
    """Settle a step's sizes. With an encoder, `seq` is the length of that one's input."""
    given = request.options
    positions, cached = tuple(given.get("positions", ())), given.get("cached", 0)
    phase = given.get("phase", "decode" if positions else "prefill")
    if (positions and phase != "decode") or (cached and (phase != "prefill" or has_encoder)):
        raise Error(
            "--positions is for a decode step, and --cached for the prefill of a causal model."
        )
    batch = given.get("batch", len(positions) or DEFAULT_OPTIONS["batch"])
    if positions and ("seq" in given or batch != len(positions)):
        raise Error("--positions has one for each sequence. Leave --seq and --batch out.")
    if has_encoder:
        seq, context = given.get("seq"), given.get("context", DEFAULT_OPTIONS["seq"])
    else:
        rest = given["context"] - cached if "context" in given else DEFAULT_OPTIONS["seq"]
        seq = max(positions) + 1 if positions else given.get("seq", max(rest, 1))
        context = given.get("context", cached + seq)
    if (needed := max(positions, default=0) + 1 if has_encoder else cached + seq) > context:
        asked = (
            f"--seq {seq}" if needed == seq and not positions else f"A sequence of {needed} tokens"
        )
        raise Error(f"{asked} does not fit in a cache of --context {context}. Raise --context.")
    sizes = {"batch": batch, "seq": seq, "context": context}
    return {"phase": phase, **sizes, "cached": cached or None, "positions": positions}


def _replace_modules(
    root: nn.Module, replacement: Callable[[str, nn.Module], nn.Module | None]
) -> None:
    for name, module in list(root.named_modules()):
        if (new := replacement(name, module)) is not None:
            root.set_submodule(name, new)
