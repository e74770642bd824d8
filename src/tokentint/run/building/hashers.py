"""Processes that hash the source and check earlier shards, before the build's own workers exist."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from tokentint.config.preparing import PrepareSettings
from tokentint.sources.scanning import Hashers

if TYPE_CHECKING:
    from tokentint.run.building.cluster_hashers import ClusterHashers
    from tokentint.run.building.cluster_pass import ClusterPass

T = TypeVar("T")

WORTH_HASHERS = 2**30
"""Fewer bytes are hashed sooner by the calling process than hashers start."""

_HASHER_BYTES = 150 * 2**20
_MOST = 8
"""More would only wait for the disk or for memory."""


_cluster: "ContextVar[ClusterHashers | None]" = ContextVar("cluster", default=None)


class LocalHashers:
    """`Hashers` on this machine. They load no tokenizer, and so start quickly."""

    reach_remote_files = False

    def __init__(self, workers: int | None) -> None:
        self._workers = workers
        self._pool: Any = None

    @property
    def _count(self) -> int:
        from tokentint.run.capacity import default_workers

        return min(self._workers or default_workers(_HASHER_BYTES), _MOST)

    def are_worth_it(self, size: int) -> bool:
        if size < WORTH_HASHERS or self._count < 2:
            return False
        import multiprocessing

        return not multiprocessing.current_process().daemon  # That may have no children.

    def run(self, tasks: Sequence[Callable[[], T]]) -> list[T | None]:
        futures = []
        # Some sandboxes have no semaphores, and a hasher may be killed.
        with contextlib.suppress(OSError, RuntimeError):
            for task in tasks:
                futures.append(self._started().submit(task))
        results = [None if future.exception() else future.result() for future in futures]
        return results + [None] * (len(tasks) - len(results))

    def _started(self) -> Any:
        if self._pool is None:
            from tokentint.run.processes import fresh_interpreters

            self._pool = fresh_interpreters(None, self._count)
        return self._pool

    def pause(self, *, at_once: bool = False) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=at_once)
            self._pool = None


@contextlib.contextmanager
def hashers_for(settings: PrepareSettings) -> Iterator[Hashers]:
    with contextlib.ExitStack() as stack:
        if settings.executor == "ray":
            from tokentint.run.building.cluster_hashers import ClusterHashers

            cluster = ClusterHashers(settings.workers, stack)
            stack.callback(_cluster.reset, _cluster.set(cluster))
            yield cluster
        else:
            hashers = LocalHashers(settings.workers)
            stack.push(lambda error, *_: hashers.pause(at_once=error is not None))
            yield hashers


def pass_on_cluster(job: Any, first_task: Any) -> "ClusterPass | None":
    """Within `hashers_for` on Ray, an executor for a pass over a store, if the nodes can read that store."""
    cluster = _cluster.get()
    return cluster.start_pass(job, first_task) if cluster else None
