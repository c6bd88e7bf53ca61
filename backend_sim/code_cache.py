"""Where compiled code is kept between runs. Losing it costs time, and never a run."""

import fcntl
import os
import stat
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

_settings: Any = numba.config  # numba's type stubs do not know the settings' names


def writable_folder(name: str) -> Path | None:
    """In the user's cache; where that is read-only, among the temporary files."""
    for root in (_users_cache, _private_temporary):
        with suppress(OSError, RuntimeError):
            folder = root() / name
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    warnings.warn(
        "The simulator is compiled on every run, since no cache can be written. Set "
        "NUMBA_CACHE_DIR to a writable folder.",
        stacklevel=1,
    )
    return None


def _users_cache() -> Path:
    root = _settings.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root, "npucc")


def _private_temporary() -> Path:
    """What is cached gets run, so nobody else may have made the folder, or be able to change it."""
    root = Path(tempfile.gettempdir(), f"npucc-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise PermissionError(root)
    return root


class CodeCache(FunctionCache):
    """numba's cache, made safe against damage, a full disk and other processes."""

    def __init__(self, function: Any, folder: Path) -> None:
        # numba reads the folder once, here; putting it back leaves the user's own functions alone.
        users_folder, _settings.CACHE_DIR = _settings.CACHE_DIR, str(folder)
        try:
            super().__init__(function)
        finally:
            _settings.CACHE_DIR = users_folder

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            with self._locked():
                return super().load_overload(signature, context)
        except Exception:  # unpickling damaged bytes can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            with self._locked():
                super().save_overload(signature, compiled)
        except OSError as error:
            message = f"The compiled simulator cannot be kept for the next run: {error.strerror}."
            warnings.warn(message, stacklevel=1)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Without it, two processes could file different code under one number."""
        os.makedirs(self.cache_path, exist_ok=True)
        descriptor = os.open(self.cache_path, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
