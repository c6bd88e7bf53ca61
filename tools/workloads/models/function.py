"""Models from a user's function: `FILE.py:FUNCTION` and `MODULE:FUNCTION`."""

import importlib
import inspect
import random
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from torch import nn

from npucc.compiler.frontend.user_code import tensors_of, user_code, without_values
from npucc.errors import Error, suggestion
from npucc.files import read_bytes
from npucc.tools.workloads.catalogue import DEFAULT_OPTIONS
from npucc.tools.workloads.request import Model, Request

_CONTRACT = "FUNCTION must return (module, example_inputs), such as `return net, (x,)`."


def load_function(request: Request) -> Model:
    """Import the function and call it, with the random generators seeded."""
    where, _, name = request.spec.rpartition(":")
    if request.spec.endswith(".py") or not name:
        raise Error(f"Name a function, as in {request.spec.rstrip(':')}:build. {_CONTRACT}")
    with _seeded(request.seed):
        with user_code(f"Importing {where}"):
            module = _import_file(where) if where.endswith(".py") else _import_module(where)
        function = _find_function(module, name, where)
        options = _options(function, request)

        def call() -> Model:
            with user_code(request.spec):
                return replace(_as_model(function(**options), request.spec), options=options)

        return call() if request.weights else _without_weights(call, request.spec)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _make_importable(folder: Path) -> None:
    """Put a folder on the path for good, as `python FILE` would: a forward pass may import too."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _import_file(name: str) -> ModuleType:
    source = read_bytes(Path(name).expanduser())
    path = Path(name).expanduser().resolve()
    _make_importable(path.parent)
    # A name of its own, so that a file called `random.py` replaces no module.
    module = ModuleType(f"npucc_model_{zlib.crc32(bytes(path)):08x}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec"), vars(module))
    return module


def _import_module(name: str) -> ModuleType:
    if all(part.isidentifier() for part in name.split(".")):
        _make_importable(Path.cwd())
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # the module exists, but something that it imports does not
    raise Error(
        f"There is no Python module '{name}' here or among the installed ones. "
        "For a file, write FILE.py:FUNCTION."
    )


def _find_function(module: ModuleType, name: str, where: str) -> Callable[..., object]:
    function = getattr(module, name, None)
    if isinstance(function, nn.Module) or (
        isinstance(function, type) and issubclass(function, nn.Module)
    ):
        raise Error(f"'{name}' in {where} is a module, not a function. {_CONTRACT}")
    if not callable(function):
        names = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        listing = f" It has: {', '.join(names[:10])}." if names else ""
        raise Error(f"{where} has no function '{name}'.{suggestion(name, names) or listing}")
    return function


def _options(function: Callable[..., object], request: Request) -> dict[str, int]:
    """Settle `batch` and `seq`: the user's, else the function's own default, else ours."""
    with user_code(request.spec):
        parameters = inspect.signature(function).parameters
    request.refuse_options_but(DEFAULT_OPTIONS, ": it is for hf: and built-in language models")
    request.refuse_options_but(parameters, ", or give the function a parameter of that name")
    options = {}
    for name in filter(parameters.__contains__, DEFAULT_OPTIONS):
        default = parameters[name].default
        if name in request.options:
            options[name] = request.options[name]
        elif default is inspect.Parameter.empty:
            options[name] = DEFAULT_OPTIONS[name]
        elif type(default) is int and default > 0:
            options[name] = default
    try:
        inspect.signature(function).bind(**options)
    except TypeError as error:
        raise Error(
            f"{request.spec} cannot be called: {error}. It is passed only batch and seq, by "
            "name; give other parameters a default."
        ) from None
    return options


def _as_model(result: object, spec: str) -> Model:
    match result:
        case (nn.Module() as module, tuple() | list() as inputs):
            return Model(module, tuple(inputs))
        case (nn.Module() as module, torch.Tensor() as tensor):
            return Model(module, (tensor,))
        case (nn.Module() as module, Mapping() as kwargs):
            return Model(module, (), dict(kwargs))
        case tuple() | list():
            found = f"({', '.join(type(item).__name__ for item in result[:4])})"
        case _:
            found = type(result).__name__
    raise Error(f"{spec} returned {found}. {_CONTRACT}")


def _without_weights(call: Callable[[], Model], spec: str) -> Model:
    try:
        with torch.device("meta"):
            model = call()
    except Error as error:
        # The function may need values, as `.item()` does. If it fails again, that is the error.
        model = call()
        warnings.warn(
            f"{spec} needs real tensors to build, so its weights were allocated and then "
            f"dropped. Without them, {error}",
            stacklevel=2,
        )
    parts = (model.module, model.inputs, model.kwargs)
    if all(tensor.is_meta for tensor in tensors_of(parts)):
        return model
    with user_code(f"Dropping the weights of {spec}"):
        return Model(*without_values(parts), model.options)
