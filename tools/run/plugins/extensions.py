"""The three things that a plugin may define."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from npucc.errors import Error

_MOST = 10**9


@dataclass(frozen=True)
class Pass:
    """A rewrite of the graph: `run(graph, chip)` gives the new one. `chip` is the config's dict.

    It runs just before the pass that `before` names. Up to "fuse", each kernel is one op.
    """

    name: str
    run: Callable[[Any, dict[str, Any]], Any]
    before: str = "fold-constants"

    def __post_init__(self) -> None:
        _require_parts(self, self.run)


@dataclass(frozen=True, kw_only=True)
class Unit:
    """Hardware that takes over some of PyTorch's operators.

    `function(*inputs, axis)` computes one tile in numpy. Each input has an axis for each loop, of
    size 1 where it does not vary, and `axis` has those that are summed or normalised. `rate` is the
    points of these loops in a cycle, and `joules` the energy of one. With `place="dram"` there is
    a unit beside each channel, and they read the weights where those lie. `when(*shapes)` may
    decline a call.
    """

    name: str
    operators: Sequence[str]
    function: Callable[..., Any]
    rate: float
    latency_cycles: int = 0
    joules: float = 0.0
    area_mm2: float = 0.0
    place: str = "core"
    when: Callable[..., object] | None = None

    def __post_init__(self) -> None:
        _require_parts(self, self.function, *filter(None, [self.when]))
        operators = [self.operators] if isinstance(self.operators, str) else self.operators
        object.__setattr__(self, "operators", tuple(map(str, operators)))
        limits = {"rate": (0.001, _MOST), "latency_cycles": (0, _MOST), "joules": (0, 1e-6)}
        for name, (least, most) in (limits | {"area_mm2": (0, 1000)}).items():
            value = getattr(self, name)
            if not (isinstance(value, Real) and least <= float(value) <= most):
                raise Error(
                    f"The unit '{self.name}' needs a {name} from {least:g} to {most:g}, "
                    f"not {value!r}."
                )
        if self.place not in ("core", "dram"):
            raise Error(f"The place of a unit is 'core' or 'dram', not {self.place!r}.")


@dataclass(frozen=True)
class Waiting:
    """What a policy sees of a tenant's oldest request, or of a request that waits to be served."""

    name: str
    now_seconds: float
    arrival_seconds: float
    deadline_seconds: float = math.inf  # a tenant's, or the limit that --goodput sets on TTFT
    priority: int = 0
    queued: int = 1  # the tenant's requests that have arrived, or those in the replica's queue
    prompt_tokens: int = 0


@dataclass(frozen=True)
class Policy:
    """An order of service: of all that wait, that with the least `rank(waiting)` goes first.

    If it `preempts`, a tenant loses its cores to one of a lower rank at the end of a layer.
    """

    name: str
    rank: Callable[[Waiting], Any]
    preempts: bool = False

    def __post_init__(self) -> None:
        _require_parts(self, self.rank)


Extension = Pass | Unit | Policy


def _require_parts(extension: Extension, *functions: object) -> None:
    kind, name = type(extension).__name__, extension.name
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name)):
        raise Error(f"Name a {kind} with small letters, digits and underscores, not {name!r}.")
    if not all(map(callable, functions)):
        raise Error(f"The {kind} '{name}' is given something else where it needs a function.")
