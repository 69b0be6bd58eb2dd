"""The object that `torch.compile` calls. It imports the compiler on first use; see `_private`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from . import _settings
from ._report import Report


@dataclass(kw_only=True, unsafe_hash=True)  # Not frozen: Dynamo sets attributes on a backend that it finds by name.
class Backend:
    """A `torch.compile` backend that fuses what it recognises and hands the graph to stock Inductor.

    Args:
        force: rewrite wherever it is legal, whether or not it pays. Default: `INDUCTOR_EXT_FORCE`.
        dump: a directory that receives each graph before and after rewriting. Default: `INDUCTOR_EXT_DUMP`.
    """

    force: bool | None = None
    dump: str | os.PathLike[str] | None = None

    __name__ = "inductor_ext"  # what Dynamo calls the backend in its logs and errors

    def __post_init__(self) -> None:
        if not isinstance(self.force, bool | None):
            raise TypeError(f"force must be True, False or None, not {self.force!r}")
        if not isinstance(self.dump, str | os.PathLike | None):
            raise TypeError(f"dump must be a path or None, not {self.dump!r}")

    def __call__(
        self,
        graph: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        from . import _compile

        settings = _settings.resolve(self.force, self.dump)
        return _compile.compile_graph(graph, example_inputs, settings, mode, options, name)

    def explain(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
        """Report what compiling `fn` for these arguments would rewrite, and what it would decline and why.

        Calls `fn` once, with eager's kernels and side effects. Generates no code.
        """
        from . import _explain

        return _explain.explain(fn, args, kwargs, _settings.resolve(self.force, self.dump))

    def reset(self) -> None:
        """Free CUDA graphs, as stock Inductor does when `torch.compiler.reset()` is called."""
        from . import _compile

        _compile.reset()
