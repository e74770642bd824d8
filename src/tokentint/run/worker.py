"""A worker process. It reads pickled tasks from a pipe, and answers each on another.

Run as a module, it uses standard input and output, and first reads the job.
"""

import gc
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NoReturn

from tokentint.errors import TokentintError
from tokentint.run.job import Job, ShardTask
from tokentint.store.format.disk import write_atomically


def _exit_with(parent: int) -> None:
    """A killed parent cannot stop its workers, and a long task would not notice the closed pipe."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def _attempt(work: Callable[..., Any], *arguments: Any) -> Any:
    """What the work gives, or an error for the parent to raise."""
    try:
        return work(*arguments)
    except (TokentintError, OSError, MemoryError) as error:
        return error
    except BaseException:  # A panic in a Rust library is no Exception.
        return RuntimeError(f"A tokentint worker failed.\n{traceback.format_exc()}")


def _answer(task: ShardTask, made: Any, answers: IO[bytes]) -> None:
    if not isinstance(made, BaseException):
        parts, outcome = made
        made = _attempt(write_atomically, task.path, parts) or outcome
    try:
        pickle.dump(made, answers)
        answers.flush()
    except BaseException:  # The parent must not wait for an answer that will never come.
        os._exit(1)


def serve(get_job: Callable[[], Job], tasks: IO[bytes], answers: IO[bytes], parent: int) -> NoReturn:
    try:
        if sys.platform != "win32":
            threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
        gc.set_threshold(100_000)  # A chunk is many small objects and hardly any cycles.
        job, writer = get_job(), ThreadPoolExecutor(1)  # It waits on the disk while the next shard is made.
        while True:
            task = pickle.load(tasks)
            writer.submit(_answer, task, _attempt(job.shard, task.chunk, task.origin), answers)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        pass  # The parent is done, or dead.
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # A fork must never return into its parent's code.


if __name__ == "__main__":
    # Whatever a library prints must not get between the answers.
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)
        serve(lambda: pickle.load(sys.stdin.buffer), sys.stdin.buffer, output, int(sys.argv[1]))
