"""Runs the simulator's inner loops as machine code.

numba compiles a function on first use, in a process of its own, to an object file that is cached.
Running that file needs only LLVM's loader, so a warm run never imports numba. With
NUMBA_DISABLE_JIT=1 the functions run as plain Python, which helps in debugging.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

from npucc.backend_sim.jit.native import NativeFunction

Function = TypeVar("Function", bound=Callable[..., Any])

IS_ENABLED = os.environ.get("NUMBA_DISABLE_JIT", "0") in ("", "0")

# What compiled code may call: each object that a module names, with the function behind it.
CALLABLE: list[tuple[Callable[..., Any], Callable[..., Any]]] = []


def jit(function: Function) -> Function:
    """Compile a module-level function that Python calls. Compiled code can call it too.

    It takes integers, C-contiguous arrays and named tuples of those, and allocates nothing. It
    returns what its annotation says: nothing, a bool, an integer or a tuple of integers.
    """
    if not IS_ENABLED:
        return function
    native = NativeFunction(function)
    CALLABLE.append((native, function))
    return cast(Function, native)


def jit_inner(function: Function) -> Function:
    """Let compiled code call a function, which stays plain Python for everyone else.

    Compiled code does not check for division by zero.
    """
    CALLABLE.append((function, function))
    return function
