"""Worker processes on this machine.

They are fresh interpreters, not `multiprocessing`'s: a fork can deadlock in a program that has threads,
and a spawn runs the user's script again unless it has a `__main__` guard.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tokentint.errors import StoreError
from tokentint.run.job import Job, Outcome, Task

ONE_THREAD = {
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
"""There is a worker for each core already."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Worker:
    def __init__(self, job: bytes) -> None:
        self._unsent = job
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tokentint.run.worker", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | ONE_THREAD | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C reaches the parent alone, which then stops the workers.
        )

    def run(self, task: Task) -> Outcome:
        process = self.process
        assert process.stdin is not None and process.stdout is not None  # noqa: PT018
        try:
            process.stdin.write(self._unsent)
            self._unsent = b""
            pickle.dump(task, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            answer: Outcome | BaseException = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = process.wait()
            cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise StoreError(
                f"A worker process {cause}. If memory ran out, pass a smaller --workers.\n"
                "Run the same command again: it continues from the finished shards."
            ) from None
        if isinstance(answer, BaseException):
            raise answer
        return answer


class Processes:
    """An `Executor` in which a thread waits on each worker process."""

    def __init__(self, job: Job, count: int) -> None:
        self.window = 4 * count
        pickled = pickle.dumps(job, pickle.HIGHEST_PROTOCOL)
        self._workers = [_Worker(pickled) for _ in range(count)]
        self._idle = queue.SimpleQueue[_Worker]()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(count, "tokentint")

    def submit(self, task: Task) -> Callable[[], Outcome]:
        return self._threads.submit(self._run, task).result

    def _run(self, task: Task) -> Outcome:
        worker = self._idle.get()
        try:
            return worker.run(task)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.process.kill()
        self._threads.shutdown()
        for worker in self._workers:
            with contextlib.suppress(OSError), worker.process:
                pass  # Leaving the block closes its pipes.
            worker.process.wait()
