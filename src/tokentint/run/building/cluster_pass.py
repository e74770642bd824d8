"""A pass over a store, such as cleaning's, on Ray."""

import contextlib
import uuid
from collections.abc import Callable
from typing import Any

from tokentint.core.filesystems import holds_in_time
from tokentint.run.cluster import RETRIES, job_on_worker, window_for


def _run_pass(run: str, job: list[Any], task: Any) -> tuple[Any] | None:
    """Runs on a Ray worker. None if it fails there, as it does where the store cannot be reached."""
    try:
        return (job_on_worker(run, job).run(task),)
    except Exception:
        return None


def _try_pass(run: str, job: list[Any], task: Any) -> bool:
    return holds_in_time(lambda: _run_pass(run, job, task) is not None)


class ClusterPass:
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
