"""Deriving the keywords of the Python calls from the options."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import wraps
from typing import Any, TypeVar, cast

from npucc.tools.run.options import Options, options_from
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.studies.serving.options import Serving, ServingStudy

Function = TypeVar("Function", bound=Callable[..., Any])

_KINDS = (Options, SimulationOptions, Serving, ServingStudy)
_FIELDS = {field.name: field for kind in _KINDS for field in fields(kind)}


def takes_options(names: Sequence[str]) -> Callable[[Function], Function]:
    """Show these options in a function's signature, and let no other into its `**settings`."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, settings = signature.parameters.values()
        derived = [
            inspect.Parameter(
                name,
                settings.KEYWORD_ONLY,
                default=_FIELDS[name].default,
                annotation=_FIELDS[name].type,
            )
            for name in names
            if name not in signature.parameters
        ]

        @wraps(function)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            given = {k: v for k, v in keywords.items() if all(k != each.name for each in own)}
            options_from(given, names, function.__qualname__.removesuffix(".__init__"))
            return function(*arguments, **keywords)

        vars(checked)["__signature__"] = signature.replace(parameters=[*own, *derived, settings])
        return cast(Function, checked)

    return decorate
