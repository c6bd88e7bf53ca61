"""Keeps compiled code between runs. Losing it costs time, and never a run.

Compiled code holds its callees and the constants that it names, so the cache's folder is named
after a hash of every source that can be compiled.
"""

import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_SIMULATOR = Path(__file__).parents[1]
_CONSTANTS_FILE = "state.py"
_COMPILED_FROM_IR = ("cycles.py", "isa.py", "space.py")
_CHECKSUM_BYTES = 32
_DAY_SECONDS = 24 * 3600
_UNUSED_DAYS = 14  # after which the code of another version of the sources is deleted


def cached(name: str, compile_code: Callable[[], bytes]) -> bytes:
    """Return the code of that name. If it is missing or damaged, one process compiles it."""
    if (folder := code_folder()) is None:
        return compile_code()
    path = folder / f"{name}.o"
    if code := _read(path):
        return code
    with _locked(path.with_suffix(".lock")):
        if not (code := _read(path)):
            _write(path, code := compile_code())
    return code


def holds(function_name: str) -> bool:
    """Tell whether the cache has code for a function, which is named with its module."""
    folder = code_folder()
    return folder is not None and any(folder.glob(f"{function_name}-*.o"))


@cache
def code_folder() -> Path | None:
    """Find the folder of these sources: in the user's cache, or else among the temporary files."""
    name = _sources_digest()
    for root in (_users_cache, _private_temporary):
        with suppress(OSError, RuntimeError):
            folder = root() / "engine" / name
            is_new = not folder.exists()
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            with suppress(OSError):
                os.utime(folder)  # marks it as in use
                if is_new:
                    _delete_unused(folder.parent)
            return folder
    warnings.warn(
        "The simulator is compiled on every run, since no cache can be written. Set "
        "XDG_CACHE_HOME to a writable folder.",
        stacklevel=1,
    )
    return None


def _sources_digest() -> str:
    digest = hashlib.sha256(os.environ.get("NUMBA_BOUNDSCHECK", "").encode())
    for path in sorted(_SIMULATOR.rglob("*.py")):
        source = path.read_bytes()
        if b"@jit" in source or path.name == _CONSTANTS_FILE or path.parent.name == "jit":
            digest.update(source)
    for name in _COMPILED_FROM_IR:
        digest.update((_SIMULATOR.parent / "ir" / name).read_bytes())
    return digest.hexdigest()[:16]


def _delete_unused(root: Path) -> None:
    for folder in root.iterdir():
        if folder.stat().st_mtime < time.time() - _UNUSED_DAYS * _DAY_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)


def _users_cache() -> Path:
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(root or Path.home() / ".cache", "npucc").absolute()


def _private_temporary() -> Path:
    """Make a folder that nobody else has made or can change, since what is cached gets run."""
    root = Path(tempfile.gettempdir(), f"npucc-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise PermissionError(root)
    return root


def _read(path: Path) -> bytes | None:
    """Read a file's code, unless the file is missing, damaged or still being written."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _write(path: Path, code: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)  # the cache may have been cleared meanwhile
        path.write_bytes(hashlib.sha256(code).digest() + code)
    except OSError as error:
        message = f"The compiled simulator cannot be kept for the next run: {error.strerror}."
        warnings.warn(message, stacklevel=1)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Wait until no other process holds the lock. Without one, work is only done twice."""
    descriptor = None
    try:
        with suppress(OSError):  # some network file systems have no locks
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)
