"""Let a backward's op write over a tensor that nothing will read again, as Inductor's own kernels do.

Such an op's last argument is a `Donor`. Graphs pass `NONE`, and the op then returns new tensors, as its schema says.
Only its lowering passes another: by then nothing but Inductor's code can see that a result lies where an argument did.
"""

import enum
import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor


class Donor(enum.IntEnum):
    NONE = 0
    FORWARD = 1  # It saved the tensor for this backward alone.
    BACKWARD = 2  # An op computed it within this graph, as under a checkpoint.


def run_over(tensor: Tensor, donor: int, run: Callable[..., Any], *arguments: Any) -> Any:
    """Call a `Kernel.run`, and have it write its first result over `tensor` if it may."""
    if donor == Donor.NONE:
        return run(*arguments)
    if donor == Donor.FORWARD:  # Inductor's cache does not tell graphs that were compiled for `retain_graph=True`.
        from .._private import backward_keeps_graph

        return run(*arguments, out=None if backward_keeps_graph() else tensor)
    results = run(*arguments, out=tensor.detach())
    # Inductor holds on to what it may not reuse until the graph ends.
    tensor.set_()  # type: ignore[call-overload]
    return results


def _donor_of(lowered: Any, node: Any) -> Donor:
    from .. import _private

    if len(node.users) > 1:
        return Donor.NONE
    if _private.is_donated(lowered):
        return Donor.FORWARD
    source = node.args[0] if node.target is operator.getitem else None
    if source is None or not str(source.target).startswith("inductor_ext."):
        return Donor.NONE
    if sum(user.args == node.args for user in source.users) > 1:
        return Donor.NONE
    _private.forbid_reuse(lowered)
    return Donor.BACKWARD


@functools.cache
def register_donation(
    op: Any, position: int, pays: Callable[[Any], bool], otherwise: Callable[..., Any] | None = None
) -> None:
    """Of the argument at `position`, where that `pays` for the op's node. With no donor, `otherwise` lowers the op."""
    from .. import _private

    def lower(*arguments: Any) -> Any:
        node, given = _private.node_being_lowered(), arguments[:-1]
        donor = _donor_of(given[position], node.args[position]) if pays(node) else Donor.NONE
        return otherwise(*given) if otherwise and not donor else _private.lowered_call(op, *given, int(donor))

    _private.register_lowering(op, type_promotion_kind=None)(lower)
