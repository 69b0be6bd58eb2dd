"""`logsumexp` and cross-entropy over `softcap(x @ W.T + bias)`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from .. import _private
from ..kernels import runtime
from ..ops._logsumexp import flat_cross_entropy, flat_logsumexp
from .base import Match, NearMiss, Region
from .linear import PRODUCTS, Linear, is_row_vector, match_linear
from .nodes import aten, call, is_cast, is_hidden_cast, keeps_order, named, same, source_of, summary, value

# Stock's time goes as `logits * (depth + TRAFFIC_DEPTH)`: writing a logit and reading it back costs as much as that
# much more depth. The op saves this second term, and costs the host 0.3 to 0.6 ms to call.
TRAFFIC_DEPTH = 512
MIN_PROFITABLE_WORK = 5 << 36  # about 0.85 ms of stock's time on Hopper
MIN_PROFITABLE_LOGITS = 1 << 27
MIN_PROFITABLE_SIDE = 1024
MAX_PROFITABLE_DEPTH = 4096
MAX_PROFITABLE_SOFTCAP_DEPTH = 2560  # The epilogue's tanh eats most of the saving.

_LOGSUMEXP = call(aten.logsumexp.default, named("z"), named("dims"), _private.Ignored())
_LOG_SOFTMAX = call(_private.LOG_SOFTMAX, named("z"), named("dim"), _private.Ignored())
_NLL = call(
    aten.nll_loss_forward.default, named("log_p"), named("target"), named("weight"), named("reduction"), named("ignore")
)
_LOSS = call(getitem, _NLL, 0)
_REDUCTIONS = ("none", "mean", "sum")

_SCALED = call([aten.mul.Tensor, aten.div.Tensor], named("z"), named("by"))
_TANH = call(aten.tanh.default, named("z"))
_SUM = call(aten.add.Tensor, named("z"), named("bias"), alpha=1)


@dataclass(frozen=True)
class Loss:
    """The arguments of `nll_loss` that are not tensors."""

    reduction: str
    ignore_index: int
    weighted: bool


def _unwrap(region: Region, node: fx.Node) -> fx.Node:
    return region.skip(node, is_cast, keeps_order)


def _scale(region: Region, node: fx.Node) -> tuple[fx.Node, float] | None:
    found = region.take(_SCALED, node)
    if found is None or not isinstance(found["z"], fx.Node) or not (by := region.number(found["by"])):
        return None
    return _unwrap(region, found["z"]), by if node.target is aten.mul.Tensor else 1 / by


def _softcap(region: Region, node: fx.Node) -> tuple[fx.Node, float | None]:
    """Take `cap * tanh(z / cap)` off `node`, if that is what it is."""
    trial = Region()
    outer = _scale(trial, node)
    squashed = outer and trial.take(_TANH, outer[0])
    inner = squashed and _scale(trial, _unwrap(trial, squashed["z"]))
    if not outer or not inner or not math.isclose(outer[1] * inner[1], 1, rel_tol=1e-9):
        return node, None
    region.merge(trial)
    return inner[0], float(abs(outer[1]))


def _bias(region: Region, node: fx.Node, columns: int) -> tuple[fx.Node, fx.Node | None]:
    """Take a separately added bias off `node`, if it has one."""
    trial = Region()
    if found := trial.take(_SUM, node):
        for z, bias in ((found["z"], found["bias"]), (found["bias"], found["z"])):
            if isinstance(z, fx.Node) and is_row_vector(bias, columns) and same(value(z).shape[-1:], (columns,)):
                path = Region()
                if (product := _unwrap(path, z)).target in (aten.mm.default, aten.bmm.default):
                    region.merge(trial)
                    region.merge(path)
                    return product, region.skip(bias, is_hidden_cast)
    return node, None


def _follows_a_product(node: fx.Node, steps: int = 12) -> bool:
    """Whether a few views and pointwise ops lead back to a product. Only for telling a near miss from nothing."""
    tags = getattr(node.target, "tags", ())
    simple = is_cast(node) or keeps_order(node) or torch.Tag.pointwise in tags or getattr(node.target, "is_view", False)
    return node.target in PRODUCTS or (steps > 0 and simple and _follows_a_product(source_of(node), steps - 1))


@dataclass
class LinearLogsumexp(Match):
    """The inputs are x and the weight, then whichever of these exist: bias, target, class weights."""

    family = "logsumexp"

    linear: Linear
    softcap: float | None
    loss: Loss | None

    @classmethod
    def find(cls, graph: fx.Graph) -> Iterator[Match | NearMiss]:
        explained: set[fx.Node] = set()
        for node in graph.nodes:
            region, match = Region(), None
            if node.target is aten.logsumexp.default and (found := region.take(_LOGSUMEXP, node)):
                match = cls._match(node, region, found["z"], found["dims"], None, ())
            elif node.target is getitem and (found := region.take(_LOSS, node)):
                match = cls._match_loss(node, region, found)
            explained |= region.nodes
            if match is not None:
                yield match
        for node in graph.find_nodes(op="call_function", target=_private.LOG_SOFTMAX):
            if node not in explained and _follows_a_product(source_of(node)):
                yield NearMiss(node, "this log_softmax does not feed a plain nll_loss over [rows, classes]")

    @classmethod
    def _match_loss(cls, output: fx.Node, region: Region, nll: dict[str, Any]) -> Match | NearMiss | None:
        softmax = _unwrap(region, nll["log_p"])
        found = region.take(_LOG_SOFTMAX, softmax)
        if found is None or not same(value(softmax).shape[-1:], value(nll["log_p"]).shape[-1:]):
            return None
        if (ignore_index := region.number(nll["ignore"])) is None:
            return NearMiss(output, "ignore_index depends on data")
        loss = Loss(_REDUCTIONS[nll["reduction"]], int(ignore_index), nll["weight"] is not None)
        vectors = (nll["target"], nll["weight"]) if loss.weighted else (nll["target"],)
        held = tuple(region.skip(v, is_hidden_cast) for v in vectors)
        return cls._match(output, region, found["z"], [found["dim"]], loss, held)

    @classmethod
    def _match(
        cls, output: fx.Node, region: Region, z: fx.Node, dims: list[int], loss: Loss | None, extra: tuple[fx.Node, ...]
    ) -> Match | NearMiss | None:
        shape = value(z).shape
        if not shape:
            return None
        node, softcap = _softcap(region, _unwrap(region, z))
        node, bias = _bias(region, node, shape[-1])
        if node.target not in PRODUCTS:
            reason = f"the logits pass through {node.target}, which the kernel does not cover"
            return NearMiss(output, reason) if _follows_a_product(node) else None
        if [dim % len(shape) for dim in dims] != [len(shape) - 1] or not same(value(node).shape[-1], shape[-1]):
            return NearMiss(output, "the reduction does not run over the columns of the product")
        linear = match_linear(region, node)
        if isinstance(linear, str):
            return NearMiss(output, linear)
        if bias is not None:
            linear = replace(linear, bias=bias)
        inputs = (linear.x, linear.weight, *([] if linear.bias is None else [linear.bias]), *extra)
        return cls(output, inputs, region, linear, softcap, loss)

    def unsupported(self) -> str | None:
        if self.linear.dtype not in runtime.DTYPES:
            return f"{self.linear.dtype} is left to stock Inductor"
        return self.lossy_cast(self.linear.dtype)

    def unprofitable(self) -> str | None:
        x, weight = value(self.linear.x), value(self.linear.weight)
        weight_strides = weight.stride()[::-1] if self.linear.transposed else weight.stride()
        if self.needs_grad:
            return "the backward recomputes the logits, which makes four GEMMs against stock's three"
        if self.shares_intermediates():
            return "the logits are used elsewhere too, so their GEMM would run twice"
        if self.linear.dtype == torch.float32 or not runtime.hardware(x.device).hopper:
            return "the kernel is known to keep up with cuBLAS only in 16-bit dtypes on Hopper GPUs"
        assume, depth = self.region.assume, x.shape[-1]
        for tensor, (*pitches, step) in ((x, x.stride()), (weight, weight_strides)):
            if not same(step, 1) or not all(assume(pitch % 8 == 0) for pitch in (*pitches, tensor.storage_offset())):
                return "the operands' rows are not contiguous and 16-byte aligned"
        rows, columns = math.prod(x.shape[:-1]), weight.shape[self.linear.transposed]
        if not assume(depth <= (MAX_PROFITABLE_DEPTH if self.softcap is None else MAX_PROFITABLE_SOFTCAP_DEPTH)):
            return f"at a depth of {depth} the GEMM dominates, and cuBLAS may be ahead"
        logits = rows * columns
        work = logits * (depth + TRAFFIC_DEPTH)
        if not assume(logits >= MIN_PROFITABLE_LOGITS) or not assume(work >= MIN_PROFITABLE_WORK):
            return f"{rows} x {columns} logits may be too few to repay the cost of calling the op"
        # A partly filled tile costs as much as a full one, and tiles are up to 128 x 256.
        filled = rows >= MIN_PROFITABLE_SIDE, columns >= MIN_PROFITABLE_SIDE, 2 * rows >= depth, columns >= depth
        if not all(map(assume, filled)):
            return f"{rows} x {columns} logits are so narrow that padding them to whole tiles may cost too much"
        return None

    def replace(self, *inputs: Tensor) -> Tensor:
        x, weight = self.linear.operands(*inputs[:2])
        rest, bias = list(inputs[2:]), None
        if self.linear.bias is not None:
            bias = rest.pop(0) if value(self.linear.bias).ndim == 1 else rest.pop(0).reshape(-1)
        if self.loss is None:
            return flat_logsumexp(x, weight, bias, self.softcap)
        target, class_weight = rest if self.loss.weighted else (rest[0], None)
        loss = self.loss
        return flat_cross_entropy(
            x, weight, bias, self.softcap, target, class_weight, loss.ignore_index, loss.reduction
        )

    def describe(self) -> str:
        what = "logsumexp" if self.loss is None else f"cross-entropy ({self.loss.reduction})"
        extras = ["bias"] * (self.linear.bias is not None) + ["softcap"] * (self.softcap is not None)
        weight = summary(self.linear.weight) + ("" if self.linear.transposed else ".T")
        return ", ".join([f"{what} of {summary(self.linear.x)} @ {weight}", *extras])
