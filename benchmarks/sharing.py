"""What it means to a case that other cases use the machine too."""

import gc
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeVar

import torch

T = TypeVar("T")

TRIES, PAUSE_SECONDS = 12, 10  # Those that wait keep their own memory, so waiting for long helps nobody.


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class Sharing(NamedTuple):
    shared: bool
    suspended_seconds: Callable[[], float]  # so far
    alone: Callable[[], AbstractContextManager[None]]  # suspends the others, which keep their memory

    def is_crowded_out(self, error: Exception) -> bool:
        """The compiler wraps the allocator's error, and cuBLAS has its own."""
        story = "".join(traceback.format_exception(error))
        return self.shared and any(words in story for words in ("out of memory", "ALLOC_FAILED"))

    def patiently(self, action: Callable[[], T]) -> T:
        """Try again while the others hold too much of the card's memory."""
        for _ in range(TRIES - 1):
            try:
                return action()
            except Exception as error:
                if not self.is_crowded_out(error):
                    raise
            release_memory()
            time.sleep(PAUSE_SECONDS)
        return action()
