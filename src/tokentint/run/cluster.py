"""The same tasks on Ray. Chunks and shards travel with them, so the workers need no shared disk."""

import contextlib
import logging
import os
import pickle
import uuid
from collections.abc import Callable
from typing import Any

from tokentint.errors import SettingError, StoreError, TokentintError
from tokentint.run.head_start import ONE_THREAD
from tokentint.run.job import Job, Outcome, ShardTask
from tokentint.run.local_ray import private_ray
from tokentint.sources import Chunk
from tokentint.store.format.disk import write_atomically
from tokentint.wording import option

_RETRIES = 5
_loaded: dict[str, Job] = {}


def _make_shard(
    run: str, job: list[Any], chunk: Chunk, origin: str
) -> tuple[bytes, Outcome] | TokentintError:
    """Runs on a Ray worker, which keeps the job between tasks.

    `job` is a list of one reference, since Ray would fetch a bare reference for every task.
    """
    import ray

    if run not in _loaded:
        os.environ.update(ONE_THREAD)
        _loaded.clear()
        _loaded[run] = pickle.loads(ray.get(job[0]))
    try:
        parts, outcome = _loaded[run].shard(chunk, origin)
    except TokentintError as error:
        return error
    return b"".join(parts), outcome


class Cluster:
    """An `Executor` on the caller's Ray, else the cluster in `RAY_ADDRESS`, else a local one of its own."""

    def __init__(self, job: Job, workers: int | None) -> None:
        with contextlib.ExitStack() as stack:
            self._ray = ray = _connect(workers, stack)
            self.window = workers or 2 * max(1, int(ray.cluster_resources().get("CPU", 1)))
            self._run, self._job = uuid.uuid4().hex, [ray.put(pickle.dumps(job))]
            self._remote = ray.remote(num_cpus=1, max_retries=_RETRIES)(_make_shard)
            self._pending: set[Any] = set()
            self._stack = stack.pop_all()

    def submit(self, task: ShardTask) -> Callable[[], Outcome]:
        reference = self._remote.remote(self._run, self._job, task.chunk.detached(), task.origin)
        self._pending.add(reference)

        def wait() -> Outcome:
            try:
                answer: tuple[bytes, Outcome] | TokentintError = self._ray.get(reference)
            except self._ray.exceptions.RayError as error:
                raise StoreError(
                    f"A task failed on Ray: {error}\nEvery node needs the same release of tokentint. "
                    "Run the same command again: it continues from the finished shards.",
                    code="dead_worker",
                    status=None,
                ) from None
            self._pending.remove(reference)
            if isinstance(answer, TokentintError):
                raise answer
            write_atomically(task.path, [answer[0]])
            return answer[1]

        return wait

    def close(self) -> None:
        with self._stack:
            for reference in self._pending:
                self._ray.cancel(reference)


def _connect(workers: int | None, stack: contextlib.ExitStack) -> Any:
    try:
        import ray
    except ImportError:
        message = f"{option('executor', 'ray')} needs Ray.\nInstall it with: pip install ray"
        raise SettingError(message, code="missing_package", package="ray") from None
    if ray.is_initialized():
        return ray
    address = os.environ.get("RAY_ADDRESS") or "local"
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    stack.callback(ray.shutdown)
    if address == "local":
        with private_ray():
            # With no TPU to describe, Ray does not ask Google's metadata server about one.
            ray.init(address, num_cpus=workers, resources={"TPU": 0}, include_dashboard=False, **quiet)
        return ray
    try:
        ray.init(address, **quiet)
    except (ConnectionError, ValueError) as error:
        raise SettingError(
            f"Cannot join the Ray cluster at {address}: {error}\n"
            "Check RAY_ADDRESS, or unset it for a local one.",
            code="ray_unreachable",
            address=address,
        ) from None
    return ray
