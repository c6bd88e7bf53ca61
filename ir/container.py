"""The `.npu` file: an uncompressed zip with fixed timestamps, and nothing in it that can run.

`manifest.json` and `code.bin`; unless compiled without weights, `constants.bin`, `state/N.bin` for
what state N starts as, and `examples/N.bin` for the example of input N if addresses depend on it.
A model that is split over chips has the constants and state of each further rank under `rankR/`.
"""

import json
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pydantic

from npucc import files
from npucc.errors import Error, require_version
from npucc.ir import version1
from npucc.ir.binary import Binary, RankWeights
from npucc.ir.encoding import decode, encode
from npucc.ir.manifest import FORMAT_VERSION, Manifest, Tensor
from npucc.ir.verify_code import verify_code
from npucc.ir.verify_manifest import manifest_faults

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_DESCRIPTOR_BYTES = 24  # the most that follows a member that was written to a pipe
_BYTES_AT_ONCE = 2**26  # Ctrl-C is noticed in between
_EXAMPLES_FOLDER = "examples"
_WRONG_DIRECTORY = "its directory does not match its members"
_MAX_MEMBER_BYTES = {"manifest.json": 2**26, "code.bin": 2**25}


def save_binary(binary: Binary, path: files.PathLike) -> None:
    members: dict[str, bytes | np.ndarray] = {
        "manifest.json": binary.manifest.model_dump_json().encode(),
        "code.bin": encode(binary.code),
    }
    for name, limit_bytes in _MAX_MEMBER_BYTES.items():
        if len(members[name]) > limit_bytes:
            raise Error(
                f"Cannot write {path}: its {name} would be over {limit_bytes:,} bytes long."
            )
    if binary.constants is not None:
        members["constants.bin"] = binary.constants
    members |= _members(_EXAMPLES_FOLDER, binary.manifest.inputs, binary.example_inputs)
    members |= _members("state", binary.manifest.state, binary.initial_state)
    for rank, part in enumerate(binary.other_ranks, 1):
        members[f"rank{rank}/constants.bin"] = part.constants
        members |= _members(f"rank{rank}/state", binary.manifest.state, part.initial_state)
    with files.atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            is_large = len(data) >= zipfile.ZIP64_LIMIT
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=is_large) as member:
                member.write(data)  # type: ignore[arg-type]


def load_binary(path: files.PathLike) -> Binary:
    """Open and verify a binary. Its weights stay in the file until they are used."""
    members = _map_members(path)
    try:
        binary = _without_weights(members)
        manifest = binary.manifest
        binary.check_runs_on(binary.config)
        for cause in manifest_faults(manifest, binary.config):
            raise ValueError(cause)
        if "constants.bin" in members:
            first, *others = (_weights(each, manifest, members) for each in _folders(manifest))
            binary = replace(binary, **vars(first), other_ranks=tuple(others))
    except KeyError as error:
        raise _damaged(path, f"it has no {error.args[0]}") from error
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, ("manifest", *fault["loc"])))
        raise _damaged(path, f"{where}: {fault['msg'].lower()}") from error
    except (ValueError, RecursionError) as error:
        raise _damaged(path, str(error)) from error
    except Error as error:
        raise Error(f"{path}: {error}") from error
    return binary


def _without_weights(members: Mapping[str, np.ndarray]) -> Binary:
    data, examples, field_counts = json.loads(members["manifest.json"].tobytes()), "", None
    if _version(data) == 1:
        data = version1.upgrade_manifest(data)
        examples, field_counts = version1.EXAMPLES_FOLDER, version1.FIELD_COUNTS
    manifest = Manifest.model_validate(data)
    code = decode(members["code.bin"].tobytes(), field_counts)
    verify_code(code, len(manifest.layers), [entry.pc for entry in manifest.entries])
    inputs = _arrays(examples or _EXAMPLES_FOLDER, manifest.inputs, members)
    return Binary(manifest, code, example_inputs=inputs)


