"""The cache's files. Losing one costs time and never a run, so no failure here is an error.

An entry is compressed with a checksum, and is replaced whole, so parallel runs need no lock.
"""

import gzip
import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Literal

from npucc import errors, files
from npucc.errors import Error

MAX_BYTES = 2**28  # of all shelves together; the least recently used go first

Shelf = Literal["workloads", "schedules", "steps"]
SHELVES: tuple[Shelf, ...] = ("workloads", "schedules", "steps")

_PACKAGES = ("backend_sim", "compiler", "configs", "ir", "tools")


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "npucc")


def key_of(*facts: object) -> str:
    """Name an entry by all that it depends on. npucc's own code is always among that."""
    text = json.dumps([code_digest(), *facts], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@cache
def code_digest() -> str:
    """Hash every source file of npucc, since its version number need not change with them."""
    digest = hashlib.sha256()
    for path in _source_files():
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _source_files() -> Iterator[Path]:
    yield from sorted(Path(errors.__file__).parent.glob("*.py"))
    for name in _PACKAGES:
        for root in import_module(f"npucc.{name}").__path__:
            yield from sorted(Path(root).rglob("*.py"))


def read(shelf: Shelf, key: str) -> bytes | None:
    """Give an entry's data, or None if it is missing or damaged."""
    path = folder() / shelf / key
    try:
        stored_key, _, data = gzip.decompress(path.read_bytes()).partition(b"\n")
    except (OSError, EOFError, zlib.error):
        return None
    with suppress(OSError):
        os.utime(path)
    return data if stored_key == key.encode() else None


def write(shelf: Shelf, key: str, data: bytes) -> None:
    with suppress(OSError, Error):
        (folder() / shelf).mkdir(parents=True, exist_ok=True)
        with files.atomic_write(folder() / shelf / key) as file:
            file.write(gzip.compress(key.encode() + b"\n" + data, compresslevel=1))
        _evict()


def _evict() -> None:
    entries = [each for shelf in SHELVES for each in _entries(folder() / shelf)]
    excess_bytes = sum(status.st_size for _, status in entries) - MAX_BYTES
    for path, status in sorted(entries, key=lambda entry: entry[1].st_mtime_ns):
        if excess_bytes > 0:
            path.unlink(missing_ok=True)
            excess_bytes -= status.st_size


def _entries(root: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for parent, _, names in os.walk(root):
        for name in names:
            with suppress(OSError):  # another run may have removed it
                yield Path(parent, name), os.lstat(os.path.join(parent, name))


def usage() -> dict[str, tuple[int, int]]:
    """Count the files and bytes on each shelf. All else in the folder is the compiled simulator."""
    counts = dict.fromkeys((*SHELVES, "simulator"), (0, 0))
    for path, status in _entries(root := folder()):
        part = name if (name := path.relative_to(root).parts[0]) in SHELVES else "simulator"
        counts[part] = counts[part][0] + 1, counts[part][1] + status.st_size
    return counts


def clear() -> None:
    """Remove everything in the cache's folder, which may itself be a link."""
    for path in folder().glob("*"):
        with files.os_errors("remove", path), suppress(FileNotFoundError):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
