"""The launches of the tiled Sinkhorn op."""

from ...launch.plan import PlanBuilder, Tensors
from . import reference
from .spec import Operands, Spec, Upstream, Wanted, gradient_buffers, result_buffers


def forward(plan: PlanBuilder, operands: Operands, spec: Spec) -> Tensors:
    sums = plan.allocate(result_buffers(operands, spec))
    plan.call(reference.forward, operands, spec, sums)
    return sums


def backward(plan: PlanBuilder, operands: Operands, upstream: Upstream, spec: Spec, wanted: Wanted) -> Tensors:
    results = plan.allocate(gradient_buffers(operands, upstream, spec, wanted))
    plan.call(reference.backward, operands, upstream, spec, results)
    return results
