"""Hashing the source and checking earlier shards, on Ray."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tokentint.run.building.cluster_pass import ClusterPass
from tokentint.run.cluster import RETRIES, connect, window_for

T = TypeVar("T")

_WORTH_A_LOCAL_RAY = 2**33


def _attempt(task: Callable[[], T]) -> T | None:
    try:
        return task()
    except Exception:
        return None


class ClusterHashers:
    """`Hashers` on Ray. They join it when first needed, and stay until `stack` closes."""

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

    def start_pass(self, job: Any, first_task: Any) -> ClusterPass | None:
        started = ClusterPass(connect(self._workers, self._stack), job, self._workers)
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
