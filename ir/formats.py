"""Number formats: how the operand of a product is stored, as codes with scales or positions."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from npucc.ir.dtypes import DType


class Element(NamedTuple):
    """A format's codes. Four-bit ones lie two to a byte, with the even one in the low half."""

    dtype: DType  # in which they are stored
    bits: int
    largest: float
    rounding: str  # the scalar operation that gives the nearest one


_I8, _I4 = Element(DType.I8, 8, 127, "round"), Element(DType.I8, 4, 7, "round")
_E4M3 = Element(DType.F8E4M3, 8, 448, "round_e4m3")
_E5M2 = Element(DType.F8E5M2, 8, 57344, "round_e5m2")
_E2M1 = Element(DType.U8, 4, 6, "round_e2m1")


class Format(Enum):
    """A value is its code times a scale. Binaries store the position: only append.

    So many elements along the summed axis as `block` says share a scale, of `scale_dtype` or else
    the model's type. Without blocks, a weight has a scale for each output and an activation has
    one in all. An array multiplies the format directly if it has a rate under `rate_key`.
    """

    element: Element
    block: int
    scale_dtype: DType | None
    rate_key: str

    INT8 = "int8", _I8, 0, DType.F32, "int8"
    FP8 = "fp8", _E4M3, 0, DType.F32, "fp8"
    FP8E5M2 = "fp8e5m2", _E5M2, 0, DType.F32, "fp8"
    INT8_GROUPS = "int8_groups", _I8, 128, None, ""
    INT4 = "int4", _I4, 128, None, "int4"
    FP8_GROUPS = "fp8_groups", _E4M3, 128, DType.F32, "fp8"
    MXFP8 = "mxfp8", _E4M3, 32, DType.F8E8M0, "mxfp8"
    MXFP4 = "mxfp4", _E2M1, 32, DType.F8E8M0, "mxfp4"
    NVFP4 = "nvfp4", _E2M1, 16, DType.F8E4M3, "nvfp4"  # under one more scale, in fp32

    def __new__(cls, label: str, *row: object) -> "Format":
        member = object.__new__(cls)
        member._value_ = label
        vars(member).update(zip(("element", "block", "scale_dtype", "rate_key"), row, strict=True))
        return member

    __hash__ = object.__hash__

    @property
    def label(self) -> str:
        return self.rate_key

    @property
    def accumulator(self) -> DType:
        return DType.I32 if self is Format.INT8 else DType.F32

    @property
    def bits(self) -> float:
        """The bits of an element with its share of a scale, in a model of 16 bits."""
        scale_bits = 8 * (self.scale_dtype or DType.BF16).size_bytes
        return self.element.bits + (scale_bits / self.block if self.block else 0)


@dataclass(frozen=True, slots=True)
class Encoding:
    """How operands were stored: the format of each that had one, and N and M of an N:M weight.

    On a product it decides the rate. On an op that expands an operand, it makes that op free where
    the array has the encoding, and so would do that work itself.
    """

    formats: tuple[Format, ...] = ()
    sparsity: tuple[int, ...] = ()


def encoding_fault(encoding: Encoding | None) -> str:
    """Say what is wrong with an encoding, if anything."""
    if encoding and len(encoding.formats) > 2:
        return "an encoding has a format for two operands at most"
    match encoding and encoding.sparsity:
        case None | ():
            return ""
        case (kept, among) if 0 < kept < among:
            return ""
    return "sparsity is N and M, with N from 1 and below M"
