"""Keeping a language model's keys and values in eight bits."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from npucc.compiler.formats.activations import nearest, reciprocal, rescaled, scale_for
from npucc.compiler.formats.sides import Side, finish
from npucc.compiler.formats.weights import rounded
from npucc.compiler.frontend.builder import Builder
from npucc.errors import Error
from npucc.ir.dtypes import DType
from npucc.ir.formats import Format
from npucc.ir.graph import Generic, Graph, Kernel, LazyArray, Port
from npucc.ir.view import Value, View

_NAME = re.compile(r"(.*[._])?((keys?|values?|k|v|kv)(_?cache)?|cache_?[kv])s?(\.\d+)?")
_INTEGER_HEADROOM = 2  # later tokens may be larger than the example's

Peak = Callable[[list[Value]], Callable[[], float] | None]


def cache_versions(graph: Graph) -> Iterator[tuple[Port, list[Value]]]:
    """Find the state that holds keys or values, each with all that its buffer holds in turn."""
    makers = {op.result: op for op in graph.ops()}
    updates = {port.updates: port.view.value for port in graph.outputs}
    for port in graph.inputs:
        if port.is_state and port.view.dtype.is_float and _NAME.fullmatch(port.name):
            versions, value = [port.view.value], updates.get(port.name)
            while value in makers:
                versions.append(value)
                value = makers[value].init
            yield port, versions


@dataclass(frozen=True)
class _Cache:
    form: Format
    scale: View


def with_narrow_caches(graph: Graph, formats: Mapping[str, Format], peak: Peak) -> Graph:
    """Store each named cache as codes. Its scale is state too, and is handed on with them."""
    b, scales, initials = Builder.after(graph), [], {}
    caches: dict[Value, _Cache] = {}
    narrow: dict[Value, Value] = {}
    for port, versions in cache_versions(graph):
        if form := formats.get(port.name):
            name = f"{port.name}_scale"
            initial = scale_for(peak(versions), form.element, _INTEGER_HEADROOM)
            scale = b.new((), DType.F32, name=name)
            scales.append(Port(name, scale, is_state=True, initial=initial))
            caches |= dict.fromkeys(versions, _Cache(form, scale))
            narrow |= {value: replace(value, dtype=form.element.dtype) for value in versions}
            initials[port.name] = _codes(port, scales[-1], form)
    for op in graph.ops():
        b.location, b.name_stem = op.location, f"{op.result.name}.cache"
        inputs = list(op.inputs)
        for number, access in enumerate(inputs):
            if cache := caches.get(access.value):
                side, dtype = Side.of(op, number), access.view.dtype
                codes = side.source.rewrite({}, narrow)
                wide = rescaled(b, side, codes, cache.scale, cache.form, dtype)
                inputs[number] = replace(side.read(wide), fill=access.fill)
        op = replace(op, inputs=tuple(inputs)) if inputs != list(op.inputs) else op
        if cache := caches.get(op.result):
            _write(b, op, op.rewrite({}, narrow), cache)
        elif op.init in caches:
            raise _refusal(op)
        else:
            b.ops.append(op)

    def retyped(port: Port) -> Port:
        view = replace(port.view, value=narrow.get(port.view.value, port.view.value))
        return replace(
            port, view=view, initial=(port.is_state and initials.get(port.name)) or port.initial
        )

    if returned := [p.name for p in graph.outputs if p.view.value in narrow and not p.updates]:
        raise Error(f"The model returns its cache as '{returned[0]}'. Leave --kv-dtype out.")
    return replace(
        graph,
        inputs=(*map(retyped, graph.inputs), *scales),
        outputs=tuple(map(retyped, graph.outputs)),
        kernels=tuple(map(Kernel.of, b.ops)),
    )


def _write(b: Builder, op: Generic, last: Generic, cache: _Cache) -> None:
    if op.combiner:
        raise _refusal(op)
    inverse, element = reciprocal(b, cache.scale), cache.form.element
    finish(b, op, op.result.dtype, lambda x, by: nearest(x * by, element), [inverse], last)


def _refusal(op: Generic) -> Error:
    return Error(f"{op.location} does more than store in the cache. Leave --kv-dtype out.")


def _codes(cache: Port, scale: Port, form: Format) -> LazyArray:
    def codes() -> np.ndarray:
        assert cache.initial and scale.initial
        steps = cache.initial().astype(np.float32) / scale.initial()
        return rounded(steps, form.element).astype(form.element.dtype.numpy)

    return codes if cache.initial and scale.initial else None
