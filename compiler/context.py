"""What every pass is given, and what a pass is."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from npucc.compiler.gather_scatter import Rule
from npucc.compiler.mapping import MappingFile
from npucc.compiler.optimizations import Optimization, chosen
from npucc.compiler.scheduling.problem import Problem
from npucc.compiler.scheduling.search import Choice
from npucc.configs.schema import Config
from npucc.ir.graph import Graph


@dataclass(frozen=True)
class Context:
    """One compilation: the chip, what the user asked for, and what its passes share."""

    config: Config
    enabled: frozenset[Optimization] = field(default_factory=chosen)
    gather_scatter: tuple[Rule, ...] = ()
    mapping: MappingFile | None = None
    # Simulates a scheduled graph and gives its cycles. With it, schedules are autotuned.
    measure: Callable[[Graph], int] | None = None
    choices: dict[Problem, list[Choice]] = field(default_factory=dict)


class Pass(Protocol):
    """A frozen dataclass whose fields are its options. Valid IR goes in and valid IR comes out.

    One that is an optimisation names its switches in a class variable `switches`, and is left out
    when they are all off.
    """

    name: ClassVar[str]

    def run(self, program: Any, context: Context, /) -> Any: ...
