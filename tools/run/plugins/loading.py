"""Finding plugins, running their code, and naming the place where that fails."""

import hashlib
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from npucc import files
from npucc.errors import Error, suggestion
from npucc.tools.run.cache import process
from npucc.tools.run.plugins.extensions import Extension

GROUP = "npucc.plugins"
Kind = TypeVar("Kind", bound=Extension)


@dataclass(frozen=True)
class Source:
    """A plugin's code. It travels whole, so that a sweep's workers need no file."""

    name: str
    path: str
    text: str
    module: str = ""  # if it is installed


Plugin = Source | Extension


def plugins_of(given: Any) -> tuple[Plugin, ...]:
    """Read one or several plugins: files, names of installed ones, or what they would define."""
    listed = given if isinstance(given, list | tuple) else [given]
    plugins = tuple(dict.fromkeys(map(_read, listed)))
    names = [(type(each).__name__, each.name) for each in _extensions(plugins)]
    for kind, name in (each for each in names if names.count(each) > 1):
        raise Error(f"The plugins have two of {kind} '{name}'. Rename one, or leave it out.")
    return plugins


def label_of(plugin: Plugin) -> str:
    """Name a plugin for a report, with a hash that tells its versions apart."""
    if not isinstance(plugin, Source):
        return plugin.name
    return f"{plugin.name}@{hashlib.sha256(plugin.text.encode()).hexdigest()[:12]}"


def defined(plugins: Iterable[Plugin], kind: type[Kind]) -> list[Kind]:
    return [each for each in _extensions(plugins) if isinstance(each, kind)]


def _extensions(plugins: Iterable[Plugin]) -> list[Extension]:
    return [x for each in plugins for x in (_run(each) if isinstance(each, Source) else [each])]


def _read(given: object) -> Plugin:
    if isinstance(given, Plugin):
        return given
    if not isinstance(given, str | os.PathLike):
        raise Error(
            f"A plugin is a file, an installed one's name, or a Pass, Unit or Policy, "
            f"not {given!r}."
        )
    path = Path(given).expanduser()
    if path.suffix or path.is_file():
        return Source(path.name, str(path.absolute()), files.read_text(path))
    from importlib import metadata, util

    installed = {point.name: point.module for point in metadata.entry_points(group=GROUP)}
    if (name := str(given)) not in installed:
        raise Error(
            f"'{name}' is neither a file nor an installed plugin.{suggestion(name, installed)} "
            f"Give FILE.py{''.join(f' or {each}' for each in installed)}."
        )
    found = guarded(f"The plugin '{name}'", util.find_spec)(installed[name])
    if not (found and found.origin):
        raise Error(f"The plugin '{name}' lacks its module {installed[name]}. Install it again.")
    return Source(name, found.origin, files.read_text(found.origin), installed[name])


@cache
def _run(source: Source) -> tuple[Extension, ...]:
    def run() -> ModuleType:
        if source.module:
            __import__(source.module)
            return sys.modules[source.module]
        module = sys.modules[name] = ModuleType(name)  # dataclasses look their module up there
        module.__file__ = source.path
        exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))
        return module

    name = f"npucc_plugin_{label_of(source).rpartition('@')[2]}"
    module = guarded(f"The plugin {source.name}", run)()
    if "torch" in sys.modules:
        process.note_users_code()
    found = dict.fromkeys(each for each in vars(module).values() if isinstance(each, Extension))
    if not found:
        raise Error(
            f"The plugin {source.name} defines no npucc.Pass, npucc.Unit or npucc.Policy. Assign "
            "one to a name at the top level of the file."
        )
    return tuple(found)


def guarded(subject: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Make what a user's function raises an `Error` with its file and line."""

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except (Exception, SystemExit) as error:
            cause = error.msg if isinstance(error, SyntaxError) else str(error).partition("\n")[0]
            kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
            place = _place(error) or place_of(function)
            raise Error(f"{subject} fails at {place}: {kind}{cause}") from error

    return call


def place_of(function: object) -> str:
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


def _place(error: BaseException) -> str:
    """Find the last line in the file through which the error came into the user's code."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}"
    frames = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("npucc", "importlib")
    ]
    return next((f"{file}:{line}" for file, line in frames[::-1] if file == frames[0][0]), "")
