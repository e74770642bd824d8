"""What the ways of running a job have in common."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Generic, Protocol

from tokentint.run import head_start
from tokentint.run.capacity import default_workers
from tokentint.run.job import Job, Outcome, ShardTask
from tokentint.run.worker import Assigned, Done, Work
from tokentint.tokenize.encoding.engines import reference_is_sooner


class Executor(Protocol[Assigned, Done]):
    window: int
    """How many tasks to keep submitted, so that no worker waits and memory stays bounded."""

    def submit(self, task: Assigned) -> Callable[[], Done]:
        """Start a task. The function returned waits for its result."""

    def close(self) -> None:
        """Stop every worker, whatever it is doing."""


class InProcess(Generic[Assigned, Done]):
    """For a job too small to pay for starting workers."""

    window = 1

    def __init__(self, job: Work[Assigned, Done]) -> None:
        self._job = job

    def submit(self, task: Assigned) -> Callable[[], Done]:
        return lambda: self._job.run(task)

    def close(self) -> None:
        pass


_BYTES_FOR_A_WORKER = 8 * 2**20
"""Less than this takes about as long as starting a worker does."""


def start_executor(job: Job, size: int) -> Executor[ShardTask, Outcome]:
    """An executor for about `size` bytes of input."""
    workers = job.settings.workers
    if job.settings.executor == "ray":
        from tokentint.run.cluster import Cluster

        return Cluster(job, workers)
    count = workers or min(default_workers(_worker_bytes(job)), size // _BYTES_FOR_A_WORKER)
    if count < 2 and reference_is_sooner(job.tokenizer.spec, size):
        return InProcess(dataclasses.replace(job, fast=False))
    head_start.finish(job.tokenizer)
    return start_workers(job, count, before_fork=lambda: job.encoder)  # Built once, for all.


def start_workers(
    work: Work[Assigned, Done], count: int, before_fork: Callable[[], object] = lambda: None
) -> Executor[Assigned, Done]:
    """Processes on this machine that each have the work, or this one where others cannot help."""
    if count < 2:
        return InProcess(work)
    import multiprocessing  # Like the pool, it is imported only for a job that is large enough.

    from tokentint.run.processes import Processes

    # A daemon, such as a DataLoader's worker, may have no children. Some sandboxes have no semaphores.
    if not multiprocessing.current_process().daemon:
        if fork := head_start.has_begun() and head_start.is_alone():
            before_fork()
        with contextlib.suppress(OSError, NotImplementedError):
            return Processes(work, count, fork=fork)
    return InProcess(work)


def _worker_bytes(job: Job) -> int:
    """The peak memory of a worker that builds its own tables, with a third to spare: Qwen3's takes 330 MB."""
    return 200 * 2**20 + 1600 * job.tokenizer.vocab_size
