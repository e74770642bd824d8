import csv
import gzip
import io
import json
import os
import subprocess
import sys
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.sources.formats.test_text import FILES
from tests.sources.reading import FIELDS, ROWS, read
from tests.support import DATA, needs_shared
from tokentint.config.preparing import ReadSettings
from tokentint.errors import DataError
from tokentint.sources import open_source


def saved(name, word="Plum"):
    if name == "a.parquet":
        file = io.BytesIO()
        pq.write_table(pa.Table.from_pylist(json.loads(FILES["a.json"].replace("Plum", word))), file)
        return file.getvalue()
    data = FILES[name.removesuffix(".gz")].replace("Plum", word).encode()
    return gzip.compress(data) if name.endswith(".gz") else data


NAMES = [*FILES, "a.jsonl.gz", "a.parquet"]


@pytest.mark.usefixtures("any_chunk_size")
@pytest.mark.parametrize("name", NAMES)
def test_a_limit_gives_exactly_the_first_records(write, name):
    paths = [write(name, saved(name))] * 2
    for limit in (0, 1, 5, 7, 99):
        assert read(paths, first=limit).rows == (ROWS * 2)[:limit]


@pytest.mark.parametrize("name", NAMES)
def test_the_digest_covers_content_and_cutting_but_no_name(write, monkeypatch, name):
    digest = open_source(write(name, saved(name))).digest
    assert digest == open_source(write(f"moved/other{name}", saved(name))).digest
    assert digest != open_source(write(f"edited/{name}", saved(name, "Pear"))).digest
    monkeypatch.setenv("TOKENTINT_CHUNK_BYTES", "50")
    assert digest != open_source(write(name, saved(name))).digest


def test_the_digest_covers_the_header_and_the_options(write):
    path = write("a.csv", "a,b\nc;d,é\n")
    options = [{}, {"columns": "x,y"}, {"delimiter": ";"}, {"encoding": "latin-1"}]
    digests = {open_source(path, ReadSettings(**each)).digest for each in options}
    assert len(digests | {open_source(write("b.csv", "b,a\nc;d,é\n")).digest}) == 5


@pytest.mark.parametrize("name", NAMES)
def test_no_record_comes_from_a_file_that_changed(write, name):
    path = write(name, saved(name))
    source, before = open_source(path), path.stat()
    write(name, saved(name, "Pear"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DataError, match="changed while"):
        [chunk.read(FIELDS) for chunk in source.chunks()]
    with pytest.raises(DataError, match="changed while"):
        source.check_unchanged()


@pytest.mark.parametrize("name", NAMES)
def test_touching_is_no_change_but_appending_and_deleting_are(write, name):
    path = write(name, saved(name))
    source = open_source(path)
    os.utime(path, (1, 1))
    source.check_unchanged()
    for change in (lambda: write(name, path.read_bytes() + b"{}\n"), path.unlink):
        change()
        with pytest.raises(DataError, match="changed while"):
            source.check_unchanged()


@pytest.mark.parametrize("name", NAMES)
def test_a_detached_chunk_needs_no_file(write, name):
    path = write(name, saved(name))
    [chunk] = [chunk.detached() for chunk in open_source(path).chunks(2)]
    path.unlink()
    assert chunk.read(["input"]).columns == {"input": ["", "007"]}


def test_samples_pass_over_broken_rows_and_keep_the_names_of_broken_fields(write):
    path = write("a.jsonl", 'oops\n{"text":"a","bad":"\\ud800"}\n{"other":1}\n')
    assert open_source([path, write("b.csv", FILES["a.csv"])]).samples() == [
        [{"text": "a", "bad": None}, {"other": 1}],
        ROWS,
    ]


def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[saved("a.jsonl")], daemon=True).start()
    assert read(pipe).rows == ROWS


def test_json_lines_need_no_heavy_import(write):
    script = (
        "import sys; from tokentint.sources import open_source\n"
        "[chunk.read(['input']) for chunk in open_source(sys.argv[1]).chunks()]\n"
        "print({'pyarrow', 'fsspec', 'huggingface_hub', 'yaml', 'urllib.request'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, write("a.jsonl", FILES["a.jsonl"])]
    assert subprocess.check_output(command, text=True) == "set()\n"


def reference(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8", newline="") as file:
        if path.suffix == ".json":
            return json.load(file)
        if ".jsonl" in path.suffixes:
            return [json.loads(line) for line in file]
        if path.suffix == ".tsv":
            return [dict(zip("012", line.rstrip("\n").split("\t"), strict=True)) for line in file]
        return [{name or "0": cell for name, cell in row.items()} for row in csv.DictReader(file)]


@needs_shared
def test_every_real_file_reads_as_the_standard_library_reads_it(monkeypatch):
    monkeypatch.setenv("TOKENTINT_CHUNK_BYTES", "200000")
    paths = [path for path in DATA.glob("*/*") if path.parent.name != "tokenizers"]
    assert len(paths) >= 16
    for path in paths:
        expected = [{"messages": row} if isinstance(row, list) else row for row in reference(path)]
        found = read(path, list({name for row in expected for name in row}))
        assert [getattr(row, "reason", row) for row in found.rows] == expected, path


@pytest.mark.parametrize(("split", "expected"), [("train", [1, 4]), ("test", [0, 2, 3])])
def test_a_folder_beats_a_word_in_the_name_of_a_file_that_is_named(write, split, expected):
    names = ["test/held_out_from_train", "train/unit_test_generation", "training/test", "a/my_test", "a/b"]
    paths = [write(f"{name}.jsonl", json.dumps({"text": at})) for at, name in enumerate(names)]
    assert [row["text"] for row in read(paths, ["text"], split=split).rows] == expected
