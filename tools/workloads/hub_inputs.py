"""Example inputs for a Hugging Face model, from its config and the parameters of `forward`."""

import inspect
import warnings
from dataclasses import replace
from typing import Any

import torch

from npucc.errors import Error
from npucc.tools.workloads.catalogue import DEFAULT_OPTIONS
from npucc.tools.workloads.hub_labels import example_labels, start_training
from npucc.tools.workloads.request import Model, Request
from npucc.tools.workloads.seeding import Input

_IMAGE_SIZE = 224
_AUDIO_SAMPLES = 16_000
_AUDIO_FRAMES = 100
_CHOICES = 2
_MEDIA = ("pixel_values", "input_features", "input_values")
_POSITION_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions")


def example_call(module: Any, request: Request) -> Model:
    """Make seeded keyword inputs, and labels to train. With no mask, every token is attended to."""
    config, parameters = module.config, inspect.signature(module.forward).parameters
    names = _input_names(module, request)
    has_length = any(name.endswith("input_ids") or name == "input_values" for name in names)
    request.refuse_options_but(("batch", "seq") if has_length else ("batch",))
    options = {"batch": request.options.get("batch", DEFAULT_OPTIONS["batch"])}
    if has_length:
        options["seq"] = _length(config, names, request)
    kwargs: dict[str, Any] = {}
    for position, name in enumerate(names):
        example = _example(name, config, **options)
        if type(module).__name__.endswith("ForMultipleChoice"):
            example = replace(example, shape=(example.shape[0], _CHOICES, *example.shape[1:]))
        tensor = (
            example.meta() if module.device.type == "meta" else example.draw(request.seed, position)
        )
        kwargs[name] = tensor.to(module.dtype) if tensor.is_floating_point() else tensor
    if image_tokens(config) and "pixel_values" in names:
        _mark_image(kwargs["input_ids"], config, request)
    if request.train:
        kwargs |= example_labels(module, kwargs, request)
        start_training(module, request)
    if "use_cache" in parameters:
        kwargs["use_cache"] = False
    return Model(module, (), kwargs, options)


def _input_names(module: Any, request: Request) -> list[str]:
    config, parameters = module.config, inspect.signature(module.forward).parameters
    names = [name for name in ("input_ids", *_MEDIA) if name in parameters]
    if module.main_input_name not in names:
        raise Error(
            f"npucc cannot make up the input '{module.main_input_name}' of {request.spec}. Return "
            "the model and an example from a function, and name it as FILE.py:FUNCTION."
        )
    takes_placeholders = any(hasattr(config, f"{kind}_token_id") for kind in ("image", "audio"))
    if takes_placeholders and "input_ids" in names and len(names) > 1:
        has_image = image_tokens(config) and not request.train
        kept = ["input_ids", "pixel_values"] if has_image else ["input_ids"]
        left_out = [name for name in names if name not in kept]
        if left_out and module.device.type == "meta":
            reason = (
                "whose gradient has a shape that depends on the text."
                if request.train
                else "whose shape only its processor knows. To include that, give an example in "
                "FILE.py:FUNCTION."
            )
            warnings.warn(
                f"{request.spec} runs without {' and '.join(left_out)}, {reason}", stacklevel=2
            )
        names = [name for name in names if name in kept]
    if config.is_encoder_decoder and "decoder_input_ids" in parameters:
        names.append("decoder_input_ids")
    return names


def _setting(config: Any, *keys: str) -> Any:
    return next((value for key in keys if (value := getattr(config, key, None))), None)


def _text_config(config: Any) -> Any:
    return _setting(config, "text_config", "decoder") or config


def image_tokens(config: Any) -> int:
    """Count the tokens of the text that stand for an image, or 0 if the config does not say."""
    has_token = getattr(config, "image_token_id", None) is not None
    return (has_token and _setting(config, "image_seq_length", "mm_tokens_per_image")) or 0


def _length(config: Any, names: list[str], request: Request) -> int:
    if "input_values" in names and not any(name.endswith("input_ids") for name in names):
        return request.options.get("seq", _AUDIO_SAMPLES)
    text = _text_config(config)
    limit = _setting(text, *_POSITION_KEYS)
    is_unbounded = not limit or limit < 0 or _setting(text, "rope_parameters")
    default = DEFAULT_OPTIONS["seq"] + image_tokens(config)
    length = request.options.get("seq", default if is_unbounded else min(default, limit))
    if not is_unbounded and length > limit:
        raise Error(f"{request.spec} has {limit} positions, so --seq can be {limit} at most.")
    return length


def _example(name: str, config: Any, batch: int, seq: int = 0) -> Input:
    if name.endswith("input_ids"):
        return Input((batch, seq), _text_config(config).vocab_size)
    if name == "pixel_values":
        return _images(_setting(config, "vision_config", "encoder") or config, batch)
    audio = _setting(config, "audio_config", "encoder") or config
    bins = _setting(audio, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
    if name == "input_values":
        if bins and hasattr(audio, "max_length"):  # a spectrogram, despite its name
            return Input((batch, audio.max_length, bins))
        return Input((batch, _AUDIO_SAMPLES if config.is_encoder_decoder else seq))
    if hasattr(audio, "num_mel_bins") and hasattr(audio, "max_source_positions"):
        return Input((batch, bins, 2 * audio.max_source_positions))  # Whisper's stem halves it
    return Input((batch, _AUDIO_FRAMES, bins or 80))


def _images(config: Any, batch: int) -> Input:
    size = _setting(config, "image_size") or _IMAGE_SIZE
    images = Input(
        (_setting(config, "num_channels") or 3, *([size] * 2 if isinstance(size, int) else size))
    )
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    return replace(images, shape=(batch, *frames, *images.shape))


def _mark_image(ids: torch.Tensor, config: Any, request: Request) -> None:
    """Start each text with the tokens of one image."""
    count = image_tokens(config)
    if ids.shape[1] < count:
        raise Error(f"An image takes {count} tokens of {request.spec}, so --seq must be that many.")
    if not ids.is_meta:
        ids[ids == config.image_token_id] = int(config.image_token_id == 0)
        ids[:, :count] = config.image_token_id
