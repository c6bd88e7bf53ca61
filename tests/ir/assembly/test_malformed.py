"""Malformed assembly gives a line, a column and a cause."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npucc.ir.assembly.assemble import assemble
from npucc.ir.assembly.disassemble import disassemble
from npucc.ir.text.source import Source, SourceError

EXAMPLE = (Path(__file__).parents[3] / "examples" / "linear_relu.s").read_text()
VECTOR = "vector [4], [a:f32[1] @ 0], inputs=[a:f32[1] @ 0], body="


def from_text(text):
    return assemble(Source("k.s", text))


@pytest.mark.parametrize(
    ("marked", "cause"),
    [
        ("»lod [(4)]", "Did you mean 'load'?"),
        ("»load [(4)], a:f32[1] @ 0", "needs 'tile'"),
        ("load [(4)], »tensr=a:f32[1]", "Did you mean 'tensor'?"),
        ("load [(4)], »x:f32[1], a:f32[1] @ 0", "no register or symbol 'x'"),
        ("load [(4)], a:»f33[1] @ 0, a:f32[1] @ 0", "no dtype 'f33'"),
        ("load [»4], a:f32[1] @ 0, a:f32[1] @ 0", "expected (extent, start, step, limit)"),
        ("load [»(4, r1)], a:f32[1] @ 0, a:f32[1] @ 0", "needs 'limit'"),
        ("load [(4)], a:f32[»r1] @ 0, a:f32[1] @ 0", "must be a constant"),
        ("load [(4)], a:i8[1] @ 0, a:i8[1] @ 0, fill=»300", "not a value of type i8"),
        ("»load [(4)], a:f32[1] @ 0, a:i8[1] @ 0", "cannot change the element type"),
        ("»load [(4)], a:f32[1, 1] @ 0, a:f32[1] @ 0", "one stride for each"),
        ("set »7, add, 1", "expected a register"),
        ("set »r256, add, 1", "no register or symbol"),
        ("set r1, add, r1 * »r2", "only by a constant"),
        ("set r1, add, »1.5", "whole number"),
        ("set r1, add, »" + "9" * 5000, "64 bits"),
        ("set r1, add, 0x7fffffffffffffff * »2", "64 bits"),
        ("set r1, add, 1, 2, »3", "too many"),
        ("set r1, add, 1, »left=3", "given twice"),
        ("set r1 »add", "expected"),
        ("set r1, add, »$", "unexpected"),
        ("set r1, add, " + "(" * 64 + "»" + "(" * 100_000, "nested"),
        ("set r1, add, -»" + "-" * 100_000 + "1", "expected"),
        ("»loop r1, 0, 4", "LOOP has no END"),
        ("»end", "END has no LOOP"),
        ("call »nowhere", "no label"),
        ("f: »f:", "defined twice"),
        ("»layer 3", "no layer 3"),
        ("»wait load, store, lag=99", "lag from 0"),
        (VECTOR + "{exp(»y)}", "no value 'y'"),
        (VECTOR + "{exp(»input(1))}", "no input 1"),
        (VECTOR + "{exp(»add(input(0), 1))}", "from f32, i64"),
        (VECTOR + "{»add(input(0))}", "takes 2 arguments"),
        (VECTOR + "{»cast(input(0))}", "needs a type"),
        (".version »3", "format version 3"),
        ("».entry decode, f", "needs '.version 2'"),
        ("».inpt x", "Did you mean '.input'?"),
        ("».config edge", "named twice"),
        (".input x, f32, [»-1]", "negative"),
        (".input »r1, f32, [1]", "already a register"),
        (".tile a, »1024 * 1024 * 1024", "the scratchpad has"),
        (".layer a, operators=»7", "'operators'"),
        ('.layer »"a', "not closed"),
    ],
    ids=lambda value: value[:40],
)
def test_the_place_and_the_cause(marked, cause):
    with pytest.raises(SourceError) as caught:
        from_text(f".config edge\n{marked.replace('»', '')}\nreturn\n")
    assert cause in caught.value.cause
    assert (caught.value.line, caught.value.column) == (2, marked.index("»") + 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "name the chip"),
        (".config edg\nreturn", "edge"),
        (".config edge, cors=2\nreturn", "cores"),
        (".config edge", "no instructions"),
        (".config edge\nbarrier", "must end with RETURN"),
        (".config edge\n.input x, f32, [1000000, 1000000]\nreturn", "bytes of DRAM"),
        (".config edge\nload [(4),", "ends early"),
    ],
)
def test_whole_files(text, cause):
    with pytest.raises(SourceError, match=cause):
        from_text(text)


def test_every_truncation_is_refused():
    for length in range(0, len(EXAMPLE.rstrip()), 7):
        with pytest.raises(SourceError):
            from_text(EXAMPLE[:length])


@settings(max_examples=200)
@given(st.booleans(), st.randoms(use_true_random=False))
def test_a_changed_word_assembles_or_is_pointed_at(is_dump, random):
    text = disassemble(from_text(EXAMPLE)) if is_dump else EXAMPLE
    words = re.findall(r'\s+|"[^"]*"|[\w.]+|.', text)
    strangers = ["", "[]", "()", "{}", "-1", "1e999", "none", '""', "f(1)", "a=1", "9" * 18]
    places = [number for number, word in enumerate(words) if word.strip()]
    words[random.choice(places)] = random.choice(random.choice([words, strangers]))
    try:
        binary = from_text("".join(words))
    except SourceError as error:
        assert error.line > 0 and error.column > 0 and error.cause
    else:
        assert from_text(disassemble(binary)).code == binary.code


def test_line_endings_case_and_comments_do_not_matter():
    variant = EXAMPLE.replace("\n", "\r\n").replace("wait ", "WAIT\t").replace(";", "#").rstrip()
    assert from_text(variant).code == from_text(EXAMPLE).code


def test_the_command_shows_the_line_and_writes_nothing(cli, tmp_path):
    (tmp_path / "k.s").write_text(".config edge\nwait lod, store\nreturn\n")
    outcome = cli("as", "k.s", "-o", "k.npu")
    assert outcome.status == 2 and not (tmp_path / "k.npu").exists()
    assert "k.s:2:6: there is no queue 'lod'" in outcome.err and "^^^" in outcome.err
