"""Passes by name, with their options, as `npucc opt --pass` takes them."""

import re
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from npucc.compiler import pipeline
from npucc.compiler.context import Context, Pass
from npucc.compiler.graph_passes.print_cost import PrintCost
from npucc.compiler.mimic.whole_tensors import WholeTensors
from npucc.compiler.pipeline import IR
from npucc.compiler.verify import verify
from npucc.configs.schema import Config
from npucc.errors import Error, suggestion
from npucc.ir.graph import Graph

# The passes that users can list and run by name.
NAMED_PASSES = pipeline.PASSES.insert_after("bufferize", WholeTensors()).insert_after(
    "schedule", PrintCost()
)
_SPEC = re.compile(r"\s*([^:{\s]*)\s*(?::(.*)|\{(.*)\})?\s*", re.DOTALL)


def level_of(kind: type) -> str:
    return "graph" if kind is Graph else "tile"


def levels(each: Pass) -> tuple[str, str]:
    """Return the level that a pass takes, and the one that it gives."""
    taken, *_, given = get_type_hints(each.run).values()
    return level_of(taken), level_of(given)


def options_of(each: Any) -> dict[str, Any]:
    """Return a pass's options, by the names that users type."""
    return {field.name.replace("_", "-"): getattr(each, field.name) for field in fields(each)}


def pass_named(name: str) -> Pass:
    known = {each.name: each for each in NAMED_PASSES}
    if name not in known:
        raise Error(f"There is no pass '{name}'.{suggestion(name, known)} See `npucc list passes`.")
    return known[name]


def parse_pass(spec: str) -> Pass:
    """Read a pass from NAME, NAME:KEY=VALUE,... or, as in MLIR, NAME{KEY=VALUE ...}."""
    match = _SPEC.fullmatch(spec)
    each: Any = pass_named(match[1] if match else spec)
    known, hints, changes = options_of(each), get_type_hints(type(each)), {}
    for setting in re.findall(r"[^\s,]+", (match and (match[2] or match[3])) or ""):
        key, equals, text = setting.partition("=")
        if key.replace("_", "-") not in known:
            has = f"Its options are {', '.join(known)}." if known else "It has none."
            raise Error(f"The pass '{each.name}' has no option '{key}'. {has}")
        field = key.replace("-", "_")
        try:
            given = text if equals else "true"
            changes[field] = TypeAdapter(hints[field]).validate_python(given)
        except ValidationError as error:
            raise Error(f"In '{spec}', {key}: {error.errors()[0]['msg']}.") from None
    return replace(each, **changes)


def run_named(program: IR, passes: Sequence[Pass], config: Config) -> IR:
    """Run passes in the user's order, and verify after each."""
    for each in passes:
        taken, level = levels(each)[0], level_of(type(program))
        if taken != level:
            advice = " Run 'lower' first." if level == "graph" else ""
            raise Error(
                f"The pass '{each.name}' takes the {taken} level, not the {level} level.{advice}"
            )
        context = Context(config)
        program = pipeline.run_passes(program, [each], context)
        verify(program, config, f"<after {each.name}>")
    return program
