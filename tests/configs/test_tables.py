import pytest

from npucc import Error
from npucc.configs.tables import TableRow, read_table

SPELLINGS = {
    "plain": b"name,size\na,1\nb,2\n",
    "mark, CRLF, trailing commas": b"\xef\xbb\xbfname, size,\r\na, 1,\r\nb ,2,",
    "semicolons": b"name;size\na;1\nb;2\n",
    "Excel's hint": b"sep=;\nname;size\na;1\nb;2\n",
    "UTF-16 tabs": "name\tsize\t\na\t1\t\nb\t2\t\n".encode("utf-16"),
    "blanks": b"name   size\na      1\nb      2\n",
    "Markdown": b"| name | size |\n|---|---:|\n| a | 1 |\n| b | 2 |\n",
    "titles and empty rows": b"Sizes of 2024\n\n,,\nname,size\n,\na,1\n\nb,2\n\n",
    "comments": b"# made up\nname,size\na,1,#first\nb,2\n",
    "quotes and hard blanks": '"name","size"\n"a",\u00a01\n"b","2"\n'.encode(),
    "empty first column": b",name,size\n,a,1\n,b,2\n",
    "repeated header": b"name,size\na,1\nname,size\nb,2\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_table(tmp_path, spelling):
    (tmp_path / "t.csv").write_bytes(SPELLINGS[spelling])
    table = read_table(tmp_path / "t.csv", least_columns=2)
    assert table.names == ["name", "size"]
    assert [row.cells for row in table.rows] == [("a", "1"), ("b", "2")]


def test_rows_know_their_line_and_need_no_header(tmp_path):
    (tmp_path / "t.csv").write_text("\n0.5\n\n1.5\n")
    table = read_table(tmp_path / "t.csv")
    assert table.header is None
    assert [(row.place[-6:], *row.cells) for row in table.rows] == [
        ("line 2", "0.5"),
        ("line 4", "1.5"),
    ]


@pytest.mark.parametrize(
    "text", ["1024", "1,024", "1 024", "1'024", "1024.0", "1024,00", "1.024e3"]
)
def test_whole_numbers(text):
    assert TableRow("here", (text,)).whole_number(0, "the size", 1, 2000) == 1024


@pytest.mark.parametrize("text", ["", "B", "0", "-3", "1.5", "1.000", "2001", "1e999", "nan"])
def test_other_cells_are_refused_with_their_place(text):
    with pytest.raises(Error, match=r"here: the size is .* from 1 to 2,000"):
        TableRow("here", (text,)).whole_number(0, "the size", 1, 2000)


@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!", "#REF!", "#NAME?"])
def test_a_failed_formula_is_a_cell_and_not_a_comment(tmp_path, error):
    (tmp_path / "t.csv").write_text(f"# a note\na,1,{error}\n{error},2\n")
    rows = read_table(tmp_path / "t.csv").rows
    assert [row.cells for row in rows] == [("a", "1", error), (error, "2")]


@pytest.mark.parametrize(
    ("text", "plain"),
    [("0,5", "0.5"), ("1,200.5", "1200.5"), ("1.200,5", "1200.5"), ("1,200", "1,200")],
)
def test_decimals_lose_their_commas_only_where_that_is_certain(text, plain):
    assert TableRow("here", (text,)).decimal(0) == plain
