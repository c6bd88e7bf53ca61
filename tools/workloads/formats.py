"""Giving a captured workload the formats that its options, a file and its checkpoint ask for."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from npucc import progress
from npucc.compiler.formats.caches import cache_versions
from npucc.compiler.formats.choice import Rule, Storage
from npucc.compiler.formats.quantize import quantized
from npucc.compiler.parallel.moves import POSITION
from npucc.configs.documents import read_yaml
from npucc.configs.schema import parse_sparsity
from npucc.configs.validation import canonical_key
from npucc.errors import Error, require_version, suggestion
from npucc.ir.formats import Format
from npucc.ir.graph import Generic, Graph
from npucc.ir.manifest import Mesh
from npucc.ir.view import Value
from npucc.tools.checking.exact import evaluate_exactly
from npucc.tools.checking.leaves import leaves_of
from npucc.tools.checking.walk import Walker
from npucc.tools.run.options import KV_DTYPES, NARROW_DTYPES, WEIGHT_DTYPES, Options, flag_of
from npucc.tools.run.workload import Workload

FORMAT_VERSION = 1
_CHOICES = {"dtype": NARROW_DTYPES, "weight_dtype": WEIGHT_DTYPES, "kv_dtype": KV_DTYPES}
_KEYS = (*_CHOICES, "sparsity")


def storage_of(weight_dtype: str) -> Storage:
    return Storage(Format.INT8_GROUPS if weight_dtype == "int8" else Format(weight_dtype))


def rules_of(options: Options) -> list[Rule]:
    """Give the rules of the options, and then those of their file."""
    given = {key: getattr(options, key) for key in _KEYS}
    given["dtype"] = options.dtype if options.dtype in NARROW_DTYPES else None
    rules = [
        Rule("*", _changes(key, value), f"{flag_of(key)} {value}")
        for key, value in given.items()
        if value
    ]
    return rules + (list(_read_rules(options.formats)) if options.formats else [])


def _changes(key: str, text: str | None) -> dict[str, Any]:
    if key == "sparsity":
        return {"sparsity": parse_sparsity(text) if text else ()}
    if key == "weight_dtype":
        return {"weights": text and storage_of(text)}
    return {"activations" if key == "dtype" else "cache": text and Format(text)}


def _read_rules(path: str) -> Iterator[Rule]:
    document = read_yaml(path)
    data = {canonical_key(key): (key, value) for key, value in document.data.items()}
    require_version(path, data.pop("format_version", (None, FORMAT_VERSION))[1], FORMAT_VERSION)
    top, layers = data.pop("layers", (None, None))
    if data or not layers or not isinstance(layers, Mapping):
        raise Error(
            f"{path}: give only 'layers', with a module's name or pattern on each line below it, "
            "as in lm_head: {weight_dtype: int8}."
        )
    for pattern, settings in layers.items():
        place, changes = document.place((top, pattern)), dict[str, Any]()
        if _is_none(settings):
            settings = dict.fromkeys(_KEYS)
        if not isinstance(settings, Mapping):
            raise Error(f"{place}: give none, or some of {', '.join(_KEYS)}, as in {{dtype: fp8}}.")
        for typed, value in settings.items():
            changes |= _setting(canonical_key(typed), value, document.place((top, pattern, typed)))
        yield Rule(str(pattern), changes, place)


def _is_none(value: object) -> bool:
    return str(value).strip().lower() in ("none", "null", "")


def _setting(key: str, value: object, place: str) -> dict[str, Any]:
    if key not in _KEYS:
        raise Error(
            f"{place}: there is no '{key}'.{suggestion(key, _KEYS)} Use {', '.join(_KEYS)}."
        )
    text = None if _is_none(value) else str(value).strip().lower()
    if text and text not in _CHOICES.get(key, [text]):
        raise Error(f"{place}: there is no {key} '{text}'. Use none, {', '.join(_CHOICES[key])}.")
    try:
        return _changes(key, text)
    except ValueError as error:
        raise Error(f"{place}: sparsity is '{text}'; {error}.") from None


def with_formats(workload: Workload) -> Workload:
    """Quantise each chip's graph, and keep the graphs as they were for the value check."""
    options, graph = workload.options, workload.graph
    if not (rules := [*workload.own_formats, *rules_of(options)]):
        return workload
    if not isinstance(graph, Graph) or graph.while_loops or any(k.schedule for k in graph.kernels):
        raise Error(
            f"{workload.name} has a while loop or is compiled in part, so it cannot be quantised. "
            "Leave out the formats."
        )
    graphs = [graph, *workload.rank_graphs]
    checkpoint = {} if options.sparsity or options.formats else workload.checkpoint
    peaks = _Peaks(graphs, workload)
    first, *others = (quantized(each, rules, peaks.of, checkpoint) for each in graphs)
    digest = workload.digest and hashlib.sha256(f"{workload.digest}{rules}".encode()).hexdigest()
    return replace(workload, graph=first, rank_graphs=others, unquantized=graphs, digest=digest)


def _positions(mesh: Mesh, rank: int) -> dict[str, int]:
    axes = enumerate(mesh.axes)
    return {POSITION + axis.name: rank // mesh.stride(n) % axis.size for n, axis in axes}


class _Peaks:
    """The largest magnitudes of products' operands and of caches, on the example inputs."""

    def __init__(self, graphs: Sequence[Graph], workload: Workload) -> None:
        self._metadata, self._inputs = workload.metadata, workload.metadata.example_inputs
        self._graphs = graphs

    def of(self, values: list[Value]) -> Callable[[], float] | None:
        def peak() -> float:
            largest = max(self._measured.get(value, 0.0) for value in values)
            if not math.isfinite(largest):
                raise Error(
                    f"Quantising needs finite values to scale from, but '{values[0].name}' holds "
                    f"{largest} on the example inputs. Give other inputs."
                )
            return largest

        return None if self._inputs is None else peak

    @cached_property
    def _measured(self) -> dict[Value, float]:
        graph, peaks = self._graphs[0], dict[Value, float]()
        wanted = {each.value for op in graph.ops() if op.is_contraction for each in op.inputs}
        wanted |= {value for _, versions in cache_versions(graph) for value in versions}

        def note(value: Value, array: np.ndarray) -> None:
            largest = float(np.abs(array).max(initial=0))
            peaks[value] = float(np.maximum(largest, peaks.get(value, 0)))

        def visit(
            op: Generic, arrays: Mapping[Value, np.ndarray], result: np.ndarray
        ) -> np.ndarray:
            for value in wanted.intersection(op.reads()):
                if value not in graph.constants or op.is_contraction:
                    note(value, arrays[value])
            if op.result in wanted:
                note(op.result, result)
            return result

        mesh = self._metadata.mesh
        leaves = [
            leaves_of(each, self._inputs or (), _positions(mesh, rank))
            for rank, each in enumerate(self._graphs)
        ]
        with progress.task("Measuring activations"):
            evaluate_exactly(
                Walker(graph, mesh), leaves, {p.view.value for p in graph.outputs}, visit
            )
        return peaks
