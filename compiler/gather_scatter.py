"""The user's say in how gathers and scatters run."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from npucc.errors import Error, suggestion

AUTO, DMA, ONE_HOT = WAYS = ("auto", "dma", "one-hot")


@dataclass(frozen=True)
class Rule:
    """A rule is `WAY` or `MODULES=WAY`, where MODULES is a module's path with `*` and `?` as in a
    shell.
    """

    way: str
    modules: str | None = None

    def covers(self, module: str) -> bool:
        """Say whether the rule is for this module, or for one that holds it."""
        patterns = ("*",) if self.modules is None else (self.modules, f"{self.modules}.*")
        return any(fnmatchcase(module, pattern) for pattern in patterns)


def parse_rules(texts: Iterable[str]) -> tuple[Rule, ...]:
    rules = []
    for text in texts:
        modules, has_modules, way = str(text).rpartition("=")
        if (way := way.strip().lower().replace("_", "-")) not in WAYS:
            raise Error(
                f"--gather-scatter has no way '{way}'.{suggestion(way, WAYS)} Give one of "
                f"{', '.join(WAYS)}, or MODULE=WAY."
            )
        rules.append(Rule(way, modules.strip() if has_modules else None))
    return tuple(rules)
