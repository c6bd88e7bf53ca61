"""Records every Python value that a model can reach, so that changes can be found and undone."""

import random
import sys
import sysconfig
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Contents = dict[Any, Any]

_MAX_ITEMS = 20_000  # of a container that is looked into; larger ones are data, not state
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_STREAMS = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
_DESCRIPTORS = (staticmethod, classmethod)
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_MODULE_TABLES = {name for name, v in vars(nn.Module()).items() if isinstance(v, dict | set)}
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_TRACING_ATTRIBUTES = ("_", "fake_", "real_tensor", "constant", "pytype", "dispatch_keys")


@dataclass(frozen=True)
class _Holder:
    """A holder reads and replaces the whole contents of one object. Tuples have no `write`."""

    read: Callable[[], Contents]
    write: Callable[[Contents], object] | None


class Snapshot:
    """A snapshot names each value by its path, such as `layers.0.history.1` or `global STEP`.

    It covers the module's attributes at any depth, the containers of a call, and the closures,
    globals and class attributes of users' code. Leaving a `with` block restores them all.
    """

    def __init__(self, module: nn.Module, call: Any = None, *, follows_code: bool = True) -> None:
        self.values: dict[str, Any] = {}
        self.outside: set[str] = set()  # the paths that are no attribute of the module
        self.streams: list[str] = []  # iterators and the like, which change where none can see
        self.closures: list[FunctionType] = []  # of users' code
        self._follows_code = follows_code
        self._places: dict[str, tuple[_Holder, Any, str]] = {}  # holder, key and parent's path
        self._saved: list[tuple[_Holder, Contents]] = []
        self._empty: list[Any] = []
        self._later: deque[tuple[str, Any]] = deque([("input", call)] if call else [])
        modules = list(module.named_modules())
        self._opened: dict[int, str] = {id(each): path for path, each in modules}
        self._is_outside = False
        for path, each in modules:
            self._open(path, each)
        self._is_outside = True
        while self._later:
            self._visit(*self._later.popleft())

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        for table in filter(None, self._empty):
            table.clear()
        for holder, contents in self._saved:
            if holder.write and not _are_same(holder.read(), contents):
                holder.write(contents)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {path: value for path, value in self.values.items() if isinstance(value, Tensor)}

    def is_intact(self) -> bool:
        saved = (_are_same(holder.read(), contents) for holder, contents in self._saved)
        return not any(self._empty) and all(saved)

    def put(self, path: str, value: Any) -> None:
        """Store `value` at `path` in the model itself. A tuple is replaced by a new one."""
        holder, key, parent = self._places[path]
        if holder.write:
            holder.write(holder.read() | {key: value})
        elif parent in self._places:
            around, position, _ = self._places[parent]
            old = around.read()[position] if around.write else self.values[parent]
            items = [value if n == key else item for n, item in enumerate(old)]
            self.values[parent] = getattr(type(old), "_make", type(old))(items)
            self.put(parent, self.values[parent])

    def replace_tensors(self, replacements: Mapping[int, Tensor]) -> bool:
        """Replace tensors by their `id` wherever they are held, and tell whether any was."""
        found = {path: t for path, t in self.tensors.items() if id(t) in replacements}
        for path, tensor in found.items():
            self.put(path, replacements[id(tensor)])
        return bool(found)

    def differences(self, later: "Snapshot", are_alike: Callable[[Any, Any], bool]) -> list[str]:
        """Return the paths at which `later` differs. `are_alike` compares two tensors."""

        def differs(path: str) -> bool:
            if path not in self.values or path not in later.values:
                return True
            old, new = self.values[path], later.values[path]
            if isinstance(old, Tensor) and isinstance(new, Tensor):
                return not are_alike(old, new)
            return self._summary(old) != later._summary(new)

        return [path for path in self.values | later.values if differs(path)]

    def _summary(self, value: Any) -> object:
        """Return what tells values apart, leaving out contents, which have paths of their own."""
        if isinstance(value, FunctionType | type):
            return getattr(value, "__code__", value)
        has_equality = type(value).__eq__ is not object.__eq__ and isinstance(value, Hashable)
        is_opaque = isinstance(value, Tensor | tuple | weakref.ref) or id(value) in self._opened
        return type(value), value if has_equality and not is_opaque else None

    def _visit(self, path: str, value: Any) -> None:
        if type(value) in _ATOMS:
            return
        if isinstance(value, _STREAMS):
            self.streams.append(path)
        elif isinstance(value, tuple) or id(value) not in self._opened:
            self._open(path, value)

    def _open(self, path: str, value: Any) -> None:
        if isinstance(value, dict | list | tuple | deque):
            self._opened.setdefault(id(value), path)
            self._add(path, _container(value))
        elif isinstance(value, set | bytearray | np.ndarray):
            self._opened[id(value)] = path
            self._add(path, _flat_data(value))
        elif isinstance(value, Tensor | FunctionType | MethodType | partial | type):
            if self._follows_code and self._is_outside:
                self._opened[id(value)] = path
                self._open_code(path, value)
            elif self._follows_code:
                self._later.append((path, value))
        elif isinstance(value, nn.Module | SimpleNamespace) or self._may_hold_state(type(value)):
            self._opened.setdefault(id(value), path)
            self._open_object(path, value)

    def _may_hold_state(self, kind: type) -> bool:
        """A library's object counts if the module holds it, as it may a cache of transformers."""
        package = kind.__module__.partition(".")[0]
        is_basic = package in sys.stdlib_module_names or package in ("torch", "numpy")
        return _is_users(kind.__module__) or not (is_basic or self._is_outside)

    def _open_object(self, path: str, value: Any) -> None:
        kind: type = type(value)
        attributes = getattr(value, "__dict__", {})
        hidden = _REGISTRIES if isinstance(value, nn.Module) else ()
        for name in hidden:
            if isinstance(table := attributes[name], dict):  # TorchScript keeps them elsewhere
                self._add(path, _container(table)) if table else self._empty.append(table)
        self._add(path, _container(attributes), hidden)
        if slots := _slots_of(kind):
            self._add(path, _attributes(value, slots))
        self._visit(kind.__name__, kind)

    def _open_code(self, path: str, value: Any) -> None:
        """Look into what can change but is not copied with the module."""
        if isinstance(value, Tensor):
            self._add(path, _tensor_attributes(value), hidden=["grad"])
        elif isinstance(value, MethodType):
            self._add(path, _constant({"__func__": value.__func__, "__self__": value.__self__}))
        elif isinstance(value, partial):
            parts = {"func": value.func, "args": value.args, "keywords": value.keywords}
            self._add(path, _constant(parts))
        elif isinstance(value, type):
            if _is_users(value.__module__):
                self._add(value.__name__, _class_attributes(value))
                self._later += [(base.__name__, base) for base in value.__bases__]
        elif _is_users(value.__globals__.get("__name__", "")):
            self._open_function(value)
        elif wrapped := vars(value).get("__wrapped__"):
            self._visit(path, wrapped)

    def _open_function(self, function: FunctionType) -> None:
        code, name = function.__code__, function.__qualname__
        self.closures += [function] if function.__closure__ else []
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._opened:
                self._opened[id(cell)] = name
                self._add("", _cell(cell, f"closure variable {variable}"))
        names = _names_in(code)
        spaces = [function.__globals__]
        for used in (function.__globals__.get(each) for each in names):
            if isinstance(used, ModuleType) and _is_users(used.__name__):
                spaces.append(vars(used))
        for space in spaces:
            self._add("", _globals(space, names))
        self._add(name, _container(vars(function)))
        defaults = {"defaults": function.__defaults__, "keyword_defaults": function.__kwdefaults__}
        self._add(name, _constant(defaults))

    def _add(self, parent: str, holder: _Holder, hidden: Collection[str] = ()) -> None:
        contents = holder.read()
        self._saved.append((holder, contents))
        if len(contents) > _MAX_ITEMS:
            contents = {"length": len(contents)}
        for key, value in contents.items():
            if key in hidden:
                continue
            if hidden and key in _MODULE_TABLES and not value:  # a dozen in every module
                self._empty.append(value)
                continue
            path = f"{parent}.{key}" if parent else str(key)
            while path in self.values and self.values[path] is not value:
                path += "'"
            self.values[path], self._places[path] = value, (holder, key, parent)
            if self._is_outside:
                self.outside.add(path)
            self._visit(path, value.__func__ if type(value) in _DESCRIPTORS else value)


