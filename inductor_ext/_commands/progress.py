"""Say on standard error what is taking so long."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator


@contextlib.contextmanager
def progress(task: str) -> Iterator[None]:
    """A terminal gets one line that counts the seconds. A log gets a line now and then."""
    terminal, start, done = sys.stderr.isatty(), time.monotonic(), threading.Event()

    def say(state: str, end: str) -> None:
        print(f"inductor_ext: {task}: {state}{time.monotonic() - start:.0f} s", end=end, file=sys.stderr, flush=True)

    def tick() -> None:
        while not done.wait(1 if terminal else 30):
            say("", "\r" if terminal else "\n")

    print(f"inductor_ext: {task}", end="\r" if terminal else "\n", file=sys.stderr, flush=True)
    clock = threading.Thread(target=tick, daemon=True)
    clock.start()
    try:
        yield
    finally:
        done.set()
        clock.join()
        say("ended after ", "\n")
