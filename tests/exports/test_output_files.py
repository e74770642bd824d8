"""Exports and reports that are stopped, find no room, or go to standard output."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import command, made_up_rows, run_command
from tokentint import prepare
from tokentint.adapters import export

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and POSIX signals")

SIGNAL_AT_A_CALL = """
import os, signal, sys
from tokentint.cli.app import main

name, number = sys.argv.pop(1), int(sys.argv.pop(1))
signal.signal(number, signal.SIG_DFL)
function = getattr(os, name)

def call_then_signal(*arguments):
    function(*arguments)
    setattr(os, name, function)
    signal.raise_signal(number)

setattr(os, name, call_then_signal)
main()
"""


@pytest.fixture(scope="module")
def store(gpt2, tmp_path_factory):
    return prepare(made_up_rows(40), gpt2, out=tmp_path_factory.mktemp("rows") / "store", workers=1)


def stopped_after(function, number, *arguments, cwd):
    """Run the command, and send it a signal when it has first called this function of `os`."""
    words = [sys.executable, "-c", SIGNAL_AT_A_CALL, function, str(int(number)), *map(str, arguments)]
    done = subprocess.run(words, cwd=cwd, capture_output=True, timeout=300)
    assert (done.returncode, done.stderr) == (-number, b"")
    return {path.name: path.read_bytes() for path in cwd.iterdir()}


@pytest.mark.parametrize(
    ("name", "signal_name"), [("out.jsonl", "SIGTERM"), ("out.bin", "SIGHUP"), ("out.html", "SIGTERM")]
)
def test_a_signal_leaves_the_old_file_and_no_other(name, signal_name, store, tmp_path):
    (tmp_path / name).write_text("old")
    words = ["stats", store.path, "--html"] if name == "out.html" else ["export", store.path]
    left = stopped_after("fsync", signal.Signals[signal_name], *words, name, "--force", cwd=tmp_path)
    assert left == {name: b"old"}


def test_a_signal_among_the_renames_leaves_all_the_new_files(store, tmp_path):
    left = stopped_after("replace", signal.SIGTERM, "export", store.path, "out.bin", cwd=tmp_path)
    assert left == {path.name: path.read_bytes() for path in export(store, tmp_path / "new/out.bin").files}


def test_a_call_leaves_signal_handlers_as_they_were_and_works_in_a_thread(store, tmp_path):
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL), signal.signal(signal.SIGHUP, print)
    try:
        export(store, tmp_path / "out.jsonl")
        with ThreadPoolExecutor(1) as threads:
            assert threads.submit(export, store, tmp_path / "out.jsonl").result().examples == 40
        assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGHUP)) == (signal.SIG_DFL, print)
    finally:
        signal.signal(signal.SIGTERM, before[0])
        signal.signal(signal.SIGHUP, before[1])


def run_into(output, line, store):
    words = [store.path if word == "STORE" else word for word in line.split()]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    return subprocess.run(
        command(*words), stdout=output, stderr=subprocess.PIPE, text=True, timeout=300, env=environment
    )


@pytest.mark.parametrize(
    "line",
    [
        "--help",
        "recipes",
        "show STORE",
        "stats STORE --json",
        "stats STORE --html -",
        "stats STORE --html /dev/full",
        "export STORE -",
        "export STORE - --to parquet",
        "export STORE /dev/full --to jsonl",
    ],
)
def test_a_full_device_gives_a_message(line, store):
    with open("/dev/full", "wb") as full:
        done = run_into(full, line, store)
    assert done.returncode == 1
    assert done.stderr.count("No space left on device") == 1
    assert "Error" not in done.stderr


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("export STORE -", "Standard output cannot be written: Broken pipe. The export is incomplete.\n"),
        ("stats STORE --json", ""),
        ("show STORE", ""),
    ],
)
def test_a_closed_pipe_gives_no_traceback(line, said, store):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        done = run_into(pipe, line, store)
    assert (done.returncode, done.stderr) == (1, said)


@pytest.mark.parametrize(
    ("verb", "flags"), [("export", []), ("export", ["--to", "parquet"]), ("stats", ["--html"])]
)
def test_a_dash_is_standard_output(verb, flags, store, tmp_path):
    def run(name, *more):
        words = command(verb, store.path, *flags, name, *more)
        return subprocess.run(words, cwd=tmp_path, capture_output=True, check=True, timeout=300).stdout

    printed = run("-")
    assert not list(tmp_path.iterdir())
    run("./-", *([] if flags else ["--to", "jsonl"]))
    assert printed == (tmp_path / "-").read_bytes()


@pytest.mark.parametrize(
    "words", ["export - --to megatron", "export - --validation 0.1", "stats --html - --json"]
)
def test_standard_output_takes_only_one_file(words, store, tmp_path):
    verb, *rest = words.split()
    done = run_command(verb, store.path, *rest, cwd=tmp_path)
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (1, "", [])
    assert "standard output" in done.stderr
