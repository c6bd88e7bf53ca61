"""Inputs and outputs as `.npz` files. Arrays go by the manifest's names, or by position."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import psutil

from npucc import errors, files
from npucc.errors import Error, suggestion
from npucc.ir.dtypes import DType
from npucc.ir.manifest import Tensor
from npucc.tools.checking.compare import compare_arrays
from npucc.tools.checking.verdicts import Check

# Arrays of a wrong type or shape are still read, so that the message can say what is wrong.
_WIDEST_BYTES = 8
_SPARE_BYTES = 2**27


def read_arrays(
    path: files.PathLike, tensors: Sequence[Tensor], kind: str
) -> dict[str, np.ndarray]:
    limit_bytes = _SPARE_BYTES + sum(_WIDEST_BYTES * prod(tensor.shape) for tensor in tensors)
    return by_tensor(path, open_arrays(path, limit_bytes), tensors, kind)


def by_tensor(
    path: files.PathLike, stored: Mapping[str, np.ndarray], tensors: Sequence[Tensor], kind: str
) -> dict[str, np.ndarray]:
    """Return a file's arrays, each under the name of the tensor that it is."""
    names = {f"arr_{position}": tensor.name for position, tensor in enumerate(tensors)}
    names |= {tensor.name: tensor.name for tensor in tensors}
    narrow = {t.name: t.dtype for t in tensors if t.dtype is DType.BF16 or t.dtype.is_fp8}
    arrays = {}
    for key, array in stored.items():
        if key not in names:
            raise Error(
                f"{path} has an array '{key}', but the program's {kind}s are "
                f"{', '.join(tensor.name for tensor in tensors)}.{suggestion(key, names)} "
                "Use those names, or give the arrays by position."
            )
        if names[key] in arrays:
            raise Error(
                f"{path} gives {kind} '{names[key]}' by name and by position. Give it once."
            )
        if names[key] in narrow and array.dtype.kind in "Vf":
            # numpy saves these types as raw bytes; npucc saves them as float32.
            dtype = narrow[names[key]]
            is_raw = array.dtype == np.dtype(f"V{dtype.size_bytes}")
            array = (array.view if is_raw else array.astype)(dtype.numpy)
        arrays[names[key]] = array.astype(array.dtype.newbyteorder("="), copy=False)
    if not arrays and tensors:
        raise Error(f"{path} holds no arrays. Save the program's {kind}s in it with numpy.savez.")
    return arrays


def read_inputs(path: files.PathLike, tensors: Sequence[Tensor]) -> list[np.ndarray]:
    arrays = read_arrays(path, tensors, "input")
    if missing := [tensor.name for tensor in tensors if tensor.name not in arrays]:
        raise Error(f"{path} has no array for input {', '.join(missing)}. Add it.")
    return [arrays[tensor.name] for tensor in tensors]


def write_arrays(path: files.PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    with files.atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            plain = (
                array.astype(np.float32)
                if array.dtype.name.startswith(("bfloat", "float8"))
                else array
            )
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, plain, allow_pickle=False)


def open_arrays(path: files.PathLike, limit_bytes: int | None = None) -> dict[str, np.ndarray]:
    """Read a `.npz` file, unless it unpacks to more than `limit_bytes` or the host's memory."""
    limit_bytes = limit_bytes or psutil.virtual_memory().total
    with files.os_errors("read", path), open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                assert archive.zip is not None
                size_bytes = sum(entry.file_size for entry in archive.zip.infolist())
                if size_bytes <= limit_bytes:
                    return {key: np.asarray(archive[key]) for key in archive.files}
        except Exception as error:  # numpy and each decompressor have errors of their own
            raise Error(
                f"{path} is not a .npz file of plain arrays. Write it with numpy.savez."
            ) from error
    raise Error(
        f"{path} unpacks to {size_bytes:,} bytes, and at most {limit_bytes:,} can be used. "
        "Is it the right file?"
    )


def require_version(
    path: files.PathLike, arrays: Mapping[str, np.ndarray], newest: int, kind: str
) -> None:
    """Refuse a file whose `format_version` is missing, or is not one from 1 to `newest`."""
    version = arrays.get("format_version", np.zeros(0))
    if version.size != 1 or version.dtype.kind not in "iu" or version.item() < 1:
        raise Error(f"{path} is not {kind}: that has format_version={newest} among its arrays.")
    errors.require_version(path, version.item(), newest)


@dataclass(frozen=True)
class OutputFiles:
    """Writes a run's outputs to `path`, and compares them with `wanted`, where those are given."""

    tensors: Sequence[Tensor]
    path: str | None
    wanted: Mapping[str, np.ndarray] | None
    observe: None = None  # without a graph, nothing inside the run can be judged

    def judge(self, outputs: Sequence[np.ndarray]) -> Check | None:
        named = {tensor.name: array for tensor, array in zip(self.tensors, outputs, strict=True)}
        if self.path:
            write_arrays(self.path, named)
        return None if self.wanted is None else compare_arrays(named, self.wanted)
