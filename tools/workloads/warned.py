"""Keeping the warnings of a capture with its workload, so that every report of it repeats them."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import ParamSpec

from npucc.tools.run.workload import Workload

Arguments = ParamSpec("Arguments")


def keeps_warnings(make: Callable[Arguments, Workload]) -> Callable[Arguments, Workload]:
    """Record what `make` warns of in its workload's metadata, and pass the warnings on."""

    @wraps(make)
    def keeping(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Workload:
        try:
            with warnings.catch_warnings(record=True) as caught:
                # What is recorded must not depend on this caller's filters: it may be cached.
                warnings.filterwarnings("always", module=r"npucc\.")
                workload = make(*arguments, **keywords)
        finally:
            for each in {str(each.message): each for each in caught}.values():
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
        texts = (*workload.metadata.warnings, *(str(each.message) for each in caught))
        metadata = replace(workload.metadata, warnings=tuple(dict.fromkeys(texts)))
        return replace(workload, metadata=metadata)

    return keeping
