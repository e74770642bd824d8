"""Worker processes on this machine.

They are fresh interpreters, not `multiprocessing`'s: a fork can deadlock in a program that has threads,
and a spawn runs the user's script again unless it has a `__main__` guard. Only the command forks.
"""

import contextlib
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, cast

from tokentint.errors import StoreError
from tokentint.run.head_start import KEEP_MEMORY, ONE_THREAD
from tokentint.run.job import Job, Outcome, ShardTask


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Fork:
    """A forked worker, with as much of `Popen`'s interface as is used here."""

    def __init__(self, job: Job) -> None:
        from tokentint.run.worker import serve

        (tasks, to_child), (from_child, answers), parent = os.pipe(), os.pipe(), os.getpid()
        self._pid, self._status = os.fork(), cast(int | None, None)
        if not self._pid:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            os.close(to_child)
            os.close(from_child)
            serve(lambda: job, os.fdopen(tasks, "rb"), os.fdopen(answers, "wb"), parent)
        os.close(tasks)
        os.close(answers)
        self.stdin, self.stdout = os.fdopen(to_child, "wb"), os.fdopen(from_child, "rb")

    def kill(self) -> None:
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def wait(self) -> int:
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return self._status


def _spawn() -> "subprocess.Popen[bytes]":
    path = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "tokentint.run.worker", str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=KEEP_MEMORY | dict(os.environ) | ONE_THREAD | path,
        start_new_session=True,  # Ctrl-C reaches the parent alone, which then stops the workers.
    )


class _Worker:
    def __init__(self, process: "_Fork | subprocess.Popen[bytes]", unsent: bytes = b"") -> None:
        self.process, self._unsent = process, unsent
        self._tasks, self._answers = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
        self._sending, self._receiving = threading.Lock(), threading.Lock()

    def run(self, task: ShardTask) -> Outcome:
        """Two threads may call it at once. Each queues for its answer before the next can send."""
        try:
            with contextlib.ExitStack() as turn:
                with self._sending:
                    self._tasks.write(self._unsent)
                    self._unsent = b""
                    pickle.dump(task, self._tasks, pickle.HIGHEST_PROTOCOL)
                    self._tasks.flush()
                    turn.enter_context(self._receiving)
                answer: Outcome | BaseException = pickle.load(self._answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            with self._receiving:
                status = self.process.wait()
            cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise StoreError(
                f"A worker process {cause}. If memory ran out, pass a smaller --workers.\n"
                "Run the same command again: it continues from the finished shards."
            ) from None
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def close(self) -> None:
        self.process.wait()
        self._answers.close()
        with contextlib.suppress(OSError):
            self._tasks.close()


class Processes:
    """An `Executor` that keeps two tasks with each worker process, and a thread waiting on each task."""

    def __init__(self, job: Job, count: int, *, fork: bool) -> None:
        self.window = 4 * count
        if fork:
            job.encoder  # noqa: B018  Built once, for all.
            gc.freeze()  # Or each worker's collector would touch, and so copy, every shared object.
            self._workers = [_Worker(_Fork(job)) for _ in range(count)]
        else:
            pickled = pickle.dumps(job, pickle.HIGHEST_PROTOCOL)
            self._workers = [_Worker(_spawn(), pickled) for _ in range(count)]
        self._idle = queue.SimpleQueue[_Worker]()
        for worker in self._workers * 2:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(2 * count, "tokentint")

    def submit(self, task: ShardTask) -> Callable[[], Outcome]:
        return self._threads.submit(self._run, task).result

    def _run(self, task: ShardTask) -> Outcome:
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
            worker.close()
