import json
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npucc.backend_sim.hazards.checker import MAX_HAZARDS, check_hazards
from npucc.backend_sim.launch import Launch
from npucc.ir.assembly.assemble import assemble
from npucc.ir.text.source import Source

HEAD = """
.config edge, cores={cores}, scratchpad.size=4096, shared_memory.size="1MiB"
.input x, f32, [64]
.constant k, f32, [1, 2, 3, 4]
.allocation t, size_bytes=256
.tile a, 256
.tile b, 256
"""
LOAD = "load [(16)], x:f32[1], a:f32[1]"
COPY = "vector [16], [b:f32[1]], inputs=[a:f32[1]], body=input(0)"
STORE = "store [(16)], t:f32[1], b:f32[1]"
FILL = "vector [16], [b:f32[1]], body=1.0\nwait store, vector"


def text_of(*lines, cores=1):
    return HEAD.format(cores=cores) + "\n".join(lines) + "\nreturn\n"


def check(*lines, cores=1, **options):
    return check_hazards(
        Launch(assemble(Source("test.s", text_of(*lines, cores=cores)))), **options
    )


def found(*lines, cores=1):
    """Each hazard's kind and instructions."""
    hazards = check(*lines, cores=cores).hazards
    return [(each.kind, *(site.pc for site in each.sites)) for each in hazards]


def test_a_missing_wait_names_both_instructions_and_their_layers():
    lines = ".layer fetch", ".layer use", "layer fetch", LOAD, "layer use", COPY
    assert str(check(*lines)) == (
        "missing wait: VECTOR (instruction 3, core 0, layer 'use') reads 'a' at byte 0 of core 0's "
        "scratchpad, where LOAD (instruction 1, core 0, layer 'fetch') writes 'a', and nothing "
        "makes the vector queue wait for the load queue."
    )


def test_order_passes_through_other_queues():
    chain = LOAD, "wait vector, load", COPY, "wait store, vector", STORE
    assert found(*chain, "store [(16)], t:f32[1], a:f32[1]", "wait load, store", LOAD) == []
    assert found(*chain, LOAD) == [("missing wait", 5, 2)]


def test_a_wait_with_no_command_after_it_passes_nothing_on():
    lines = LOAD, "wait vector, load", "wait store, vector", "store [(16)], t:f32[1], a:f32[1]"
    assert found(*lines) == [("missing wait", 3, 0)]


@pytest.mark.parametrize(("lag", "kinds"), [(0, []), (1, []), (2, ["missing wait"])])
def test_a_ring_allows_a_lag_of_one_less_than_its_depth(lag, kinds):
    slot = "a:f32[1] @ a + 64 * r2"
    report = check(
        "loop r1, 0, 5000",
        "set r2, mod, r1, 2",
        f"wait load, 4, lag={lag}",
        LOAD.replace("a:f32[1]", slot),
        "wait vector, load",
        COPY.replace("a:f32[1]", slot),
        "signal 4, vector",
        "end",
    )
    assert [each.kind for each in report.hazards] == kinds
    assert report.commands == 10_000


def test_a_tile_written_over_a_live_one():
    over = "load [(4)], x:f32[1], other:f32[1] @ a + 48"
    assert found(LOAD, over, "wait vector, load", COPY) == [("overlap", 3, 1)]
    assert found(over, LOAD, "wait vector, load", COPY) == []


def test_unwritten_reads():
    assert found(COPY) == [("unwritten read", 0)]
    assert found(LOAD.replace("16", "15"), "wait vector, load", COPY) == [("unwritten read", 2)]
    assert found(LOAD.replace("x:", "t:")) == [("unwritten read", 0)]
    assert found(FILL, STORE + ", combiner=add") == [("unwritten read", 2)]
    total = "vector [16], [b:f32[0]], [add], body=1.0, accumulate="
    assert found(total + "0", total + "1") == []
    assert found(total + "1") == [("unwritten read", 0)]


