"""The object that `torch.compile` calls. It imports the compiler on first use; see `_private`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from . import _settings
from ._report import Report
from .kernels import workspace as budgets


@dataclass(kw_only=True, unsafe_hash=True)  # Not frozen: Dynamo sets attributes on a backend that it finds by name.
class Backend:
    """A `torch.compile` backend that fuses what it recognises and hands the graph to stock Inductor.

    Args:
        force: rewrite wherever it is legal, whether or not it pays. Default: `INDUCTOR_EXT_FORCE`.
        dump: a directory that receives each graph before and after rewriting. Default: `INDUCTOR_EXT_DUMP`.
        drop_logits: do not write logits that a graph only returns. Using them is then an error.
            Default: `INDUCTOR_EXT_DROP_LOGITS`.
        workspace: the most temporary memory, in bytes, that a fused loss may use. Logits that are larger are rewritten
            whether or not that is faster. Default: `INDUCTOR_EXT_WORKSPACE`, or else 1 GiB and speed decides.
        recompute_mlp: save only an MLP's input for the backward, which then runs the up projections again. MLPs in
            training are rewritten whether or not that is faster. Default: `INDUCTOR_EXT_RECOMPUTE_MLP`.
    """

    force: bool | None = None
    dump: str | os.PathLike[str] | None = None
    drop_logits: bool | None = None
    workspace: int | None = None
    recompute_mlp: bool | None = None

    __name__ = "inductor_ext"  # what Dynamo calls the backend in its logs and errors

    def __post_init__(self) -> None:
        for name in ("force", "drop_logits", "recompute_mlp"):
            if not isinstance(flag := getattr(self, name), bool | None):
                raise TypeError(f"{name} must be True, False or None, not {flag!r}")
        if not isinstance(self.dump, str | os.PathLike | None):
            raise TypeError(f"dump must be a path or None, not {self.dump!r}")
        budgets.checked(self.workspace)

    def _resolved(self) -> _settings.Settings:
        return _settings.resolve(self.force, self.dump, self.drop_logits, self.workspace, self.recompute_mlp)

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

        return _compile.compile_graph(graph, example_inputs, self._resolved(), mode, options, name)

    def explain(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
        """Report what compiling `fn` for these arguments would rewrite, and what it would decline and why.

        Calls `fn` once, with eager's kernels and side effects. Generates no code.
        """
        from . import _explain

        return _explain.explain(fn, args, kwargs, self._resolved())

    def reset(self) -> None:
        """Free CUDA graphs, as stock Inductor does when `torch.compiler.reset()` is called."""
        from . import _compile

        _compile.reset()
