"""Where in the user's model a graph node came from."""

import os
import re
from functools import cache, lru_cache
from pathlib import Path

import torch

from npucc.ir.graph import Location

ANNOTATION = "npucc_location"  # the key of a node's custom metadata that gives its `Location`

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"


def is_users_file(file: str) -> bool:
    return not file.startswith((_TORCH_FOLDER, "<")) and Path(file).name != "contextlib.py"


@cache
def location_at(file: str, line: int) -> tuple[str, int] | None:
    """Return a line as locations give it, by its file's name alone, unless it is in torch."""
    return (Path(file).name, line) if is_users_file(file) else None


def locate(node: torch.fx.Node) -> Location:
    """Return the node's innermost module, and its innermost line outside torch."""
    name = _operator_name(node.target)
    if at := node.meta.get("custom", {}).get(ANNOTATION):
        return Location(at.module, name, at.file, at.line, at.phase)
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    frames = reversed(_FRAME.findall(node.meta.get("stack_trace") or ""))
    file, line = next(filter(None, (location_at(f, int(n)) for f, n in frames)), ("", 0))
    return Location(modules[-1] if modules else "", name, file, line)


@lru_cache(maxsize=1024)
def _operator_name(target: object) -> str:
    operator = getattr(target, "overloadpacket", target)
    name = getattr(operator, "__name__", str(operator)).strip("_").removeprefix("native_")
    return name.partition("_legit")[0]  # batch norm's many spellings


def short_name(node: torch.fx.Node) -> str:
    """Return what a node's values are called in the IR, without batch norm's spellings."""
    return re.sub(r"^_native_(batch_norm)_legit[a-z_]*[a-z]", r"\1", node.name)