def test_an_output_with_a_hole():
    store = "store [({})], y:f32[1], b:f32[1]"
    assert found(".output y, f32, [16]", FILL, store.format(16)) == []
    report = check(".output y, f32, [16]", FILL, store.format(15))
    assert "output 'y'" in str(report) and "nothing has written" in str(report)


def test_padding_is_written_to_the_tile_and_not_read_from_the_tensor():
    padded = "load [(16, -3, limit=4)], k:f32[1], a:f32[1]"
    assert found(padded, "wait vector, load", COPY) == []
    assert found(FILL, "store [(32, limit=16)], t:f32[1], b:f32[1]") == []


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("load [(16, 49)], x:f32[1], a:f32[1]", "but it lies at bytes 512 to 767 of DRAM"),
        ("load [(2)], x:f32[-1], a:f32[1]", "at byte 508 of DRAM"),
        ("load [(16)], x:f32[1], a:f32[1] @ 4036", "of which there are 4,096"),
        ("load [(16)], x:f32[1], a:f32[1] @ -4", "at byte -4 of the scratchpad"),
        ("load [(1)], far:f32[1] @ 768, a:f32[1]", "of which there are 768"),
        ("load [(5)], x:f32[0x40000000000000], a:f32[1]", "reads 'x'"),
        ("load [(1)], x:f32[1] @ 0x7fffffffffffffff, a:f32[1]", "reads 'x'"),
        ("load [(4)], a:f32[1] @ 4090, b:f32[1], space=scratchpads", "into the next"),
        (f"{FILL}\nstore [(4)], k:f32[1], b:f32[1]", "read-only"),
    ],
)
def test_out_of_range(line, words):
    (hazard,) = check(line, cores=2).hazards
    assert hazard.kind == "out of range" and words in hazard.message


def test_cores_race_unless_a_barrier_parts_them():
    own = "store [(16, 16 * r0, limit=64)], t:f32[1], b:f32[1]"
    others = "load [(16, 16 - 16 * r0, limit=64)], t:f32[1], a:f32[1]"
    assert found(FILL, own, "barrier", others, cores=2) == []
    assert ("race", 3, 2) in found(FILL, own, others, cores=2)
    assert found(FILL, STORE, cores=2) == [("race", 2, 2)]


def test_a_read_by_another_core_is_remembered_past_ones_own():
    only_last = "loop r1, 1, r0 + 1", "wait store, load", "store [(16)], x:f32[1], a:f32[1]", "end"
    assert found(LOAD, *only_last, cores=2) == [("race", 3, 0)]


@pytest.mark.parametrize("space", ["shared", "scratchpads"])
def test_a_tensor_on_chip_lives_across_layers(space):
    def program(between):
        return (
            f".allocation kept, {space}, 1024, 128, first_layer=0, last_layer=2",
            ".layer make, tensors={out=kept}",
            ".layer other, tensors={in=x}",
            ".layer use, tensors={in=kept}",
            FILL,
            f"store [(16)], out:f32[1] @ kept + 64 * r0, b:f32[1], space={space}",
            "barrier\nlayer other",
            between,
            "barrier\nlayer use",
            f"load [(32)], in:f32[1] @ kept, a:f32[1], space={space}",
        )

    assert found(*program("load [(4)], in:f32[1] @ x, a:f32[1]"), cores=2) == []
    tile_on_top = found(*program("load [(4)], in:f32[1] @ x, a:f32[1] @ 1024"), cores=2)
    assert tile_on_top == ([("overlap", 8, 5)] if space == "scratchpads" else [])


def test_a_tile_does_not_outlive_a_compiled_layer():
    layers = ".layer one, tensors={x=x}", ".layer two, tensors={x=x}"
    assert found(*layers, LOAD, "barrier", "layer two", COPY) == [("unwritten read", 3, 0)]


def test_a_tensor_used_outside_its_life():
    short = ".allocation u, size_bytes=64, last_layer=0", ".layer one", ".layer two"
    report = check(*short, "layer two", FILL, STORE.replace("t:", "u:"))
    assert "live only in layers 0 to 0" in str(report)


