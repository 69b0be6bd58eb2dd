"""Count the patterns in running code, by following its tensors through PyTorch's dispatcher.

It shares nothing with the matcher. It knows no activation by name, and does not ask whether a pattern could be fused.
"""

import contextlib
import os
import re
import traceback
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import inductor_ext.ops  # noqa: F401 (It defines the ops.)

# Each with its family.
KINDS = {"gated MLP": "gate", "plain MLP": "gate", "other gate": "gate", "loss": "logsumexp", "Sinkhorn": "sinkhorn"}
KINDS |= {(ATTENTION := "masked attention"): "attention"}
ALONE = "alone"  # a gated MLP whose gate was rewritten without its linear layers
HALF_STEPS = 4  # make a Sinkhorn loop

_LINEAR = {"add", "sub", "rsub", "mul", "div", "neg", "where", "masked_fill"}
_COPIES = {"_to_copy", "clone", "_unsafe_view"}
_NOT_THE_MODEL = (os.path.dirname(torch.__file__) + os.sep, __file__)


class Pattern(NamedTuple):
    kind: str
    source: str  # "file:line"


@dataclass(eq=False)
class _Root:
    """A tensor that is not an elementwise function of one earlier tensor."""

    projection_of: "_Root | None" = None  # if it comes from a linear layer, that layer's input
    is_part: bool = False


@dataclass(frozen=True)
class _Origin:
    data: bool = False  # depends on the batch
    learned: bool = False  # depends on something with a gradient
    after_a_layer: bool = False  # its last product was with a weight
    root: _Root | None = None  # of which it is an elementwise function
    curved: bool = False  # and not a linear one
    summed: tuple[int, int] | None = None  # the id of the tensor whose sums it follows from, and their axis
    normalised: tuple[int, ...] = ()  # the axes along which it was, in turn
    scores: bool = False  # it follows, entry by entry, from a product of two activations
    masked: bool = False  # and from a matrix that is none

    @property
    def is_activation(self) -> bool:
        return self.data and self.learned


def _in_an_mlp(roots: Iterable[_Root | None]) -> bool:
    inputs = {root and root.projection_of for root in roots}
    return len(inputs) == 1 and inputs != {None}


def _innermost(frames: Iterable[tuple[str, Any]]) -> str:
    return [f"{file}:{line}" for file, line in frames if not file.startswith(_NOT_THE_MODEL)][-1]


