"""Capturing each model of a sweep once for every batch, length and dtype."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from npucc.errors import Error
from npucc.tools.run.options import BUILD_OPTIONS, OptionNotTaken, Options, flag_of
from npucc.tools.run.workload import Workload
from npucc.tools.studies.serving.study import paging_of
from npucc.tools.studies.sweep.grid import OPTION_KEYS
from npucc.tools.studies.sweep.plan import Point
from npucc.tools.workloads.named import capture_named

CaptureKey = tuple[str, tuple[Any, ...]]  # a model, and the varied options that shape its graph


def capture_key(point: Point) -> CaptureKey:
    varied = (getattr(point.options, name) for name in (*OPTION_KEYS, "chips"))
    return point.model, (*varied, point.serving and paging_of(point.serving))


def capture_all(
    points: Sequence[Point], models: Sequence[str], known_good: Collection[str]
) -> dict[CaptureKey, Workload | Error]:
    """Capture what the points need. An option goes to those of the `models` that take it.

    A model that fails with all its options is a mistake, unless it is `known_good`.
    """
    wanted = {capture_key(point): point.options for point in points}
    refusers: dict[str, set[str]] = {name: set() for name in BUILD_OPTIONS}
    sources: dict[CaptureKey, Workload | Error] = {}
    for key, options in wanted.items():
        sources[key] = _captured(key, options, refusers, len(models))
    good = {*known_good, *(key[0] for key, each in sources.items() if isinstance(each, Workload))}
    for (model, _), source in sources.items():
        if isinstance(source, Error) and model not in good:
            raise source
    return sources


def _captured(
    key: CaptureKey, options: Options, refusers: dict[str, set[str]], model_count: int
) -> Workload | Error:
    model, (*_, paging) = key
    try:
        return capture_named(model, options, None, paging)
    except OptionNotTaken as error:
        if error.option not in refusers:
            return error
        refusers[error.option].add(model)
        if len(refusers[error.option]) == model_count:
            raise
        warnings.warn(f"{model} takes no {flag_of(error.option)}, and runs without.", stacklevel=1)
        return _captured(key, replace(options, **{error.option: None}), refusers, model_count)  # type: ignore[arg-type]
    except Error as error:
        return error
