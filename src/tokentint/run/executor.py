"""What the ways of running a job have in common."""

from collections.abc import Callable
from typing import Protocol

from tokentint.run import head_start
from tokentint.run.job import Job, Outcome, ShardTask
from tokentint.run.processes import Processes, usable_cores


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
    count = workers or min(usable_cores(), size // _BYTES_FOR_A_WORKER)
    head_start.finish(job.tokenizer)
    if count < 2:
        return InProcess(job)
    return Processes(job, count, fork=head_start.has_begun() and head_start.is_alone())
