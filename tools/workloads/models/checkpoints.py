"""Quantised checkpoints: what their configs say, and their tensors as codes and scales."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npucc.compiler.formats.choice import WHOLE_ROW, Rule, Storage
from npucc.errors import Error
from npucc.ir.dtypes import DType
from npucc.ir.formats import Format
from npucc.ir.minifloats import E2M1_VALUES

_METHODS = ("fp8", "gptq", "awq", "compressed-tensors", "mxfp4")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of each of eight columns in its word
_LISTS = ("modules_to_not_convert", "ignore", "ignored_layers")


class Parts(NamedTuple):
    """A weight that is (elements - zeros) * scales * factor, all of one shape."""

    elements: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    factor: Tensor | None = None
    order: Tensor | None = None  # of the inputs, if its columns were sorted into their groups


@dataclass(frozen=True)
class Scheme:
    """What a `quantization_config` says."""

    method: str
    storage: Storage
    skipped: tuple[str, ...]  # names, or patterns after "re:"
    block_rows: int = 1
    zero_offset: int = 0
    reorders: bool = False
    has_own_head: bool = False  # whether the last layer is quantised too

    def covers(self, path: str) -> bool:
        def matches(name: str) -> bool:
            if name.startswith("re:"):
                return bool(re.match(name[3:], path))
            return Rule(name, {}).matches(path)

        is_head = path.rpartition(".")[2] == "lm_head"
        return not any(map(matches, self.skipped)) and (self.has_own_head or not is_head)


def scheme_of(settings: Mapping[str, Any], name: str) -> Scheme:
    """Read a `quantization_config`."""

    def refusal(what: str) -> Error:
        return Error(
            f"{name} is stored quantised {what}, which npucc does not read. It reads 4 and 8 bits "
            f"by {', '.join(_METHODS)}. Name the original model, and give a --weight-dtype."
        )

    method = str(settings.get("quant_method")).lower()
    skipped = tuple(each for key in _LISTS for each in settings.get(key) or ())
    if method == "mxfp4":
        return Scheme(method, Storage(Format.MXFP4, Format.MXFP4.block), skipped)
    if method == "fp8":
        rows, block = settings.get("weight_block_size") or (1, WHOLE_ROW)
        return Scheme(method, Storage(Format.FP8_GROUPS, block), skipped, rows)
    if method in ("gptq", "awq"):
        bits, layout = settings.get("bits", settings.get("w_bit")), settings.get("version", "gemm")
        layout = settings.get("checkpoint_format", "gptq") if method == "gptq" else str(layout)
        if (bits, layout.lower()) not in ((4, "gemm"), *((n, x) for n in (4, 8) for x in _GPTQ)):
            raise refusal(f"by {method}, in {bits} bits and as '{layout}'")
        form = Format.INT4 if bits == 4 else Format.INT8_GROUPS
        block = settings.get("group_size", settings.get("q_group_size", 128))
        has_zeros = method == "awq" or not settings.get("sym", True)
        storage, reorders = Storage(form, block, DType.F16, has_zeros), settings.get("desc_act")
        has_head = bool(settings.get("lm_head"))
        return Scheme(method, storage, skipped, 1, layout == "gptq", bool(reorders), has_head)
    if method != "compressed-tensors":
        raise refusal(f"by '{method}'")
    groups = list((settings.get("config_groups") or {}).values())
    weights = [group.get("weights") for group in groups]
    if not weights or not weights[0] or any(each != weights[0] for each in weights):
        raise refusal("by compressed-tensors, in no one format")
    if any(group.get("input_activations") for group in groups) or settings.get("kv_cache_scheme"):
        warnings.warn(
            f"Only the weights of {name} are taken as stored. --dtype and --kv-dtype quantise its "
            "activations and its cache.",
            stacklevel=2,
        )
    own = weights[0]
    rows, block = own.get("block_structure") or (1, own.get("group_size") or WHOLE_ROW)
    forms = {
        ("int", 4): Format.INT4,
        ("int", 8): Format.INT8_GROUPS,
        ("float", 8): Format.FP8_GROUPS,
    }
    forms["float", 4] = Format.NVFP4 if block == Format.NVFP4.block else Format.MXFP4
    if (kind := (own.get("type", "int"), own.get("num_bits"))) not in forms:
        raise refusal(f"by compressed-tensors, as {kind[0]} in {kind[1]} bits")
    storage = Storage(forms[kind], block, has_zeros=not own.get("symmetric", True))
    reorders = own.get("actorder") in ("group", True)
    return Scheme(method, storage, skipped, rows, reorders=reorders, has_own_head=True)


_GPTQ = ("gptq", "gptq_v2")


def quantized_weights(
    tensors: dict[str, Tensor], scheme: Scheme, name: str
) -> Iterator[tuple[str, Parts]]:
    """Take each quantised weight out of `tensors`, under the name that it has in a plain model."""
    for key in list(tensors):
        for suffix, (plain, unpack) in _UNPACKERS.items():
            is_narrow = key in tensors and (tensors[key].itemsize == 1 or suffix != ".weight")
            if key.endswith(suffix) and is_narrow:
                stem = key.removesuffix(suffix)
                try:
                    parts = _checked(unpack(_Layer(tensors, stem, scheme)), scheme.storage)
                except (KeyError, RuntimeError, IndexError, ValueError) as error:
                    cause = f"lacks {error}" if isinstance(error, KeyError) else "does not fit"
                    raise Error(
                        f"The checkpoint of {name} is damaged at '{key}': it {cause}"
                        f"{'' if isinstance(error, KeyError) else f' its config ({error})'}. "
                        "Fetch it again, or use --no-weights."
                    ) from None
                yield stem + plain, parts


@dataclass(frozen=True)
class _Layer:
    tensors: dict[str, Tensor]
    stem: str
    scheme: Scheme

    def take(self, *suffixes: str) -> Tensor:
        names = [self.stem + each for each in suffixes]
        return self.tensors.pop(next((each for each in names if each in self.tensors), names[0]))

    def optional(self, suffix: str) -> Tensor | None:
        return self.tensors.pop(self.stem + suffix, None)

    @property
    def bits(self) -> int:
        return self.scheme.storage.format.element.bits

    def fields(self, words: Tensor, axis: int) -> Tensor:
        """Unpack integers that fill their words from the low bits, offset by half their range."""
        if words.dtype is not torch.int32:
            raise ValueError(f"its words are {words.dtype}")
        fields = words.movedim(axis, -1).unsqueeze(-1) >> torch.arange(0, 32, self.bits).int()
        return ((fields & 2**self.bits - 1).flatten(-2) - 2 ** (self.bits - 1)).movedim(-1, axis)

    def spread(
        self, elements: Tensor, *by_block: Tensor | None, groups: Tensor | None = None
    ) -> Parts:
        """Give each element its block's scale and zero."""
        (rows, columns), block = elements.shape[-2:], self.scheme.storage.block
        block = columns if block == WHOLE_ROW else block

        def whole(part: Tensor) -> Tensor:
            part = part.reshape(-1, 1) if part.dim() < 2 else part
            height = rows if part.shape[-2] == 1 else self.scheme.block_rows
            if part.shape[-2:] != (-(-rows // height), -(-columns // block)):
                raise ValueError(f"{list(part.shape)} scales for {list(elements.shape)} weights")
            part = part.float().repeat_interleave(height, -2).repeat_interleave(block, -1)
            return part[..., :rows, :columns]

        parts = Parts(elements.float(), *(None if x is None else whole(x) for x in by_block))  # type: ignore[arg-type]
        if groups is None or torch.equal(groups.long(), torch.arange(columns) // block):
            return parts
        owners, order = groups.long().sort(stable=True)
        if not torch.equal(owners, torch.arange(columns) // block):
            raise ValueError("its g_idx does not give equal groups")
        return parts._replace(elements=parts.elements[:, order], order=order)


def _checked(parts: Parts, storage: Storage) -> Parts:
    if not (parts.scales.isfinite().all() and parts.elements.isfinite().all()):
        raise ValueError("it is not finite")
    if not storage.has_zeros and parts.zeros is not None and parts.zeros.any():
        raise ValueError("it has zero points, and is said to be symmetric")
    zeros = torch.zeros_like(parts.scales) if parts.zeros is None else parts.zeros
    return parts._replace(zeros=zeros if storage.has_zeros else None)


def _powers(exponents: Tensor) -> Tensor:
    return (
        exponents.view(torch.float8_e8m0fnu).float()
        if exponents.dtype is torch.uint8
        else exponents
    )


def _fp4(packed: Tensor) -> Tensor:
    codes = torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
    return torch.from_numpy(E2M1_VALUES).float()[codes.long()]


def _bytes(layer: _Layer) -> Parts:
    scales = _powers(layer.take(".weight_scale_inv", ".weight_scale"))
    return layer.spread(layer.take(".weight"), scales, layer.optional(".weight_zero_point"))


def _words(layer: _Layer) -> Parts:
    words, zeros = layer.take(".qweight"), layer.fields(layer.take(".qzeros"), 1)
    if layer.scheme.method == "awq":
        elements, zeros = (
            each.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1)
            for each in (layer.fields(words, 1), zeros)
        )
    else:
        elements, zeros = layer.fields(words, 0), zeros + layer.scheme.zero_offset
    scales, groups = layer.take(".scales"), layer.optional(".g_idx")
    return layer.spread(elements.t(), scales.t(), zeros.t(), groups=groups)


def _packed(layer: _Layer) -> Parts:
    packed, scales = layer.take(".weight_packed"), layer.take(".weight_scale")
    if layer.scheme.storage.format is Format.MXFP4:
        return layer.spread(_fp4(packed), _powers(scales))
    if layer.scheme.storage.format is Format.NVFP4:
        parts, factor = layer.spread(_fp4(packed), scales), 1 / layer.take(".weight_global_scale")
        return parts._replace(factor=factor.float().reshape(()).expand_as(parts.scales))
    rows, columns = layer.take(".weight_shape").tolist()
    zeros, groups = layer.optional(".weight_zero_point"), layer.optional(".weight_g_idx")
    if zeros is not None and zeros.dtype is torch.int32:
        zeros = layer.fields(zeros, 0)[:rows]
    return layer.spread(layer.fields(packed, 1)[:, :columns], scales, zeros, groups=groups)


def _blocks(layer: _Layer) -> Parts:
    parts = layer.spread(_fp4(layer.take("_blocks")).flatten(-2), _powers(layer.take("_scales")))
    return Parts(parts.elements.mT, parts.scales.mT)


# By the ending of its main tensor: the ending of the plain weight, and what unpacks it.
_UNPACKERS: dict[str, tuple[str, Callable[[_Layer], Parts]]] = {
    ".weight": (".weight", _bytes),
    ".qweight": (".weight", _words),
    ".weight_packed": (".weight", _packed),
    "_blocks": ("", _blocks),
}
