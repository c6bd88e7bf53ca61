"""Compiles a function and all that it calls to one object file. Only a child process imports this.

numba is used as a front end, from Python to LLVM's IR. Left alone, it would optimise each function
and generate its machine code again for every caller above it, which takes most of the time. So
importing this module switches numba's back end off for the whole process.
"""

import gc
import pickle
import sys
from collections.abc import Callable
from importlib import import_module
from itertools import accumulate
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import extending
from numba.core import cgutils, codegen, compiler, cpu, types
from numba.core.typing.templates import AttributeTemplate
from numba.np.arrayobj import populate_array

from npucc.backend_sim import jit
from npucc.backend_sim.jit.arguments import ArrayLayout, Layout, TupleLayout, word_count
from npucc.backend_sim.jit.native import ENTRY_SYMBOL, target_machine

# Passes for features that the simulator does not use: closures, array expressions and the like.
_NEEDLESS_PASSES = {
    "dead_branch_prune",
    "find_literally",
    "inline_closure_likes",
    "inline_inlinables",
    "inline_overloads",
    "literal_unroll",
    "LiteralPropagation",
    "make_function_op_code_to_jit_function",
    "nopython_rewrites",
    "rewrite_semantic_constants",
    "with_lifting",
}


class _ShortPipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [each for each in manager.passes if each[0].name() not in _NEEDLESS_PASSES]
        manager.finalize()
        return [manager]


_OPTIONS: Any = {
    "pipeline_class": _ShortPipeline,
    "_nrt": False,  # counting references to arrays costs three times the useful work
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
_WORD = ir.IntType(64)
_modules: list[Any] = []  # the IR of every function so far
_numba: Any = numba  # its type stubs lack the private options


def main() -> None:
    module, name, layout = pickle.load(sys.stdin.buffer)
    function = getattr(import_module(module), name).__wrapped__
    sys.stdout.buffer.write(compile_object(function, layout))


def compile_object(function: Callable[..., Any], layout: Layout) -> bytes:
    """Compile a function for a tuple of arguments, which it is given as a pointer to words."""
    while jit.CALLABLE:
        _register(*jit.CALLABLE.pop())
    unpack = _unpacker(layout)
    _register(function, function)
    entry = _numba.njit((types.voidptr,), **_OPTIONS)(lambda words: function(*unpack(words)))
    (compiled,) = entry.overloads.values()
    return _object_code(compiled.fndesc.llvm_func_name)


def _register(name: Callable[..., Any], function: Callable[..., Any]) -> None:
    extending.overload(name, jit_options=_OPTIONS, strict=False)(lambda *arguments: function)


def _object_code(entry_name: str) -> bytes:
    """Link the IR of all functions, drop what the entry does not reach, and optimise the rest."""
    machine, module = target_machine(), _modules[0].clone()
    for other in _modules[1:]:
        module.link_in(other, preserve=True)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != entry_name:
            value.linkage = "internal"
    module.get_function(entry_name).name = ENTRY_SYMBOL
    # Level 1 takes half the time of level 3, and the engine runs within a tenth as quickly.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = True
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return bytes(machine.emit_object(module))


class _TupleReference(types.Type):
    """A named tuple that stays in the words it came in, so that it is passed as one pointer."""

    def __init__(self, layout: TupleLayout) -> None:
        offsets = accumulate(map(word_count, layout.items), initial=0)
        self.fields = dict(zip(layout.names, zip(layout.items, offsets, strict=False), strict=True))
        super().__init__(f"reference{hash(layout):x}")


extending.register_model(_TupleReference)(extending.models.OpaqueModel)


@extending.infer_getattr
class _FieldTypes(AttributeTemplate):
    key = _TupleReference

    def generic_resolve(self, reference: Any, name: str) -> Any:  # type: ignore[override]
        return _type_of(reference.fields[name][0]) if name in reference.fields else None


@extending.lower_getattr_generic(_TupleReference)
def _lower_field(context: Any, builder: Any, reference: Any, words: Any, name: str) -> Any:
    return _read(context, builder, words, *reference.fields[name])


def _unpacker(layout: Layout) -> Any:
    """Make the compiled function that reads values of this layout from a pointer to words."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _read(context, builder, arguments[0], layout, 0)

    return extending.intrinsic(lambda context, words: (_type_of(layout)(words), lower))


def _type_of(layout: Layout) -> Any:
    if isinstance(layout, ArrayLayout):
        return types.Array(_numba.from_dtype(layout.dtype), layout.dimensions, "C")
    if layout is None:
        return types.int64
    return _TupleReference(layout) if layout.names else types.Tuple([*map(_type_of, layout.items)])


def _read(context: Any, builder: Any, words: Any, layout: Layout, offset: int) -> Any:
    """Emit the code that reads a value, which starts `offset` words behind a pointer."""

    def address(number: int) -> Any:
        return builder.gep(builder.bitcast(words, _WORD.as_pointer()), [_WORD(offset + number)])

    def word(number: int) -> Any:
        value = builder.load(address(number))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    kind = _type_of(layout)
    if layout is None:
        return word(0)
    if isinstance(layout, ArrayLayout):
        array, item_bytes = context.make_array(kind)(context, builder), layout.dtype.itemsize
        shape = [word(1 + axis) for axis in range(layout.dimensions)]
        strides = [*accumulate(shape[:0:-1], builder.mul, initial=_WORD(item_bytes))][::-1]
        data = builder.inttoptr(word(0), array.data.type)
        populate_array(array, data, shape, strides, _WORD(item_bytes), meminfo=None)
        return array._getvalue()
    if layout.names:
        return builder.bitcast(address(0), cgutils.voidptr_t)
    offsets = accumulate(map(word_count, layout.items), initial=offset)
    items = zip(layout.items, offsets, strict=False)
    return context.make_tuple(builder, kind, [_read(context, builder, words, *i) for i in items])


def _switch_back_end_off() -> None:
    library: Any = codegen.CPUCodeLibrary
    context: Any = cpu.CPUContext
    library.add_llvm_module = lambda self, module: _modules.append(module)
    library.finalize = lambda self: None
    # numba wants a built-in function that equals no other, and only uses it as a key.
    context.get_executable = lambda *arguments: object().__sizeof__


gc.disable()  # the process is short-lived, and collecting would take a fifth of its time
sys.modules["scipy.linalg"] = None  # type: ignore[assignment]  # numba would look for BLAS
_switch_back_end_off()
