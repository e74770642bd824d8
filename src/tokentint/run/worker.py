"""A worker process. It reads pickled tasks from a pipe, and answers each on another.

Run as a module, it uses standard input and output, and first reads the job.
"""

import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import IO, NoReturn

from tokentint.errors import TokentintError
from tokentint.run.job import Job, Outcome


def _exit_with(parent: int) -> None:
    """A killed parent cannot stop its workers, and a long task would not notice the closed pipe."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def serve(get_job: Callable[[], Job], tasks: IO[bytes], answers: IO[bytes], parent: int) -> NoReturn:
    try:
        if sys.platform != "win32":
            threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
        job = get_job()
        while True:
            task = pickle.load(tasks)
            answer: Outcome | BaseException
            try:
                answer = job.run(task)
            except (TokentintError, OSError, MemoryError) as error:
                answer = error
            except BaseException:  # A panic in a Rust library is no Exception.
                answer = RuntimeError(f"A tokentint worker failed.\n{traceback.format_exc()}")
            pickle.dump(answer, answers)
            answers.flush()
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
