"""Reading and writing users' files: clear errors, and never a half-written file."""

import codecs
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from npucc.errors import Error

PathLike = str | os.PathLike[str]

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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


def read_bytes(path: PathLike, *, limit_bytes: int | None = None) -> bytes:
    """The file's contents, refused if longer than `limit_bytes`."""
    with os_errors("read", path), open(path, "rb") as file:
        data = file.read(-1 if limit_bytes is None else limit_bytes + 1)
    if limit_bytes is not None and len(data) > limit_bytes:
        raise Error(f"{path} is over {limit_bytes:,} bytes long. Is it the right file?")
    return data


def read_text(path: PathLike, *, limit_bytes: int | None = None) -> str:
    """The file's text with `\\n` line ends, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    return decode_text(read_bytes(path, limit_bytes=limit_bytes), path)


def decode_text(data: bytes, path: PathLike) -> str:
    """What `read_text` makes of these bytes."""
    for encoding in _likely_encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        text = text.removesuffix("\x1a")  # the end-of-file mark of old Windows tools
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise Error(f"{path} is not a text file. Check the name, or save it as UTF-8.")


def _likely_encodings(data: bytes) -> tuple[str, ...]:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return (encoding,)
    if len(data) >= 4 and not any(data[1:4:2]):
        return ("utf-16-le",)
    if len(data) >= 4 and not any(data[0:4:2]):
        return ("utf-16-be",)
    return ("utf-8-sig", "cp1252")


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` only when the block ends without an exception.

    A symbolic link is written through. A device or pipe, which cannot be replaced, is written
    directly.
    """
    with os_errors("write", path):
        if is_stream(path):
            with open(path, "ab") as stream:
                yield stream
            return
        target, temporary = _target_and_temporary(path)
        try:
            with open(temporary, "xb") as file:
                if target.exists():
                    shutil.copymode(target, temporary)
                yield file
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def check_writable(path: PathLike) -> None:
    """Raise now, before long work, what `atomic_write(path)` would raise after it."""
    with os_errors("write", path):
        if not is_stream(path):
            _, temporary = _target_and_temporary(path)
            temporary.touch(exist_ok=False)
            temporary.unlink()


def is_stream(path: PathLike) -> bool:
    """Whether `path` is a device or pipe. Raises for a folder or a write-protected file."""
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


def _target_and_temporary(path: PathLike) -> tuple[Path, Path]:
    target = Path(os.path.realpath(path))
    return target, target.with_name(f".npucc-{secrets.token_hex(6)}.tmp")
