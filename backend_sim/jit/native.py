"""Calls a compiled function: finds or makes its object code, loads it, and passes the arguments."""

import ctypes
import hashlib
import inspect
import pickle
import threading
from array import array
from collections.abc import Callable
from functools import update_wrapper
from pathlib import Path
from typing import Any, get_args

from npucc.backend_sim.jit import cache, process
from npucc.backend_sim.jit.arguments import Layout, flatten

ENTRY_SYMBOL = "npucc_entry"

# numba's calling convention: where to put the result and an exception, and then the arguments.
_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_SUCCESS = (0, -2)  # with a value, and with None
_LOADING = threading.Lock()
_engines: list[Any] = []  # they own the memory that the code lies in


def compile_in_child(function: Callable[..., Any], layout: Layout) -> bytes:
    """Have another process compile a function, and return the object code."""
    request = pickle.dumps((function.__module__, function.__name__, layout))
    return process.run("npucc.backend_sim.jit.compiler", request)


class NativeFunction:
    """A function that is compiled for each layout of arguments that it is called with."""

    compile_object = staticmethod(compile_in_child)

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function)
        self._function = function
        self._returns = function.__annotations__["return"]
        self._result_words = len(get_args(self._returns))  # 0 unless it returns a tuple
        self._entries: dict[Layout, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        # The first word takes an exception, and the next ones the result.
        first_argument = 1 + max(self._result_words, 1)
        words = [0] * first_argument
        layout = flatten(arguments, words)
        entry = self._entries.get(layout) or self._load(layout)
        frame = array("q", words)
        address = frame.buffer_info()[0]
        if entry(address + 8, address, address + 8 * first_argument) not in _SUCCESS:
            raise RuntimeError(f"The compiled code of {self._function.__name__} raised an error.")
        if self._result_words:
            return tuple(frame[1:first_argument])
        return self._returns and self._returns(frame[1])

    def _load(self, layout: Layout) -> Any:
        import llvmlite.binding as llvm

        function = self._function
        digest = hashlib.sha256(Path(inspect.getfile(function)).read_bytes())
        digest.update(f"{layout} {llvm.get_host_cpu_name()} {host_features()}".encode())
        name = f"{function.__module__}.{function.__name__}-{digest.hexdigest()[:16]}"
        code = cache.cached(name, lambda: self.compile_object(function, layout))
        with _LOADING:
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _engines.append(engine)
            self._entries[layout] = _Entry(engine.get_function_address(ENTRY_SYMBOL))
        return self._entries[layout]


def host_features() -> str:
    """List this processor's instruction set extensions, as far as LLVM can tell them."""
    import llvmlite.binding as llvm

    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:
        return ""


def target_machine() -> Any:
    """Make LLVM's description of this processor."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"  # as numba chooses
    return target.create_target_machine(
        llvm.get_host_cpu_name(), host_features(), opt=2, reloc=relocation, jit=True
    )