@pytest.mark.parametrize(("column", "kinds"), [("2 * r0", set()), ("r0", {"race"})])
def test_a_scatter_may_touch_any_row(column, kinds):
    scatter = (
        f"store [(3, limit=3), (2, {column}, limit=4)], x:f32[0, 1], b:f32[2, 1],"
        "gather=(a:i32[1, 0], stride=4, limit=16), combiner=add"
    )
    indices = "vector [3], [a:i32[1]], body=7:i32"
    assert {kind for kind, *_ in found(indices, FILL, scatter, cores=2)} == kinds


def test_deadlock_says_who_waits_for_whom():
    (hazard,) = check("loop r1, r0, 2", "barrier", "end", cores=4).hazards
    assert str(hazard) == (
        "deadlock: cores 0, 1 wait at a BARRIER (instruction 1, layer 'main') for cores 2, 3 that "
        "have ended (instruction 3, layer 'main'). Every core must reach every barrier."
    )


def test_it_stops_early():
    many = check(*[COPY] * 2 * MAX_HAZARDS, "barrier")
    assert len(many.hazards) == MAX_HAZARDS and not many.is_complete
    endless = check("loop r1, 0, 10000000000", LOAD, "end", max_commands=5000)
    assert endless.passed and not endless.is_complete


boxes = st.lists(
    st.tuples(st.integers(1, 5), st.integers(-3, 3), st.integers(1, 3), st.integers(-9, 24)),
    min_size=1,
    max_size=3,
)


@settings(max_examples=150)
@given(boxes, boxes, st.integers(-12, 12))
def test_strided_accesses_clash_exactly_when_they_share_a_byte(first, second, distance):
    def elements(box, base):
        axes = ([s + k * i for i in range(n) if 0 <= s + k * i < 7] for n, s, k, _ in box)
        return {base + sum(p * a[3] for p, a in zip(at, box, strict=True)) for at in product(*axes)}

    def store(box, base):
        axes = ", ".join(f"({n}, {start}, {step}, 7)" for n, start, step, _ in box)
        tensor = f"u:f32{[axis[3] for axis in box]} @ u + 4 * ({base})"
        return f"store [{axes}], {tensor}, b:f32{[0] * len(box)}"

    on_first_core = "loop r1, r0, 1", store(first, 200), "end"
    on_second_core = "loop r1, 0, r0", store(second, 200 + distance), "end"
    hazards = found(
        ".allocation u, size_bytes=4096", FILL, *on_first_core, *on_second_core, cores=2
    )
    is_shared = elements(first, 200) & elements(second, 200 + distance)
    assert hazards == ([("race", 6, 3)] if is_shared else [])


def test_memory_cut_into_many_pieces():
    big = ".allocation u, size_bytes=80000", FILL
    interleaved = "store [(10000, r0, 2, 20000)], u:f32[1], b:f32[0]"
    whole = "load [({}, limit=20000)], u:f32[1], a:f32[0]"
    assert found(*big, interleaved, "barrier", whole.format(20000), cores=2) == []
    assert found(*big, interleaved, "barrier", whole.format(20000)) == [("unwritten read", 4)]


def test_the_command(cli, tmp_path):
    for name, lines in {"good": (LOAD, "wait vector, load", COPY), "bad": (LOAD, COPY)}.items():
        (tmp_path / f"{name}.s").write_text(text_of(*lines))
        assert cli("as", f"{name}.s", "-o", f"{name}.npu").status == 0
    good = cli("sim", "good.npu", "--check-hazards")
    assert good.status == 0 and "none in 2 commands" in good.out
    bad = cli("sim", "bad.npu", "--check-hazards")
    assert bad.status == 1 and "missing wait: VECTOR (instruction 1" in bad.out
    (hazard,) = json.loads(cli("sim", "bad.npu", "--check-hazards", "--json", "-").out)["hazards"][
        "found"
    ]
    assert [site["pc"] for site in hazard["sites"]] == [1, 0]
    assert cli("sim", "bad.npu").status == 0
