"""Running a command as a whole process, for its time or for the memory of all its processes."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

import psutil

_AS_INSTALLED = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
"""pip compiles what it installs. An editable install is compiled on first use, unless this forbids it."""


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mb: float
    """The largest sum of resident memory over the process and its children. 0 if it was not watched."""
    output: str


def tokentint(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "tokentint", *map(str, arguments)]


def run(command: list[str], *, watch_every: float | None = None) -> Run:
    """Watching takes processor time from the command, so time a fast command in a run of its own."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=_AS_INSTALLED)
        while watch_every and process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                parent = psutil.Process(process.pid)
                peak = max(peak, sum(own.memory_info().rss for own in [parent, *parent.children(True)]))
            time.sleep(watch_every)
        failed, seconds = process.wait(), time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if failed:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()[-4000:]}")
        return Run(seconds, peak / 1e6, output.read())
