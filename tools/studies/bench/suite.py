"""From `benchmarks.yml` files to the variants that are to run."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from npucc.configs.documents import Document, read_yaml
from npucc.configs.validation import SectionT, canonical_key, fields, validate
from npucc.errors import Error, require_version, suggestion
from npucc.tools.studies.bench.arithmetic import Expression
from npucc.tools.studies.bench.commands import fill
from npucc.tools.studies.bench.schema import Derived, Entry, Measured

FORMAT_VERSION = 1
MAX_VARIANTS = 10_000

_TEMPLATE_MARK = "options"
_CONVERGENCE_MARK = "_conv"


@dataclass(frozen=True)
class Benchmark:
    name: str
    path: str
    entry: Entry
    measured: Mapping[str, Measured]
    derived: Mapping[str, Derived]
    folder: Path  # where it runs


@dataclass(frozen=True)
class Variant:
    benchmark: Benchmark
    name: str
    parameters: Mapping[str, str]
    command: str  # with the parameters filled in, but not the environment's variables


def load_variants(
    paths: Sequence[str],
    names: Sequence[str] = (),
    *,
    include_convergence: bool = False,
    cwd: str | None = None,
) -> list[Variant]:
    """Return the variants of the benchmarks that are named, in that order, or else of all."""
    found = {name: (path, each) for path in paths for name, each in _definitions(read_yaml(path))}
    for name in names:
        if name not in found:
            hint = suggestion(name, found) or " --list shows them."
            raise Error(f"There is no benchmark '{name}' in {', '.join(paths)}.{hint}")
    chosen = names or [n for n in found if include_convergence or _CONVERGENCE_MARK not in n]
    if not chosen:
        why = "Add one with a 'cmd', and without 'options' in its name."
        if found:
            why = f"Those with '{_CONVERGENCE_MARK}' in their name need --include-convergence."
        raise Error(f"There is no benchmark to run in {', '.join(paths)}. {why}")
    if not names and (left_out := len(found) - len(chosen)):
        message = f"{left_out} convergence benchmark(s) left out; --include-convergence adds them."
        warnings.warn(message, stacklevel=1)
    variants: dict[str, Variant] = {}
    for name in dict.fromkeys(chosen):
        path, document = found[name]
        for variant in _variants(_benchmark(name, path, document, cwd), document):
            if variants.setdefault(variant.name, variant) is not variant:
                raise Error(f"{document.source}: two variants are named '{variant.name}'.")
            _require_few(len(variants), document.source)
    return list(variants.values())


def _definitions(document: Document) -> Iterator[tuple[str, Document]]:
    """Yield the entries that are not templates."""
    if not isinstance(document.data, dict):
        raise Error(f"{document.source}: expected the names of benchmarks, each with its keys.")
    for name, value in document.data.items():
        keys = set(map(canonical_key, value)) if isinstance(value, dict) else set()
        place = document.place((name,))
        if canonical_key(name) == "format_version":
            require_version(document.source, value, FORMAT_VERSION)
        elif _TEMPLATE_MARK in name or ((name,) in document.aliased and "cmd" not in keys):
            continue
        elif not isinstance(value, dict):
            raise Error(f"{place}: '{name}' is no benchmark. Give it keys, such as 'cmd'.")
        else:
            yield name, document.part(name)


def _benchmark(name: str, path: str, document: Document, cwd: str | None) -> Benchmark:
    if "notebook" in map(canonical_key, document.data):
        raise Error(f"{document.source}: npucc runs no notebook. Give '{name}' a 'cmd' instead.")
    entry = _section(Entry, document)
    measured, derived = _part(document, "data"), _part(document, "derived")
    base = Path(path).parent / entry.reference_directory if cwd is None else Path(cwd)
    return Benchmark(
        name,
        path,
        entry,
        {metric: _section(Measured, measured.part(metric)) for metric in entry.data},
        {metric: _section(Derived, derived.part(metric)) for metric in entry.derived},
        (base / entry.location).absolute(),
    )


def _part(document: Document, key: str) -> Document:
    """Return what stands under `key`, however that is spelt."""
    spelt = next((each for each in document.data if canonical_key(each) == key), None)
    return Document(None, document.source) if spelt is None else document.part(spelt)


def _section(schema: type[SectionT], document: Document) -> SectionT:
    """Validate one section of a suite.

    Suites are shared with other runners, so a key of theirs is reported and not refused.
    """
    if not isinstance(document.data, dict):
        return validate(schema, document)
    known = {}
    for key, value in document.data.items():
        if canonical_key(key) not in fields(schema):
            hint = suggestion(canonical_key(key), fields(schema))
            warnings.warn(f"{document.place((key,))}: '{key}' has no effect.{hint}", stacklevel=1)
        elif value is not None:
            known[key] = value
    return validate(schema, Document(known, document.source, document.places))


def _variants(benchmark: Benchmark, document: Document) -> Iterator[Variant]:
    for parameters in _parameter_sets(_part(document, "parameters")):
        try:
            command = fill(benchmark.entry.cmd, parameters)
        except ValueError as error:
            raise Error(f"{_part(document, 'cmd').source}: in 'cmd', {error}.") from None
        _check_names(benchmark, parameters, document)
        suffix = "".join(f"_{key}_{parameters[key]}" for key in sorted(parameters))
        yield Variant(benchmark, benchmark.name + suffix, parameters, command)


def _parameter_sets(document: Document) -> list[dict[str, str]]:
    given = document.data
    if not given:
        return [{}]
    if isinstance(given, dict):
        choices = {
            key: _words(values.split(",") if isinstance(values, str) else values, document, key)
            for key, values in given.items()
        }
        _require_few(math.prod(map(len, choices.values())), document.source)
        # The first key varies fastest.
        rows = product(*reversed(choices.values()))
        return [dict(zip(choices, reversed(row), strict=True)) for row in rows]
    if not isinstance(given, list) or len(given) < 2:
        raise Error(
            f"{document.source}: 'parameters' takes lines such as 'batch: 1,64', or a list of "
            "rows: the names, then the values of each variant."
        )
    names, *values = (_words(row, document, number) for number, row in enumerate(given))
    if len(set(names)) < len(names):
        raise Error(f"{document.place((0,))}: a parameter is named twice. Keep one.")
    for number, row in enumerate(values, 1):
        if len(row) > len(names):
            raise Error(f"{document.place((number,))}: {len(row)} values for {len(names)} names.")
    return [dict(zip(names, row, strict=False)) for row in values]


def _words(values: object, document: Document, key: str | int) -> list[str]:
    if not (isinstance(values, list) and values and all(isinstance(v, str) for v in values)):
        raise Error(f"{document.place((key,))}: expected a list of values, such as [1, 64].")
    return [value.strip() for value in values]


def _require_few(count: int, place: str) -> None:
    if count > MAX_VARIANTS:
        raise Error(f"{place}: the parameters make more than {MAX_VARIANTS:,} variants.")


def _check_names(benchmark: Benchmark, parameters: Mapping[str, str], document: Document) -> None:
    known = [*benchmark.measured, *parameters]
    for metric, derived in benchmark.derived.items():
        place = _part(document, "derived").place((metric,))
        if metric in benchmark.measured:
            raise Error(f"{place}: '{metric}' is under 'data' too. Give it another name.")
        for name in Expression(derived.expr).names:
            if name not in known:
                raise Error(
                    f"{place}: '{name}' is neither a parameter nor an earlier metric."
                    + suggestion(name, known)
                )
        known.append(metric)
    for number, (_, name) in enumerate(benchmark.entry.output):
        if name not in known:
            warnings.warn(
                f"{_part(document, 'output').place((number,))}: '{name}' is neither a parameter "
                f"nor a metric, so it is not shown.{suggestion(name, known)}",
                stacklevel=1,
            )
