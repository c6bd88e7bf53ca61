"""Where in the user's model a graph node came from."""

import os
import re
from dataclasses import replace
from pathlib import Path

import torch

from npucc.ir.graph import Location

ANNOTATION = "npucc_location"  # the key of a node's custom metadata that gives its `Location`

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"


def is_users_file(file: str) -> bool:
    return not file.startswith((_TORCH_FOLDER, "<")) and Path(file).name != "contextlib.py"


def locate(node: torch.fx.Node) -> Location:
    """The innermost module, and the innermost line outside torch. Files go by name alone."""
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    frames = [f for f in _FRAME.findall(node.meta.get("stack_trace") or "") if is_users_file(f[0])]
    file, line = frames[-1] if frames else ("", 0)
    operator = getattr(node.target, "overloadpacket", node.target)
    name = getattr(operator, "__name__", str(operator)).strip("_").removeprefix("native_")
    name = name.partition("_legit")[0]  # batch norm's many spellings
    if annotated := node.meta.get("custom", {}).get(ANNOTATION):
        return replace(annotated, operator=name)
    return Location(modules[-1] if modules else "", name, Path(file).name, int(line))


def short_name(node: torch.fx.Node) -> str:
    """What a node's values are called in the IR: its own name, without batch norm's spellings."""
    return re.sub(r"^_native_(batch_norm)_legit[a-z_]*[a-z]", r"\1", node.name)