class Census(TorchDispatchMode):
    """
    - gated MLP: a gate on two linear layers' results for one input, or on two parts of one's
    - plain MLP: an elementwise function, not linear, of a linear layer's result, which goes into another linear layer
    - other gate: the product of elementwise functions of two activations of one shape, not both linear
    - loss: a `log_softmax` or `logsumexp` of what follows from a linear layer
    - Sinkhorn: a tensor that is divided by its sums along two axes in turn
    - masked attention: a softmax of a product of two activations and of a mask, or a fused call that is given a mask
    """

    supports_higher_order_operators = True

    def __init__(self, inputs: Iterable[object]) -> None:
        super().__init__()
        self.found: Counter[Pattern] = Counter()
        self.node: fx.Node | None = None  # the one that is running, if the code is a graph
        self._origins: dict[int, tuple[Tensor, _Origin]] = {}  # Holding a tensor keeps its id its own.
        for given in (given for given in inputs if type(given) is Tensor):
            if given.requires_grad or not given.is_floating_point():  # A graph's inputs include buffers.
                self._origins[id(given)] = given, _Origin(True, given.requires_grad, root=_Root())

    def _of(self, tensor: Tensor) -> _Origin:
        return self._origins[id(tensor)][1] if id(tensor) in self._origins else _Origin(learned=tensor.requires_grad)

    def _count(self, kind: str) -> None:
        if self.node is None:
            frames: Any = [(frame.filename, frame.lineno) for frame in traceback.extract_stack()]
        else:
            frames = re.findall(r'File "(.*)", line (\d+)', self.node.meta["stack_trace"])
        self.found[Pattern(kind, _innermost(frames))] += 1

    def _count_gate(self, roots: Iterable[_Root | None]) -> None:
        self._count("gated MLP" if _in_an_mlp(roots) else "other gate")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_fused = "scaled_dot_product" in func.__name__ and len(inputs) > 3
        if is_fused or (func.__name__.startswith(("_softmax.", "_safe_softmax.")) and self._of(inputs[0]).masked):
            self._count(ATTENTION)
        for output in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            origin = self._with_scores(func, inputs, output, self._follow(func, args, inputs, output))
            self._origins[id(output)] = output, origin
            if inputs and output is inputs[0] and (whole := output._base) is not None and origin.is_activation:
                self._origins[id(whole)] = whole, replace(origin, root=_Root(), curved=False)
        return result

    def _with_scores(self, op: Any, inputs: list[Tensor], output: Tensor, origin: _Origin) -> _Origin:
        if op.__name__.startswith(("bmm.", "baddbmm.")):
            return replace(origin, scores=all(self._of(it).data for it in inputs[-2:]))
        scores = [self._of(it) for it in inputs if self._of(it).scores and it.numel() <= output.numel()]
        if not scores or "softmax" in op.__name__:
            return origin
        has_mask = any(it.ndim > 1 and it.numel() > 1 and not self._of(it).is_activation for it in inputs)
        return replace(origin, scores=True, masked=has_mask or any(it.masked for it in scores))

    def _follow(self, op: Any, args: Sequence[Any], inputs: list[Tensor], output: Tensor) -> _Origin:
        name, origins = op.__name__.partition(".")[0].removesuffix("_"), list(map(self._of, inputs))
        if name.endswith("_like") or name.startswith("new_"):
            return _Origin()
        flags = (any(getattr(it, flag) for it in origins) for flag in ("data", "learned", "after_a_layer"))
        fresh = _Origin(*flags, root=_Root())  # type: ignore[misc]
        if not fresh.is_activation:
            return fresh
        first = origins[0]
        if getattr(op, "is_view", False) or name in _COPIES:
            if output.numel() < inputs[0].numel():
                return replace(fresh, root=_Root(first.root and first.root.projection_of, True), curved=first.curved)
            return first if output.numel() == inputs[0].numel() else replace(fresh, root=None)
        if name in ("mm", "addmm", "bmm"):
            if origins[-1].data:
                return replace(fresh, after_a_layer=False)
            if (x := origins[-2]).curved and x.root and x.root.projection_of and not x.root.is_part:
                self._count("plain MLP")
            return replace(fresh, after_a_layer=True, root=_Root(x.root))
        if name == "glu":
            self._count_gate([first.root])
        if op is torch.ops.inductor_ext.gate.default and _in_an_mlp(origin.root for origin in origins):
            self._count(ALONE)
        if name in ("_log_softmax", "logsumexp") and first.after_a_layer:
            self._count("loss")
        if name == "sum" and len(args) > 1 and len(args[1] or ()) == 1:
            return replace(fresh, summed=(id(inputs[0]), args[1][0] % inputs[0].ndim))
        if name == "div" and (summed := origins[-1].summed) and summed[0] == id(inputs[0]):
            axes = (*first.normalised, summed[1]) if summed[1] not in first.normalised[-1:] else (summed[1],)
            if len(axes) == HALF_STEPS:
                self._count("Sinkhorn")
            return replace(fresh, normalised=axes)
        functional = getattr(getattr(torch.ops.aten, name, None), getattr(op, "_overloadname", ""), op)
        if any(torch.Tag.pointwise in getattr(it, "tags", ()) for it in (op, functional)):
            return self._elementwise(name, inputs, output, fresh)
        return fresh

    def _elementwise(self, name: str, inputs: list[Tensor], output: Tensor, fresh: _Origin) -> _Origin:
        active = [tensor for tensor in inputs if self._of(tensor).is_activation]
        origins = list(map(self._of, active))
        roots, curved = {origin.root for origin in origins}, any(origin.curved for origin in origins)
        if not active or None in roots or any(tensor.numel() != output.numel() for tensor in active):
            return fresh
        if len(roots) > 1:
            if name == "mul" and curved:
                self._count_gate(roots)
            return fresh
        curved |= name not in _LINEAR or (name == "mul" and len(active) > 1)
        curved |= name == "div" and active[-1] is inputs[-1] and len(inputs) > 1
        return replace(fresh, root=origins[0].root, curved=curved, summed=origins[0].summed)


class _Steps(fx.Interpreter):
    census: Census

    def run_node(self, node: fx.Node) -> Any:
        self.census.node = node
        is_flex = "sparse_attention" in str(node.target)  # It cannot trace its backward within a backend.
        with torch.no_grad() if is_flex else contextlib.nullcontext():
            return super().run_node(node)


def patterns_in(graph: fx.GraphModule, inputs: Sequence[Any]) -> Counter[Pattern]:
    """Runs on copies, and leaves the grad mode and the random state as they were."""

    def copied(given: Any) -> Any:
        if not isinstance(given, Tensor):
            return given.node.hint if isinstance(given, torch.SymInt | torch.SymFloat) else given
        return (
            nn.Parameter(given.detach().clone(), given.requires_grad) if type(given) is nn.Parameter else given.clone()
        )

    steps, copies = _Steps(graph), list(map(copied, inputs))
    steps.census = Census(copies)
    with torch.random.fork_rng(), torch.set_grad_enabled(torch.is_grad_enabled()), steps.census:
        steps.run(*copies)
    return steps.census.found
