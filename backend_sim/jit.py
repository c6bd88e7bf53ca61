"""The one way simulator code is handed to numba.

numba's own cache misses an edit to a callee in another file, so the cache lives in a folder named
after a hash of every source that can be compiled.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

from npucc.backend_sim.code_cache import CodeCache, writable_folder

Function = TypeVar("Function", bound=Callable[..., Any])

# numba's type stubs know neither the private `_nrt` option nor the settings' names.
_njit: Any = numba.njit
_settings: Any = numba.config

_SIMULATOR = Path(__file__).parent
_CONSTANTS_FILE = "state.py"  # compiled code holds the values of the constants it names
_JITTED_FROM_IR = ("cycles.py", "isa.py")


def jit(function: Function) -> Function:
    """Compile a function that allocates nothing.

    Reference counting is off: on array arguments it costs three times the useful work.
    """
    compiled = _njit(function, _nrt=False, nogil=True)
    if compiled is not function and (folder := _cache_folder()):  # numba can be switched off
        compiled._cache = CodeCache(function, folder)
    return cast(Function, compiled)


def jit_inner(function: Function) -> Function:
    """Let compiled code call a function, which stays plain Python for everyone else.

    It gets no entry point from Python and no cache file, which makes the first run much quicker.
    It is always inlined, since passing a tuple of arrays costs more than most functions' work.
    Division by zero is not checked.
    """
    register = register_jitable(_nrt=False, error_model="numpy", forceinline=True)
    return cast(Function, register(function))


@cache
def _cache_folder() -> Path | None:
    """Where compiled code is kept, or None if no place can be written."""
    digest = hashlib.sha256(f"{numba.__version__} {_settings.BOUNDSCHECK}".encode())
    for path in sorted(_SIMULATOR.rglob("*.py")):
        source = path.read_bytes()
        if b"@jit" in source or path.name == _CONSTANTS_FILE:
            digest.update(source)
    for name in _JITTED_FROM_IR:
        digest.update((_SIMULATOR.parent / "ir" / name).read_bytes())
    return writable_folder(digest.hexdigest()[:16])
