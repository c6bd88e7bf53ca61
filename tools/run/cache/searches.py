"""Keeping the results of schedule searches from one compilation of a workload to the next."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import lru_cache, partial
from typing import Any

import numpy as np

from npucc.compiler.scheduling.problem import Problem
from npucc.compiler.scheduling.search import Choice
from npucc.configs.schema import Config
from npucc.tools.run.cache import codec, store

_MAX_SEARCHES = 4096  # in one file

Choices = dict[Problem, list[Choice]]


class _StoredChoices(Choices):
    """Looks in memory first, and then among the stored results, by a digest of the problem."""

    def __init__(self, in_memory: Choices, stored: dict[str, list[Choice]], chip: Config) -> None:
        self._in_memory, self._stored = in_memory, stored
        self.new: dict[str, list[Choice]] = {}
        self._digest = lru_cache(maxsize=1)(partial(_digest, chip=chip))  # a miss is stored next

    def get(self, problem: Problem, default: Any = None) -> Any:
        found = self._in_memory.get(problem)
        if found is None and (found := self._stored.get(self._digest(problem))) is not None:
            self._in_memory[problem] = found
        return default if found is None else found

    def __setitem__(self, problem: Problem, choices: list[Choice]) -> None:
        self._in_memory[problem] = self.new[self._digest(problem)] = choices


@contextmanager
def stored_searches(label: object, chip: Config, in_memory: Choices) -> Iterator[Choices]:
    """Give a compilation the searches of earlier ones with this `label`, and keep its new ones.

    The label only picks the file. Each result is found by its whole problem, so none is stale.
    """
    key = store.key_of(label, chip.to_dict(), np.__version__)
    stored = codec.decode_or_none(store.read("schedules", key)) or {}
    choices = _StoredChoices(in_memory, stored, chip)
    yield choices
    if choices.new:
        newest = list((stored | choices.new).items())[-_MAX_SEARCHES:]
        store.write("schedules", key, codec.encode(dict(newest)))


def _digest(problem: Problem, chip: Config) -> str:
    """Hash all of a problem but the chip, which names the file."""
    parts = (getattr(problem, field.name) for field in fields(problem))
    kind = None if problem.config is chip else problem.config.model_dump_json()
    data = codec.encode([kind if part is problem.config else part for part in parts])
    return hashlib.sha256(data).hexdigest()[:32]