def _folders(manifest: Manifest) -> Iterator[str]:
    """Name the folder of each chip that has weights of its own."""
    chips = manifest.mesh.chips if manifest.mesh.has_weights_by_rank else 1
    return (f"rank{rank}/" if rank else "" for rank in range(chips))


def _weights(folder: str, manifest: Manifest, members: Mapping[str, np.ndarray]) -> RankWeights:
    constants = members[f"{folder}constants.bin"]
    state = _arrays(f"{folder}state", manifest.state, members)
    if len(state) != len(manifest.state):
        raise ValueError("it lacks the initial content of its state")
    if len(constants) != manifest.constant_bytes:
        raise ValueError(f"{folder}constants.bin is not as long as the manifest says")
    return RankWeights(constants, state)


def _map_members(path: files.PathLike) -> dict[str, np.ndarray]:
    """Map each member's bytes in place, and test its checksum."""
    with files.os_errors("read", path), open(path, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            whole = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
            return _checked_members(archive, whole, path)
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
            raise _damaged(path, "it is cut short, or of another kind") from error


def _checked_members(
    archive: zipfile.ZipFile, whole: np.ndarray, path: files.PathLike
) -> dict[str, np.ndarray]:
    """Find the members in the file.

    No checksum covers the zip's directory, so it must account for the whole file.
    """
    members: dict[str, np.ndarray] = {}
    end = 0
    for entry in sorted(archive.infolist(), key=lambda entry: entry.header_offset):
        name, offset = entry.filename, entry.header_offset
        if entry.compress_type != zipfile.ZIP_STORED:
            raise _damaged(path, f"{name!r} is compressed")
        if not 0 <= offset - end <= _DESCRIPTOR_BYTES:
            raise _damaged(path, _WRONG_DIRECTORY)
        name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(whole.data, offset)
        offset += _LOCAL_HEADER.size
        if name in members or whole[offset : offset + name_bytes].tobytes() != name.encode():
            raise _damaged(path, _WRONG_DIRECTORY)
        if entry.file_size > (limit_bytes := _MAX_MEMBER_BYTES.get(name, entry.file_size)):
            raise _damaged(path, f"{name} is over {limit_bytes:,} bytes long")
        start = offset + name_bytes + extra_bytes
        end = start + entry.file_size
        members[name] = whole[start:end]
        if _checksum(members[name]) != entry.CRC:
            raise _damaged(path, f"{name!r} fails its checksum")
    if not 0 <= archive.start_dir - end <= _DESCRIPTOR_BYTES:
        raise _damaged(path, _WRONG_DIRECTORY)
    return members


def _checksum(data: np.ndarray) -> int:
    checksum = 0
    for start in range(0, len(data), _BYTES_AT_ONCE):
        checksum = zlib.crc32(data[start : start + _BYTES_AT_ONCE].data, checksum)
    return checksum


def _version(manifest: object) -> int:
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if not isinstance(version, int):
        raise ValueError("its manifest has no format_version")
    require_version("It", version, FORMAT_VERSION)
    return version


def _members(
    folder: str, tensors: Sequence[Tensor], arrays: Mapping[str, np.ndarray]
) -> dict[str, bytes]:
    present = ((n, tensor.name) for n, tensor in enumerate(tensors) if tensor.name in arrays)
    return {f"{folder}/{number}.bin": arrays[name].tobytes() for number, name in present}


def _arrays(
    folder: str, tensors: Sequence[Tensor], members: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    return {
        tensor.name: data.view(tensor.dtype.numpy).reshape(tensor.shape)
        for number, tensor in enumerate(tensors)
        if (data := members.get(f"{folder}/{number}.bin")) is not None
    }


def _damaged(path: files.PathLike, cause: str) -> Error:
    return Error(f"{path} is not a sound .npu binary: {cause}. Write it again with npucc compile.")
