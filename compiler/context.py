"""What every pass is given, and what a pass is."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol

from npucc.compiler.scheduling.search import Scheduler
from npucc.configs.schema import Config


@dataclass(frozen=True)
class Context:
    """One compilation's chip, and what its passes share."""

    config: Config

    @cached_property
    def scheduler(self) -> Scheduler:
        return Scheduler(self.config)


class Pass(Protocol):
    """A frozen dataclass whose fields are its options. Valid IR goes in and valid IR comes out."""

    name: ClassVar[str]

    def run(self, program: Any, context: Context, /) -> Any: ...
