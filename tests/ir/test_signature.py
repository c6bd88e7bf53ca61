"""Signatures are equal just when ops do the same work, and cached rewrites keep their names."""

from dataclasses import fields, replace

import pytest

from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.formats import Encoding
from npucc.ir.graph import ARGUMENT, Access, Bound, Generic, Kernel, Location, Lookup
from npucc.ir.isa import Unit
from npucc.ir.scalar import Body, Combiner, Step
from npucc.ir.signature import RewriteCache, signature_of
from npucc.ir.space import Space
from npucc.ir.view import Value, View


def vector(name, dtype=DType.F32):
    return Value(name, (8,), dtype)


def whole(value, **more):
    return Access(View.of(value), (Affine.of("i"),), **more)


def product(left, right, result, module=""):
    steps = (Step("input", DType.F32), Step("input", DType.F32, literal=1))
    body = Body((*steps, Step("mul", DType.F32, (0, 1))), (2,))
    inputs, output = (whole(vector(left)), whole(vector(right))), whole(vector(result))
    return Generic((("i", 8),), inputs, output, body, location=Location(module, "mul"))


OP = product("a", "b", "c")
OTHERWISE = {
    "loops": (("i", 4),),
    "inputs": (OP.inputs[0], replace(OP.inputs[1], fill=1)),
    "output": whole(vector("c"), lookup=Lookup(whole(vector("at", DType.I64)), 1, 8)),
    "body": replace(OP.body, results=(1,)),
    "combiner": Combiner.ADD,
    "init": vector("start"),
    "indices": (Affine.of("i"),),
    "is_contraction": True,
    "is_one_hot": True,
    "is_recomputed": True,
    "bounds": (Bound("i", Affine.of(ARGUMENT)),),
    "nonzero": Bound("", Affine.of(ARGUMENT)),
    "encoding": Encoding(sparsity=(2, 4)),
    "unit": Unit("own", 1000),
}


def key(*ops):
    return signature_of(ops).key


def test_names_and_locations_do_not_count():
    assert key(OP) == key(product("x", "y", "z", "elsewhere"))


@pytest.mark.parametrize("name", [f.name for f in fields(Generic) if f.compare])
def test_every_other_field_counts_and_survives_renaming(name):
    op = replace(OP, **{name: Location("there") if name == "location" else OTHERWISE[name]})
    assert (key(op) == key(OP)) == (name == "location")
    assert op.renamed({}) == op


def test_dataflow_types_and_memories_count():
    assert key(product("a", "a", "c")) != key(OP)
    assert key(OP, product("c", "b", "d")) != key(OP, product("a", "b", "d"))
    for change in ({"dtype": DType.BF16}, {"shape": (16,)}, {"space": Space.SHARED}):
        assert key(OP.renamed({vector("a"): replace(vector("a"), **change)})) != key(OP)


def test_a_rewrite_runs_once_for_equal_ops_and_facts():
    cache, runs = RewriteCache(), []

    def swapped(op):
        location = replace(op.location, operator="swap")
        return [Kernel.of(replace(op, inputs=op.inputs[::-1], location=location))]

    def rewritten(op, fact):
        return cache.rewritten([op], lambda: runs.append(op) or swapped(op), lambda _: fact)

    second, third = product("x", "y", "z", "second"), product("u", "v", "w", "third")
    for op, fact in ((OP, 0), (second, 0), (third, 1)):
        assert rewritten(op, fact) == swapped(op)
    assert runs == [OP, third]
