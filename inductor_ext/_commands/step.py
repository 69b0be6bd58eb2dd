"""A forward and backward of the user's function that can be repeated, and leaves nothing behind."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _private


class Results(NamedTuple):
    outputs: list[Tensor]
    gradients: dict[int, Tensor]  # by the id of their leaf


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _private.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _leaves(roots: Sequence[Tensor]) -> list[Tensor]:
    """A function's weights are not among its arguments."""
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(root).node for root in roots]
    seen, leaves = set(pending), {}
    while pending:
        if hasattr(node := pending.pop(), "variable"):
            leaves[id(node.variable)] = node.variable
        earlier = {before for before, _ in node.next_functions if before is not None} - seen
        seen |= earlier
        pending += earlier
    return list(leaves.values())


def _roots(result: Any) -> list[Tensor]:
    """The loss if there is one, which is a scalar that is named so or comes first. Otherwise every output."""
    differentiable = [tensor for tensor in _tensors(result) if tensor.requires_grad]
    named = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    losses = (it for it in (named, *differentiable[:1]) if isinstance(it, Tensor) and it.requires_grad)
    return next(([loss] for loss in losses if loss.numel() == 1), differentiable)


def _with_logits_unless_a_loss(result: Any) -> Any:
    """Where dropped logits are all that a step is for, it has to compute them."""
    if all(tensor.numel() != 1 for tensor in _tensors(result)):
        for tensor in _tensors(result):
            if not getattr(tensor, "has_values", True):
                tensor.values_in_memory()  # type: ignore[attr-defined]
    return result


class State:
    """The weights and buffers of modules, which a forward may change. The copies are in the host's memory."""

    def __init__(self) -> None:
        self._slots: dict[tuple[int, str], tuple[nn.Module, Tensor]] = {}
        self._values: dict[int, Tensor] = {}

    def note(self, root: nn.Module, *_: object) -> None:
        for module in root.modules():
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if (id(module), name) not in self._slots and not nn.parameter.is_lazy(tensor):
                    self._slots[id(module), name] = module, tensor
                    if id(tensor) not in self._values:
                        self._values[id(tensor)] = tensor.detach().to("cpu", copy=True)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Note every module just before it is called."""
        with nn.modules.module.register_module_forward_pre_hook(self.note):
            yield

    def restore(self) -> None:
        for (_, name), (module, tensor) in self._slots.items():
            if getattr(module, name) is not tensor:
                setattr(module, name, tensor)
            if not torch.equal(tensor.cpu(), self._values[id(tensor)]):
                tensor.data.copy_(self._values[id(tensor)])

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in self._slots.values()]


class Step:
    """Takes gradients with `autograd.grad`, so that none reaches a `.grad` or the hooks on one."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._arguments = args, kwargs
        self._stand_ins = {id(it): it.detach().requires_grad_(it.requires_grad) for it in _tensors(self._arguments)}
        self._upstream: dict[tuple[int, torch.dtype, torch.Size], Tensor] = {}
        self._leaves: dict[Callable[..., Any], list[Tensor]] = {}

    @property
    def tensors(self) -> list[Tensor]:
        return list(self._stand_ins.values())

    @property
    def has_a_backward(self) -> bool:
        return bool(self._leaves)

    def _gradient_of(self, at: int, root: Tensor) -> Tensor:
        if (key := (at, root.dtype, root.shape)) not in self._upstream:
            seeded = torch.Generator(root.device).manual_seed(at)
            gradient = torch.ones_like(root)
            self._upstream[key] = gradient if root.numel() == 1 else gradient.normal_(generator=seeded)
        return self._upstream[key]

    def of(self, fn: Callable[..., Any]) -> Callable[[], Results]:
        """One step, ready to run. It has its own copies of the tensors among the arguments."""
        copies = {key: tensor.clone() for key, tensor in self._stand_ins.items()}
        args, kwargs = _private.tree_map(lambda leaf: copies.get(id(leaf), leaf), self._arguments)
        torch.clear_autocast_cache()  # A training step casts the weights anew.

        def run() -> Results:
            result, gradients = _with_logits_unless_a_loss(fn(*args, **kwargs)), {}
            if roots := _roots(result) if torch.is_grad_enabled() else []:
                if fn not in self._leaves:
                    self._leaves[fn] = _leaves(roots)
                leaves, upstream = self._leaves[fn], [self._gradient_of(*root) for root in enumerate(roots)]
                with torch.autocast(roots[0].device.type, enabled=False):
                    found = torch.autograd.grad(roots, leaves, upstream, allow_unused=True)
                gradients = {id(leaf): it for leaf, it in zip(leaves, found, strict=True) if it is not None}
            return Results([it.detach() if it.requires_grad else it for it in _tensors(result)], gradients)

        return run
