"""The work on Ray that makes no shard: hashing, checking, and passes over a store."""

import contextlib
import os
import sys
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tokentint.core.filesystems import holds_in_time
from tokentint.run.cluster import RETRIES, connect, job_on_worker, window_for

T = TypeVar("T")

_WORTH_A_LOCAL_RAY = 2**33


def _attempt(task: Callable[[], T]) -> T | None:
    try:
        return task()
    except Exception:
        return None


def _run_pass(run: str, job: list[Any], task: Any) -> tuple[Any] | None:
    """Runs on a Ray worker. None if it fails there, as it does where the store cannot be reached."""
    try:
        return (job_on_worker(run, job).run(task),)
    except Exception:
        return None


def _try_pass(run: str, job: list[Any], task: Any) -> bool:
    return holds_in_time(lambda: _run_pass(run, job, task) is not None)


class Pass:
    """An executor for a job that reads a store. What a node cannot do is done in this process."""

    def __init__(self, ray: Any, job: Any, workers: int | None) -> None:
        self._ray, self._job, self.window = ray, job, window_for(ray, workers)
        self._shared = uuid.uuid4().hex, [ray.put(ray.cloudpickle.dumps(job))]
        self._remote = ray.remote(num_cpus=1, max_retries=RETRIES)(_run_pass)

    def works(self, task: Any) -> bool:
        with contextlib.suppress(self._ray.exceptions.RayError):
            return bool(self._ray.get(self._ray.remote(num_cpus=1)(_try_pass).remote(*self._shared, task)))
        return False

    def submit(self, task: Any) -> Callable[[], Any]:
        reference = self._remote.remote(*self._shared, task)

        def wait() -> Any:
            answer = None
            with contextlib.suppress(self._ray.exceptions.RayError):
                answer = self._ray.get(reference)
            return self._job.run(task) if answer is None else answer[0]

        return wait

    def close(self) -> None:
        """Its few unfinished tasks write nothing, and end by themselves."""


class ClusterHelpers:
    """`Helpers` on Ray. They join it when first needed, and stay until `stack` closes."""

    reach_remote_files = True

    def __init__(self, workers: int | None, stack: contextlib.ExitStack) -> None:
        self._workers, self._stack = workers, stack

    def are_worth_it(self, size: int) -> bool:
        """Starting a Ray of our own takes seconds, which a store that can be reused should not cost."""
        is_running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        return (
            is_running or (os.environ.get("RAY_ADDRESS") or "local") != "local" or size >= _WORTH_A_LOCAL_RAY
        )

    def pause(self) -> None:
        pass

    def start_pass(self, job: Any, first_task: Any) -> Pass | None:
        started = Pass(connect(self._workers, self._stack), job, self._workers)
        return started if started.works(first_task) else None

    def run(self, tasks: Sequence[Callable[[], T]]) -> list[T | None]:
        if not tasks:
            return []
        ray = connect(self._workers, self._stack)
        remote, window = ray.remote(num_cpus=1, max_retries=RETRIES)(_attempt), window_for(ray, self._workers)
        results: list[T | None] = [None] * len(tasks)
        running: dict[Any, int] = {}

        def finish_one() -> None:
            (reference,), _ = ray.wait(list(running))
            number = running.pop(reference)
            with contextlib.suppress(ray.exceptions.RayError):
                results[number] = ray.get(reference)

        for number, task in enumerate(tasks):
            running[remote.remote(task)] = number
            if len(running) >= window:
                finish_one()
        while running:
            finish_one()
        return results
