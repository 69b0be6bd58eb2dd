"""Write each graph, before and after rewriting, to a directory."""

import itertools
import os
from pathlib import Path

from torch import fx

_numbers = itertools.count()


class Dump:
    """The files of one graph. Without a directory it writes nothing."""

    def __init__(self, directory: Path | None) -> None:
        # The process id keeps the ranks of a distributed run apart.
        self._stem = None if directory is None else directory / f"graph_{os.getpid()}_{next(_numbers):03}"

    def graph(self, stage: str, graph: fx.GraphModule) -> None:
        if self._stem is not None:
            self.text(f"{stage}.py", graph.print_readable(print_output=False))

    def text(self, name: str, content: object) -> None:
        if self._stem is None:
            return
        try:
            self._stem.parent.mkdir(parents=True, exist_ok=True)
            Path(f"{self._stem}_{name}").write_text(f"{content}\n", encoding="utf-8")
        except OSError as error:
            raise OSError(f"cannot write to the dump directory (INDUCTOR_EXT_DUMP): {error}") from error
