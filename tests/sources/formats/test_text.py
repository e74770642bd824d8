import bz2
import codecs
import gzip
import json
import lzma

import pytest
import zstandard

from tests.sources.reading import ROWS, read, texts
from tests.sources.tables.test_tables import table
from tokentint.config.preparing import ReadSettings
from tokentint.errors import DataError, SettingError
from tokentint.sources import open_source

FILES = {
    "a.csv": table(),
    "a.tsv": table(delimiter="\t", lineterminator="\r\n"),
    "a.json": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "a.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
}
COMPRESS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}


@pytest.mark.usefixtures("any_chunk_size")
@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_changes_nothing(write, name, encoding):
    marked = write(name, ("\ufeff" + FILES[name]).encode(encoding))
    clean = write(f"clean/{name}", FILES[name])
    assert read(marked) == read(clean)
    assert open_source(marked).digest == open_source(clean).digest


@pytest.mark.usefixtures("any_chunk_size")
@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "said"), [("cp1252", "Windows-1252"), ("utf-16-be", "utf-16-be")])
def test_a_guessed_encoding_is_reported(write, name, encoding, said):
    path = write(name, FILES[name].encode(encoding))
    guessed, told = read(path), read(path, encoding=encoding)
    assert guessed.rows == told.rows == ROWS
    assert said in guessed.warnings
    assert not told.warnings


def test_windows_text_in_the_header_or_only_at_the_end(write, monkeypatch):
    monkeypatch.setenv("TOKENTINT_CHUNK_BYTES", "50000")
    assert read(write("a.csv", "Réponse,n\noui,1\n".encode("cp1252")), ["réponse"]).rows == [
        {"réponse": "oui"}
    ]
    assert texts(write("b.csv", b"text\n" + (b"moss" * 100 + b"\n") * 1000 + b"caf\xe9\n"))[-1] == "café"


@pytest.mark.parametrize(
    ("encoding", "text"), [("gb18030", "苔藓是绿色的植物"), ("cp1251", "Мох растёт медленно")]
)
def test_another_script_is_not_misread_as_windows(write, encoding, text):
    path = write("a.csv", f"text\n{text}\n".encode(encoding))
    with pytest.raises(DataError, match="pass encoding with"):
        texts(path)
    assert texts(path, encoding=encoding) == [text]


def test_a_bad_unit_in_utf16_spoils_one_row(write):
    data = codecs.BOM_UTF16_LE + "text\na\nb\ud800 \nc\n".encode("utf-16-le", "surrogatepass")
    assert read(write("a.csv", data), ["text"]).reasons == [None, "invalid Unicode", None]


@pytest.mark.parametrize("encoding", ["klingon", "zip", "rot13"])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(SettingError, match="encoding is"):
        ReadSettings(encoding=encoding)


@pytest.mark.usefixtures("any_chunk_size")
@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("suffix", COMPRESS)
def test_compression_changes_nothing_even_in_several_frames(write, name, suffix):
    data, compress = FILES[name].encode(), COMPRESS[suffix]
    packed, clean = write(f"{name}.{suffix}", compress(data[:70]) + compress(data[70:])), write(name, data)
    assert read(packed) == read(clean)
    assert open_source(packed).digest == open_source(clean).digest


@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_cut_off_compressed_file_is_refused(write, suffix):
    with pytest.raises(DataError, match="damaged or cut-off"):
        read(write("a.jsonl", COMPRESS[suffix](FILES["a.jsonl"].encode())[:-9]))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"```json\n[]\n```", "code fence"),
        (b"\x89PNG\r\n", "not in a format"),
        (bytes(range(256)) * 9, "not in a format"),
    ],
)
def test_what_is_not_data_is_called_by_its_name(write, content, cause):
    with pytest.raises(DataError, match=cause):
        read(write("a.json", content))
