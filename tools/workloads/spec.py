"""Telling which kind of MODEL a user has named. This needs no torch."""

import os
import re
from enum import Enum


class ModelKind(Enum):
    """The first pattern that matches the whole of MODEL says which kind it is."""

    GEMM = r"(?i)gemm(:(?![a-z_]\w*$).*|:mxkxn)?"
    HUB = r"(?i)hf:.*"
    EXPORTED = r"(?i).*\.pt2"
    LAYER_TABLE = r"(?i).*\.[ct]sv"
    FUNCTION = r"(?!(?i:https?://))(.*:.*|.*\.py)"
    BUILT_IN = r"(?s).*"


def kind_of_model(spec: str) -> ModelKind:
    return next(kind for kind in ModelKind if re.fullmatch(kind.value, spec.strip()))


def hub_source(spec: str) -> str:
    """Give the id or the folder that `hf:ID` names."""
    return os.path.expanduser(spec.partition(":")[2].strip())
