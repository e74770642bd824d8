"""What the ways of running a job have in common."""

import contextlib
import os
from collections.abc import Callable
from typing import Protocol

from tokentint.run import head_start
from tokentint.run.job import Job, Outcome, ShardTask


class Executor(Protocol):
    window: int
    """How many tasks to keep submitted, so that no worker waits and memory stays bounded."""

    def submit(self, task: ShardTask) -> Callable[[], Outcome]:
        """Start a task. The function returned waits until its shard is in place."""

    def close(self) -> None:
        """Stop every worker, whatever it is doing."""


class InProcess:
    """For a job too small to pay for starting workers."""

    window = 1

    def __init__(self, job: Job) -> None:
        self._job = job

    def submit(self, task: ShardTask) -> Callable[[], Outcome]:
        return lambda: self._job.run(task)

    def close(self) -> None:
        pass


_BYTES_FOR_A_WORKER = 8 * 2**20
"""Less than this takes about as long as starting a worker does."""


def start_executor(job: Job, size: int) -> Executor:
    """An executor for about `size` bytes of input."""
    workers = job.settings.workers
    if job.settings.executor == "ray":
        from tokentint.run.cluster import Cluster

        return Cluster(job, workers)
    count = workers or min(_usable_cores(), size // _BYTES_FOR_A_WORKER)
    head_start.finish(job.tokenizer)
    if count < 2:
        return InProcess(job)
    import multiprocessing  # Like the pool, it is imported only for a job that is large enough.

    from tokentint.run.processes import Processes

    # A daemon, such as a DataLoader's worker, may have no children. Some sandboxes have no semaphores.
    if not multiprocessing.current_process().daemon:
        with contextlib.suppress(OSError, NotImplementedError):
            return Processes(job, count, fork=head_start.has_begun() and head_start.is_alone())
    return InProcess(job)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
