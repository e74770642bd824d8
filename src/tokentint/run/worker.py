"""A worker process. It reads a pickled job and then tasks from standard input, and answers each task."""

import os
import pickle
import sys
import threading
import time
import traceback


def _exit_with(parent: int) -> None:
    """A killed parent cannot stop its workers, and a long task would not notice the closed pipe."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def main() -> None:
    if sys.platform != "win32":
        threading.Thread(target=_exit_with, args=(int(sys.argv[1]),), daemon=True).start()
    # Whatever a library prints must not get between the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    from tokentint.errors import TokentintError

    job = pickle.load(sys.stdin.buffer)
    while True:
        task = pickle.load(sys.stdin.buffer)
        try:
            answer = job.run(task)
        except (TokentintError, OSError, MemoryError) as error:
            answer = error
        except BaseException:  # A panic in a Rust library is no Exception.
            answer = RuntimeError(f"A tokentint worker failed.\n{traceback.format_exc()}")
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    try:
        main()
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        os._exit(0)
