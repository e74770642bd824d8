"""Worker processes on this machine.

The command forks them where it has no other thread. Anywhere else loky starts fresh interpreters: a fork
can deadlock in a program that has threads, and `multiprocessing`'s spawn runs the user's script again.
Against bare pipes, the forked pool costs nothing measurable, and loky 0.2 s (under 3%) for 150 MB.
"""

import contextlib
import copy
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any, Generic

from tokentint.errors import StoreError
from tokentint.run import worker
from tokentint.run.head_start import KEEP_MEMORY, ONE_THREAD
from tokentint.run.worker import Assigned, Done, Work
from tokentint.wording import option


def fresh_interpreters(job: Work[Any, Any] | None, count: int, context: Any = None) -> Any:
    """A pool of loky's, whose workers each have `job`, one thread, and this process's `sys.path`."""
    import loky
    from loky.backend.reduction import dumps  # Also for objects of classes in the user's script.

    paths = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONSAFEPATH": "1"}
    return loky.ProcessPoolExecutor(
        count,
        context=context,
        initializer=worker.start,
        initargs=(bytes(dumps(job, protocol=pickle.HIGHEST_PROTOCOL)), os.getpid()),
        env=KEEP_MEMORY | dict(os.environ) | ONE_THREAD | paths,
    )


class Processes(Generic[Assigned, Done]):
    """An `Executor` on a pool of processes."""

    def __init__(self, job: Work[Assigned, Done], count: int, *, fork: bool) -> None:
        self.window = 4 * count
        self._workers: list[Any] = []
        self._unfinished = 0
        if fork and sys.version_info >= (3, 11, 5):  # Before that, a dead worker could hang the pool.
            context = self._noting_workers(multiprocessing.get_context("fork"))
            self._pool = ProcessPoolExecutor(count, context, worker.start, (job, os.getpid()))
        else:
            import loky

            self._pool = fresh_interpreters(
                job, count, self._noting_workers(loky.backend.get_context("loky"))
            )
        self._pool.submit(os.getpid)  # The first task starts the workers, before any thread is started.

    def _noting_workers(self, context: Any) -> Any:
        """Neither pool shows its processes, which are needed to kill them and to say how one died."""

        def make_process(**arguments: Any) -> Any:
            self._workers.append(context.Process(**arguments))
            return self._workers[-1]

        noting = copy.copy(context)
        noting.Process = make_process
        return noting

    def submit(self, task: Assigned) -> Callable[[], Done]:
        self._unfinished += 1
        with self._explaining_a_death():
            future = self._pool.submit(worker.run, task)
        return lambda: self._wait(future)

    def _wait(self, future: Future[Done]) -> Done:
        with self._explaining_a_death():
            outcome = future.result()
        self._unfinished -= 1
        return outcome

    @contextlib.contextmanager
    def _explaining_a_death(self) -> Iterator[None]:
        try:
            yield
        except BrokenExecutor:
            self._pool.shutdown()
            # The pool has ended the other workers, by SIGTERM or (loky) SIGKILL. Any other end is the cause.
            statuses = [process.exitcode for process in self._workers if process.exitcode]
            status = min(statuses, key=lambda code: (code == -15, code == -9), default=0)
            cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise StoreError(
                f"A worker process {cause}. If memory ran out, pass a smaller {option('workers')}.\n"
                "Run the same command again: it continues from the finished shards.",
                code="dead_worker",
                status=status,
            ) from None

    def close(self) -> None:
        for process in self._workers:
            if self._unfinished and process.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        self._pool.shutdown()
        self._workers.clear()
