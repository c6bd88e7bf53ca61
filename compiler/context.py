"""What every pass is given, and what a pass is."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

from npucc.compiler.gather_scatter import Rule
from npucc.compiler.mapping import MappingFile
from npucc.compiler.optimizations import Switch, chosen
from npucc.compiler.scheduling.problem import Problem, SearchSpace
from npucc.compiler.scheduling.search import Choice
from npucc.configs.schema import Config
from npucc.errors import Error, suggestion
from npucc.ir.graph import Graph


@dataclass(frozen=True)
class Context:
    """A context holds the chip, what the user asked for, and what the passes share."""

    config: Config
    enabled: frozenset[Switch] = field(default_factory=chosen)
    gather_scatter: tuple[Rule, ...] = ()
    mapping: MappingFile | None = None
    # Simulates a scheduled graph and gives its cycles. With it, schedules are autotuned.
    measure: Callable[[Graph], int] | None = None
    choices: dict[Problem, list[Choice]] = field(default_factory=dict)
    # A client of the compiler changes its choices through these two.
    pipeline: "Pipeline | None" = None  # the standard passes, if not set
    search_space: SearchSpace = field(default_factory=SearchSpace)
    whole_chip: Config | None = None  # if it has unlike cores; `config` then has the main ones

    @property
    def chip(self) -> Config:
        return self.whole_chip or self.config

    def on_main_cores(self) -> "Context":
        """Give what the passes work with. Only lowering hands work to cores of other kinds."""
        if not self.config.kinds:
            return self
        return replace(self, config=self.config.by_kind()[0].config, whole_chip=self.config)


class Pass(Protocol):
    """A pass turns valid IR into valid IR. It is a frozen dataclass whose fields are its options.

    One that is an optimisation names its switches in a class variable `switches`, and is left out
    when they are all off.
    """

    name: ClassVar[str]

    def run(self, program: Any, context: Context, /) -> Any: ...


class Pipeline(tuple[Pass, ...]):
    """A pipeline is the passes of a compilation, in order. Its methods give changed copies."""

    def insert_after(self, name: str, new: Pass) -> "Pipeline":
        position = self._position(name) + 1
        return Pipeline((*self[:position], new, *self[position:]))

    def insert_before(self, name: str, new: Pass) -> "Pipeline":
        position = self._position(name)
        return Pipeline((*self[:position], new, *self[position:]))

    def replacing(self, name: str, new: Pass) -> "Pipeline":
        position = self._position(name)
        return Pipeline((*self[:position], new, *self[position + 1 :]))

    def _position(self, name: str) -> int:
        names = [each.name for each in self]
        if name not in names:
            raise Error(f"The pipeline has no pass '{name}'.{suggestion(name, names)}")
        return names.index(name)
