"""A Hugging Face model from a quantised checkpoint: its plain form, and its layers' formats."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from npucc.compiler.formats.choice import Checkpoint, Codes, Rule
from npucc.errors import Error
from npucc.ir.dtypes import DType
from npucc.tools.workloads.models.checkpoints import Parts, Scheme, quantized_weights

Load = Callable[[dict[str, Tensor], torch.dtype | None], nn.Module]  # from tensors, in a type


@dataclass(frozen=True)
class QuantizedModel:
    module: nn.Module  # with its weights expanded
    formats: list[Rule]
    checkpoint: Checkpoint = field(default_factory=dict)


def from_config(module: nn.Module, scheme: Scheme) -> QuantizedModel:
    """Find the layers that the scheme covers in a model without weights."""

    def is_stored(path: str, layer: nn.Module) -> bool:
        is_stack = path.endswith("experts") and any(p.dim() == 3 for p in layer.parameters(False))
        is_linear = type(layer).__name__ in ("Linear", "Conv1D") and scheme.method != "mxfp4"
        return (is_stack or is_linear) and scheme.covers(path)

    layers = {path: layer for path, layer in module.named_modules() if is_stored(path, layer)}
    for layer in (each for each in layers.values() if isinstance(each, nn.Linear)):
        if scheme.reorders:
            _reorder_inputs(layer, torch.empty(layer.in_features, dtype=torch.int64, device="meta"))
    return QuantizedModel(module, [Rule(path, {"weights": scheme.storage}) for path in layers])


def from_checkpoint(source: str, name: str, scheme: Scheme, load: Load) -> QuantizedModel:
    """Read the tensors. Each part goes through the model's loader, which may join or rename it."""
    plain = _tensors(source, name)
    has_wide_scales = any(t.dtype is torch.float32 and "scale" in key for key, t in plain.items())
    weights = dict(quantized_weights(plain, scheme, name))
    if not weights:
        raise Error(f"{name} has a quantization_config, but no quantised tensor. Remove that.")
    # NaN marks the tensors that are no quantised weights.
    others = {key: torch.tensor(torch.nan).expand(tensor.shape) for key, tensor in plain.items()}

    def as_parameters(number: int) -> dict[str, Tensor]:
        own: dict[str, Any] = {key: parts[number] for key, parts in weights.items()}
        if any(each is None for each in own.values()):
            return {}
        found = load(others | own, torch.float32).named_parameters()
        return {key: each.detach() for key, each in found if not each.isnan().any()}

    parts = [as_parameters(number) for number in range(len(Codes._fields))]
    module = load(plain | {key: _expanded(each) for key, each in weights.items()}, None)
    for key, each in weights.items():
        if each.order is not None:
            _reorder_inputs(_linear(module, key, name), each.order)
    storage = scheme.storage
    if storage.format.scale_dtype is None:
        storage = replace(storage, scale_dtype=_narrowest(parts[1], has_wide_scales))
    rules = [Rule(path, {"weights": storage}) for path in {k.rpartition(".")[0] for k in parts[0]}]
    checkpoint = {key: partial(_codes, parts, key) for key in parts[0]}
    return QuantizedModel(module, sorted(rules, key=lambda rule: rule.pattern), checkpoint)


def _narrowest(scales: Mapping[str, Tensor], are_wide: bool) -> DType:
    for dtype, own in () if are_wide else ((DType.F16, torch.half), (DType.BF16, torch.bfloat16)):
        if all(torch.equal(each.to(own).float(), each) for each in scales.values()):
            return dtype
    return DType.F32


def _codes(parts: list[dict[str, Tensor]], key: str) -> Codes:
    return Codes(*(each[key].numpy() if each else None for each in parts))  # type: ignore[arg-type]


def _expanded(parts: Parts) -> Tensor:
    values = (
        parts.elements if parts.zeros is None else parts.elements - parts.zeros
    ) * parts.scales
    return (values if parts.factor is None else values * parts.factor).contiguous()


def _linear(module: nn.Module, key: str, name: str) -> nn.Module:
    if not isinstance(layer := dict(module.named_modules()).get(key.rpartition(".")[0]), nn.Linear):
        raise Error(
            f"'{key}' of {name} has its inputs in another order, which only a Linear layer can. "
            "Use --no-weights."
        )
    return layer


def _reorder_inputs(layer: nn.Module, order: Tensor) -> None:
    layer.register_buffer("input_order", order, persistent=False)
    layer.register_forward_pre_hook(_reordered)


def _reordered(layer: Any, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].index_select(-1, layer.input_order)


def _tensors(source: str, name: str) -> dict[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file
    from transformers.utils import cached_file

    def path_of(file: str, must_exist: bool = True) -> Any:
        return cached_file(source, file, _raise_exceptions_for_missing_entries=must_exist)

    try:
        index = path_of("model.safetensors.index.json", must_exist=False)
        listed = json.loads(Path(index).read_bytes())["weight_map"].values() if index else None
        paths = [path_of(file) for file in sorted(set(listed or ["model.safetensors"]))]
        return {key: tensor for path in paths for key, tensor in load_file(path).items()}
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise Error(
            f"Cannot read the safetensors files of {name}: {str(error).splitlines()[0]}. Fetch "
            "them again, or use --no-weights."
        ) from error
