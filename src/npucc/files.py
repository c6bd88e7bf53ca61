"""Reading and writing users' files: clear errors, and never a half-written file."""

import errno
import io
import math
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import charset_normalizer

from npucc.errors import Error

PathLike = str | os.PathLike[str]

MAX_FILE_BYTES = 2**28  # of a file that is read whole
_START_BYTES, _LINE_CHARACTERS = 2**20, 2**26  # of a file that is read line by line
_PROBE_BYTES = 2**12  # a disk with less room than this counts as full

_unfinished: set[Path] = set()

# The encodings that a file may have. Only the wide ones put zero bytes in text. A sample of one
# byte leaves the library nothing to weigh, so that valid UTF-8 is never taken for Windows-1252.
_NARROW: dict[str, Any] = {"cp_isolation": ["utf_8", "cp1252"], "steps": 1, "chunk_size": 1}
_WIDE: dict[str, Any] = {"cp_isolation": ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]}


@contextmanager
def os_errors(verb: str, path: PathLike) -> Iterator[None]:
    """Turn an OSError in the block into "Cannot VERB PATH: cause"."""
    if not os.fspath(path) or "\0" in os.fspath(path):
        raise Error(f"Cannot {verb} {os.fspath(path)!r}: that is not a file name.")
    try:
        yield
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        if error.errno == errno.ENOENT and not Path(path).parent.exists():
            cause = f"the folder {Path(path).parent} does not exist"
        elif error.errno == errno.EISDIR:
            cause = "it is a folder; name a file"
        raise Error(f"Cannot {verb} {path}: {cause}.") from error


def read_bytes(path: PathLike, *, limit_bytes: int = MAX_FILE_BYTES) -> bytes:
    """Read a whole file, and refuse one that is longer than `limit_bytes`."""
    with os_errors("read", path), open(path, "rb") as file:
        require_short(os.fstat(file.fileno()).st_size, limit_bytes, path)
        data = file.read(limit_bytes + 1)  # a pipe has no size
    require_short(len(data), limit_bytes, path)
    return data


def require_short(size_bytes: int, limit_bytes: int, path: PathLike) -> None:
    if size_bytes > limit_bytes:
        raise Error(f"{path} is over {limit_bytes:,} bytes long. Is it the right file?")


def read_text(path: PathLike, *, limit_bytes: int = MAX_FILE_BYTES) -> str:
    """Read a text file in UTF-8, UTF-16, UTF-32 or Windows-1252, with `\\n` line ends."""
    return decode_text(read_bytes(path, limit_bytes=limit_bytes), path)


def decode_text(data: bytes, path: PathLike) -> str:
    """Decode a file's bytes, and give its lines `\\n` ends. `path` names it in the error."""
    # Old Windows tools end a file with Ctrl-Z.
    text = str(_text_of(data, path)).removesuffix("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _text_of(data: bytes, path: PathLike) -> charset_normalizer.CharsetMatch:
    match = charset_normalizer.from_bytes(
        data,
        threshold=math.inf,  # tables and traces are text, however little they look like prose
        preemptive_behaviour=False,
        **(_WIDE if b"\0" in data else _NARROW),
    ).best()
    if match is None or "\0" in str(match):
        raise Error(f"{path} is not a text file. Check the name, or save it as UTF-8.")
    return match


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` only when the block ends without an exception.

    A symbolic link is written through. A device or pipe, which cannot be replaced, is written
    directly.
    """
    with os_errors("write", path):
        if is_stream(path):
            with open(path, "ab") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        with _temporary_beside(target) as temporary:
            with open(temporary, "xb") as file:
                if target.exists():
                    shutil.copymode(target, temporary)
                yield file
                # Some file systems find themselves full only now.
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, target)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def check_writable(path: PathLike) -> None:
    """Raise now, before long work, what `atomic_write(path)` would raise after it."""
    with os_errors("write", path):
        if not is_stream(path):
            beside = _temporary_beside(Path(os.path.realpath(path)))
            with beside as temporary, open(temporary, "xb") as file:
                file.write(bytes(_PROBE_BYTES))


def discard_unfinished() -> None:
    """Remove what `atomic_write` has begun, for a process that must end without unwinding."""
    for temporary in list(_unfinished):
        with suppress(OSError):
            temporary.unlink()


def is_stream(path: PathLike) -> bool:
    """Tell whether `path` is a device or pipe. Raises for a folder or a write-protected file."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        mode = None
    if os.fspath(path).endswith(os.sep) or (mode is not None and stat.S_ISDIR(mode)):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if mode is not None and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    # Standard output may be redirected to a file, which is then not ours to replace.
    is_descriptor = os.path.abspath(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/"))
    return mode is not None and (is_descriptor or not stat.S_ISREG(mode))


@contextmanager
def _temporary_beside(target: Path) -> Iterator[Path]:
    temporary = target.with_name(f".npucc-{secrets.token_hex(6)}.tmp")
    _unfinished.add(temporary)
    try:
        yield temporary
    finally:
        with suppress(OSError):
            temporary.unlink()
        _unfinished.discard(temporary)


def read_lines(path: PathLike) -> Iterator[str]:
    """Yield the lines of a text file of any length, in the encoding that its start has."""
    with os_errors("read", path), io.BufferedReader(io.FileIO(path), _START_BYTES) as file:
        start = file.peek(_START_BYTES)
        is_whole = len(start) < _START_BYTES and file.seekable()
        # A character may be cut at the end. Four bytes hold a whole one of the wide encodings.
        end = start.rfind(b"\n") + 1 if b"\0" not in start else len(start) // 4 * 4
        encoding = _text_of(start if is_whole else start[:end], path).encoding
        text = io.TextIOWrapper(file, "utf_8" if encoding == "ascii" else encoding, "replace")
        while line := text.readline(_LINE_CHARACTERS):
            if len(line) == _LINE_CHARACTERS:
                raise Error(f"{path} has a line of over {len(line):,} characters. Is it right?")
            yield line.removesuffix("\x1a").removesuffix("\n")
