"""The object that `torch.compile` calls. It imports the compiler on first use; see `_private`."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from . import _settings
from ._commands.comparison import Comparison
from ._report import Report


@dataclass(kw_only=True, unsafe_hash=True)  # Not frozen: Dynamo sets attributes on a backend that it finds by name.
class Backend:
    """A `torch.compile` backend that fuses what it recognises and hands the graph to stock Inductor.

    Args:
        force: rewrite wherever it is legal, whether or not it pays. Default: `INDUCTOR_EXT_FORCE`.
        dump: a directory that receives each graph before and after rewriting. Default: `INDUCTOR_EXT_DUMP`.
        drop_logits: return a stand-in for logits that a graph only returns. A loss on it is fused too, and other uses
            compute the logits. A use after the backward is an error. Default: `INDUCTOR_EXT_DROP_LOGITS`.
        workspace: the most temporary memory, in bytes, that a fused loss may use. Below 1 GiB, logits that are larger
            are rewritten whether or not that is faster. Default: `INDUCTOR_EXT_WORKSPACE`, or else 1 GiB.
        recompute_mlp: save only an MLP's input for the backward, which then runs the up projections again. MLPs in
            training are rewritten whether or not that is faster. Default: `INDUCTOR_EXT_RECOMPUTE_MLP`.
        gpu: a card such as "h100" whose verdicts to give. `explain` then needs no GPU, and takes meta tensors.
            Default: `INDUCTOR_EXT_GPU`, or else the card that the tensors are on.
    """

    force: bool | None = None
    dump: str | os.PathLike[str] | None = None
    drop_logits: bool | None = None
    workspace: int | None = None
    recompute_mlp: bool | None = None
    gpu: str | None = None

    __name__ = "inductor_ext"  # what Dynamo calls the backend in its logs and errors

    def __new__(cls, *args: Any, **settings: Any) -> "Backend":
        if cls is Backend and (message := _settings.unknown(settings, _settings.NAMES)):
            raise TypeError(message)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in _settings.FLAGS:
            if not isinstance(flag := getattr(self, name), bool | None):
                raise TypeError(f"{name} must be True, False or None, not {flag!r}")
        if not isinstance(self.dump, str | os.PathLike | None):
            raise TypeError(f"dump must be a path or None, not {self.dump!r}")
        _settings.workspace_bytes(self.workspace)
        _settings.gpu_name(self.gpu)

    def _resolved(self) -> _settings.Settings:
        return _settings.resolve(**{name: getattr(self, name) for name in _settings.NAMES})

    def __call__(
        self,
        graph: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        from ._compiler.inductor import compile_graph

        if stray := next((name for name in _settings.NAMES if name in (options or ())), None):
            raise ValueError(f"options are Inductor's. Pass {stray} as inductor_ext.Backend({stray}=...)")
        return compile_graph(graph, example_inputs, self._resolved(), mode, options, name)

    def explain(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
        """Report what compiling `fn` for these arguments would rewrite, and what it would decline and why.

        Calls `fn` once, with eager's kernels and side effects. Generates no code.
        """
        from ._commands.explain import explain

        return explain(fn, args, kwargs, self._resolved())

    def compare(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
        """Measure `fn` on these arguments in eager, under stock Inductor and under this backend.

        A step includes a backward if the result requires a gradient. Weights, buffers, gradients, tensors among the
        arguments and the random state are left as they were. Progress goes to standard error.
        """
        from ._commands.compare import compare

        self._resolved()  # A bad setting fails now, and not after stock has compiled.
        return compare(fn, args, kwargs, self)

    def reset(self) -> None:
        """Free CUDA graphs, as stock Inductor does when `torch.compiler.reset()` is called."""
        # An import would register functions with Dynamo, which is iterating over that registry.
        if loaded := sys.modules.get(f"{__package__}._compiler.inductor"):
            loaded.reset()


installed: Backend | None = None


def install(backend: Backend | None = None) -> None:
    """Have every later `torch.compile` call that would use stock Inductor use `backend`, by default `Backend()`.

    What is already wrapped keeps its backend. `uninstall` undoes this.
    """
    global installed
    from . import _private

    if not isinstance(backend, Backend | None):
        raise TypeError(f"install needs an inductor_ext.Backend or None, not {backend!r}")
    installed = backend or Backend()
    _private.replace_inductor(installed)


def uninstall() -> None:
    """Have later `torch.compile` calls use stock Inductor again. Does nothing if no backend is installed."""
    global installed
    if installed is not None:
        from . import _private

        _private.replace_inductor(installed := None)
