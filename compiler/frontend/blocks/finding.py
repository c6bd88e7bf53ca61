"""Finds the modules that may be repeated blocks. This decides speed alone, never equality."""

from collections import Counter
from collections.abc import Iterator

from torch import nn


def likely_blocks(root: nn.Module) -> set[str]:
    """Return the paths of the outermost modules that look like some other, in classes and sizes."""
    looks: dict[str, int] = {}
    numbers: dict[object, int] = {}

    def describe(path: str, module: nn.Module) -> int:
        children = tuple(describe(*each) for each in _children(path, module))
        shapes = tuple(p.shape for p in module._parameters.values() if p is not None)
        number = numbers.setdefault((type(module), shapes, children), len(numbers))
        if _may_do_much(module):
            looks[path] = number
        return number

    def outermost(path: str, module: nn.Module) -> Iterator[str]:
        if path in looks and counts[looks[path]] > 1:
            yield path
        else:
            for each in _children(path, module):
                yield from outermost(*each)

    describe("", root)
    counts = Counter(looks.values())
    found = list(outermost("", root))
    counts = Counter(looks[path] for path in found)
    return {path for path in found if counts[looks[path]] > 1}


def _children(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module._modules.items():
        if child is not None:
            yield f"{path}.{name}" if path else name, child


def _may_do_much(module: nn.Module) -> bool:
    """Say whether a module may be worth exporting only once.

    A container has no `forward`, and one of PyTorch's own leaves is about one operator.
    """
    kind = type(module)
    is_leaf = not module._modules and kind.__module__.startswith("torch.nn.")
    return kind.forward is not nn.Module.forward and not is_leaf