@cache
def _is_users(module_name: str) -> bool:
    """Tell whether a Python module is neither part of Python, nor installed, nor ours."""
    package = module_name.partition(".")[0]
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    is_installed = "site-packages" in file or file.startswith(sysconfig.get_path("purelib"))
    return not (is_installed or package in sys.stdlib_module_names or package in ("npucc", "torch"))


@cache
def _slots_of(kind: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in kind.__mro__
        for name, member in vars(base).items()
        if "__slots__" in vars(base) and type(member).__name__ == "member_descriptor"
    )


def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    names = (*code.co_names, *(name for each in inner for name in _names_in(each)))
    return tuple(name for name in dict.fromkeys(names) if not name.startswith("__"))


def _are_same(now: Contents, then: Contents) -> bool:
    if len(now) != len(then) or now.keys() != then.keys():
        return False
    return all(map(is_, now.values(), then.values())) or all(
        a is b or (type(a) is type(b) and isinstance(a, bytes | frozenset) and a == b)
        for a, b in zip(now.values(), then.values(), strict=True)
    )


def _container(value: Any) -> _Holder:
    def write(contents: Contents) -> None:
        value.clear()
        if isinstance(value, dict):
            for key, item in contents.items():  # a Counter's `update` would add
                value[key] = item
        else:
            value.extend(contents.values())

    if isinstance(value, dict):
        return _Holder(partial(dict, value), write)
    return _Holder(lambda: dict(enumerate(value)), None if isinstance(value, tuple) else write)


