import os

import pytest

from npucc import Error
from npucc.files import atomic_write, check_writable, decode_text, read_text, write_text


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    write_text(tmp_path / "out", "old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "out") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "old")]


def test_links_and_modes_survive(tmp_path):
    (tmp_path / "real").touch(mode=0o600)
    (tmp_path / "link").symlink_to("real")
    write_text(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink()
    assert read_text(tmp_path / "real") == "new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    write_text(tmp_path / "pipe", "text")
    assert os.read(reader, 10) == b"text"
    os.close(reader)


@pytest.mark.parametrize("use", [check_writable, read_text, lambda path: write_text(path, "")])
def test_bad_paths_give_the_cause(use, tmp_path):
    with pytest.raises(Error, match="absent does not exist"):
        use(tmp_path / "absent" / "file")
    with pytest.raises(Error, match="is a folder"):
        use(tmp_path)


TEXTS = ["1\n2\n", "# 5 µs, 4×4 – “x”\ncores: 2\n", "a,\u00a01\nb,\u00a02\n", "Größe;;;,,,\n0;1\n"]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("text", TEXTS)
def test_text_reads_the_same_in_every_promised_encoding(text, encoding):
    assert decode_text(text.replace("\n", "\r\n").encode(encoding), "f") == text


@pytest.mark.parametrize(
    "text", ["", "\x1b[1mµ×\x1b[0m", "\u200b1\u00a02", "# 🚀 ──→ ≤", "層,畳込"]
)
def test_valid_utf8_is_never_read_as_anything_else(text):
    assert decode_text(text.encode(), "f") == text
    assert decode_text(text.encode() + b"\x1a", "f") == text


@pytest.mark.parametrize("data", [b"PK\3\4\0\0\0\0", b"\0" * 9, b"\x81\x8d\xff"])
def test_binary_data_is_not_text(data):
    with pytest.raises(Error, match="f is not a text file"):
        decode_text(data, "f")


def test_checking_leaves_nothing_behind(tmp_path):
    check_writable(tmp_path / "out")
    assert not list(tmp_path.iterdir())