def _constant(contents: Contents) -> _Holder:
    return _Holder(lambda: contents, lambda _: None)


def _flat_data(value: Any) -> _Holder:
    def write(contents: Contents) -> None:
        if isinstance(value, set):
            value.clear()
            value.update(contents["items"])
        elif isinstance(value, bytearray):
            value[:] = contents["items"]
        else:
            value[...] = np.frombuffer(contents["items"], value.dtype).reshape(value.shape)

    if isinstance(value, np.ndarray) and (value.size > _MAX_ITEMS or value.dtype.hasobject):
        return _constant({})
    frozen: Any = frozenset if isinstance(value, set) else bytes
    frozen = np.ndarray.tobytes if isinstance(value, np.ndarray) else frozen
    return _Holder(lambda: {"items": frozen(value)}, write)


def _named(read: Callable[[], Contents], store: Callable[..., Any], delete: Any) -> _Holder:
    """Make a holder that writes only what has changed, one name at a time."""

    def write(contents: Contents) -> None:
        now = read()
        for name in now.keys() - contents.keys():
            delete(name)
        for name, value in contents.items():
            if name not in now or now[name] is not value:
                store(name, value)

    return _Holder(read, write)


def _attributes(owner: Any, names: Iterable[str]) -> _Holder:
    def read() -> Contents:
        return {name: getattr(owner, name) for name in names if hasattr(owner, name)}

    return _named(read, partial(object.__setattr__, owner), partial(delattr, owner))


def _class_attributes(kind: type) -> _Holder:
    def read() -> Contents:
        own = vars(kind).items()
        return {n: v for n, v in own if not n.startswith("__") or isinstance(v, FunctionType)}

    return _named(read, partial(setattr, kind), partial(delattr, kind))


def _tensor_attributes(tensor: Tensor) -> _Holder:
    def read() -> Contents:
        with torch._C.DisableTorchFunction():
            hooks = {name: getattr(tensor, name) for name in _TENSOR_HOOKS}
            gradient = {"grad": tensor.grad} if tensor.is_leaf else {}  # tracing may leave one
        own = {n: v for n, v in vars(tensor).items() if not n.startswith(_TRACING_ATTRIBUTES)}
        return own | gradient | {name: each for name, each in hooks.items() if each is not None}

    def delete(name: str) -> None:
        vars(tensor).pop(name, None)

    return _named(read, partial(setattr, tensor), delete)


def _cell(cell: CellType, name: str) -> _Holder:
    def read() -> Contents:
        try:
            return {name: cell.cell_contents}
        except ValueError:  # it is not bound yet
            return {}

    def store(_: str, value: Any) -> None:
        cell.cell_contents = value

    return _named(read, store, lambda _: delattr(cell, "cell_contents"))


def _globals(space: dict[str, Any], names: Iterable[str]) -> _Holder:
    prefix = "global "
    return _named(
        lambda: {prefix + name: space[name] for name in names if name in space},
        lambda key, value: space.update({key.removeprefix(prefix): value}),
        lambda key: space.pop(key.removeprefix(prefix)),
    )
