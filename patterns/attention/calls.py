"""What replaces attention: the same call without its mask, or `flex_attention` over the blocks that the mask allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ...kernels.formula.algebra import ARITHMETIC
from ...kernels.formula.evaluation import in_torch
from ...kernels.formula.expr import ZERO, variable
from ...kernels.formula.programs import flatten
from ...kernels.launch import devices
from ...kernels.launch.arguments import ALIGNMENT
from ...kernels.sizes import round_up
from ...kernels.specs import stamped
from ...ops._attention import attention_blocks, sparse_attention, widened
from ...ops._copy import opaque_copy, realized
from ..core.calls import FINAL, call_of
from ..core.candidate import Builder, Candidate, Replacement
from ..core.cards import Card
from ..core.exposure import is_exposed
from ..core.graph import fake, known_equal, size_hint, size_or_one, storage_of, summary
from ..core.judge import Judge
from ..core.region import Region
from ..core.view import View
from . import cost
from .operands import Operand, has_adjacent_features, shape_of
from .scores import PRODUCT, Scores

_SHIFT = variable("shift")
_NARROWEST = 16  # features of a head that flex takes
_RUN = 16  # entries of a boolean mask in one load


class Found(NamedTuple):
    output: fx.Node
    region: Region
    query: Operand
    key: Operand
    value: Operand
    scores: Scores
    dropout: float = 0.0
    is_causal: bool = False  # as the program has it
    after: View | None = None  # from the second product to the output, where it is written out
    factors: Sequence[tuple[str, Any]] = ()  # symbolic numbers that the products are multiplied or divided by


def shares_heads(found: Found, views: Sequence[View]) -> bool:
    """Whether a fused kernel takes `enable_gqa`. Else PyTorch would write out the scores."""
    device, (*_, queries, keys) = fake(found.output).device, found.scores.shape
    if device.type != "cuda":
        return True
    width, major = size_or_one(shape_of(views[0])[-1]), torch.cuda.get_device_capability(device)[0]
    fits = major >= 8 and not torch.version.hip and width % 8 == 0 and width <= (256 if major == 9 else 128)
    is_square = known_equal(queries, keys) and known_equal(shape_of(views[0]), shape_of(views[1]))
    return fits and is_square and found.scores.dtype != torch.float32


@dataclass
class _Attention(Candidate):
    found: Found
    views: Sequence[View]  # query, key and value

    @staticmethod
    def _parts(found: Found, others: Sequence[View], tables: Sequence[View] = ()) -> Any:
        views = found.query.view, *others
        region = found.region | Region({node for view in views for node in view.nodes})
        return found.output, tuple(view.base for view in (*views, *tables)), region, found, views

    @property
    def _repeats(self) -> int:
        """Of the keys' heads in the program, which are undone."""
        return size_or_one(self.found.key.shape[1]) // size_or_one(shape_of(self.views[1])[1])

    @property
    def _given(self) -> list[Tensor]:
        return [fake(operand.node) for operand in (self.found.query, self.found.key, self.found.value)]

    @property
    def _saves_as_stock_does(self) -> bool:
        """A fused kernel saves its operands and its result. Products, which PyTorch may fall back to, save less."""
        alike = all(it.ndim == 4 and known_equal(it.shape[1::2], self._given[0].shape[1::2]) for it in self._given)
        aligned = all(known_equal(it.stride(-1), 1) and size_or_one(it.shape[-1]) % 8 == 0 for it in self._given)
        return self.found.scores.is_fused and alike and aligned

    @property
    def saved_inputs(self) -> Sequence[fx.Node]:
        read = set(map(storage_of, self._given)) if self._saves_as_stock_does else set()
        return [node for node in self.inputs if storage_of(fake(node)) not in read]

    def unsupported(self) -> str | None:
        return self.lossy_cast(self.dtype)

    def _operands(self, graph: Builder) -> list[Tensor]:
        """The kernels need each head's features to be adjacent."""
        query, key, value = (view.apply(graph, graph.tensor(view.base)) for view in self.views)
        for op, number in self.found.factors:  # As the kernel's scale, each value would need a graph of its own.
            query = ARITHMETIC[op](query.float(), graph.number(number))
        tensors = (tensor.to(self.dtype) for tensor in (query, key, value))
        return [it if known_equal(graph.example(it).stride(-1), 1) else it.contiguous() for it in tensors]

    def _replacement(self, graph: Builder, result: Tensor) -> Replacement:
        if self.needs_grad and not self._saves_as_stock_does:  # The program may overwrite the result.
            result = opaque_copy(result) if is_exposed(self.output) else result.clone()
        if (after := self.found.after) is not None and not after.keeps_order:
            result = after.apply(graph, result.reshape(graph.numbers(fake(after.base).shape)))
        return Replacement({self.output: result})

    def _problem(self) -> cost.Problem:
        return cost.Problem.of(self.found.scores, shape_of(self.views[1]), self._repeats, self.needs_grad)

    def saved_bytes(self) -> int:
        return self._problem().saved_bytes

    def _in_words(self, how: str) -> str:
        heads = f", and each of {shape_of(self.views[1])[1]} key heads is shared by {self._repeats}"
        return f"{how} on {summary(self.output)}{heads * (self._repeats > 1)}"


def _aligned(graph: Builder, tensor: Tensor) -> Tensor:
    """Some fused kernels fault on rows that are not aligned, as where a projection has a few more columns."""
    example = graph.example(tensor)

    def is_aligned(entries: Any) -> bool:
        return guard_or_false(entries * example.itemsize % ALIGNMENT == 0)

    pitches = (example.stride(axis) for axis in range(example.ndim - 1) if not known_equal(example.shape[axis], 1))
    needs_copy = not all(map(is_aligned, (example.storage_offset(), *pitches)))
    return realized(tensor) if needs_copy and is_aligned(example.shape[-1]) else tensor  # No copy mends the width.


@dataclass
class Dense(_Attention):
    is_causal: bool
    scale: float

    @staticmethod
    def of(found: Found, views: Sequence[View], is_causal: bool, scale: float) -> "Dense":
        return Dense(*Dense._parts(found, views), is_causal, scale)  # type: ignore[call-arg]

    def unsupported(self) -> str | None:
        """Inductor wraps a call that it computes again, and then forgets that it reads adjacent features."""
        as_in_stock = self.found.scores.is_fused and all(map(has_adjacent_features, self.views))
        if not as_in_stock and not self.output.graph.output_node().meta[FINAL]:
            return "within a checkpoint, Inductor may hand the fused kernel a layout that it cannot read"
        return super().unsupported()

    def unprofitable(self, judge: Judge) -> str | None:
        """It leaves out work and adds at most a copy of its operands, and so needs no estimate."""
        if not self.found.scores.is_fused and any(size_or_one(shape_of(it)[-1]) % 8 for it in self.views):
            return "PyTorch's fused kernels take heads whose size is a multiple of 8"
        return cost.too_short(self.found.scores)

    @property
    def is_worth_mentioning(self) -> bool:
        return False

    def replace(self, graph: Builder) -> Replacement:
        query, key, value = (_aligned(graph, it) for it in self._operands(graph))
        grouped = not known_equal(shape_of(self.views[0])[1], shape_of(self.views[1])[1])
        options = {"is_causal": self.is_causal, "scale": self.scale, "enable_gqa": grouped}
        result = graph.call(F.scaled_dot_product_attention, query, key, value, dropout_p=self.found.dropout, **options)
        return self._replacement(graph, result)

    def describe(self) -> str:
        if not self.found.scores.tables:
            return self._in_words("the same call")
        return self._in_words("is_causal in place of the mask" if self.is_causal else "no mask, as all is allowed")


def _compact(graph: Builder, tensor: Tensor) -> Tensor:
    """Without the axes along which it is expanded."""
    return tensor[tuple(slice(1 if known_equal(stride, 0) else None) for stride in graph.example(tensor).stride())]


def _padded(graph: Builder, tensor: Tensor, axis: int) -> Tensor:
    """With zeros along the keys' axis, unless it is broadcast. There is always one, so that no length recompiles."""
    if known_equal(size := graph.example(tensor).shape[axis], 1):
        return tensor
    keys = graph.number(size)
    padding = *(0, 0) * (-1 - axis), 0, round_up(keys + 1, _RUN) - keys
    return graph.call(F.pad, tensor, padding)  # type: ignore[no-any-return]


@dataclass
class Sparse(_Attention):
    card: Card | None

    @staticmethod
    def of(found: Found, views: Sequence[View], card: Card | None) -> "Sparse":
        return Sparse(*Sparse._parts(found, views, list(found.scores.tables.values())), card)  # type: ignore[call-arg]

    @property
    def _is_pipelined(self) -> bool:
        """A card that is named decides the verdict, but the kernel has to fit the one that is here."""
        device = fake(self.output).device
        fits = device.type != "cuda" or devices.describe(device).hopper
        return fits and self.card is not None and cost.is_pipelined(self.card, self.found.scores, self.dtype)

    def unsupported(self) -> str | None:
        scores, region = self.found.scores, self.region
        if self.found.dropout:
            return "flex_attention has no dropout"
        if self.card is None:
            return "flex_attention needs a GPU. The CPU's has no backward, and cannot read a mask that the graph makes"
        if scores.penalties is not None and not any(penalty <= -scores.far for penalty in scores.penalties):
            return f"no key is masked: that takes -inf, or a penalty of {scores.far:.0e} or more"
        if None in map(size_hint, scores.shape):
            return "its sizes depend on data"
        sizes = [region.fixed(size) or 0 for view in self.views for size in shape_of(view)[1::2]]
        # Beyond this it spills its registers, or lacks shared memory.
        widest = 256 if self._is_pipelined else 128
        if not all(_NARROWEST <= width <= widest for width in sizes[1::2]):
            return f"flex_attention takes heads of {_NARROWEST} to {widest} features here"
        if not region.assume(scores.mask_entries + _RUN * math.prod(scores.shape[:3]) < 1 << 31):
            return "flex_attention cannot look up a mask of 2**31 entries or more"
        return super().unsupported()

    def unprofitable(self, judge: Judge) -> str | None:
        return cost.reason_to_decline(judge, self.region, self.found.scores, self._problem())

    @property
    def is_worth_mentioning(self) -> bool:
        return cost.too_short(self.found.scores) is None

    def _prepare(self, graph: Builder) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Which keys are allowed, the lists of their blocks, and the tables that the scores read."""
        scores = self.found.scores
        tables = [_compact(graph, view.apply(graph, graph.tensor(view.base))) for view in scores.tables.values()]
        if scores.is_fused and self._is_autocast and graph.example(tables[0]).is_floating_point():
            tables = [tables[0].to(scores.dtype)]
        if scores.is_boolean:
            allowed, tables = tables[0] if graph.example(tables[0]).dtype == torch.bool else tables[0] == 0, []
        else:
            program = flatten([scores.formula.replaced({PRODUCT: ZERO})], list(scores.tables))
            (penalty,) = in_torch(program, [widened(it, graph.example(it).dtype) for it in tables], tables[0])
            # A row in which every key has the same huge penalty attends to them all. Less that, none overflows.
            shift = penalty.amax(-1, keepdim=True)
            tables = [tables[0].gather(-1, penalty.argmax(-1, keepdim=True))] if scores.has_two_levels else tables
            shift = shift.masked_fill(shift == -math.inf, 0) if scores.is_fused else shift
            allowed, tables = ~(penalty - shift <= -scores.far), [*tables, shift]
        sizes = graph.numbers(scores.shape[2:])
        if self._pads_keys(graph, allowed):
            allowed, *tables = (_padded(graph, it, -1) for it in (allowed, *tables))
            sizes[1] = -1
        allowed, *tables = map(realized, (allowed, *tables))  # Inductor fails to compute a `pad` or `cat` within flex.
        return allowed, attention_blocks(allowed.expand(-1, -1, *sizes)), tables

    def _pads_keys(self, graph: Builder, allowed: Tensor) -> bool:
        """Flex reads a mask a byte at a time, unless the compiler knows that the keys come in whole runs."""
        is_matrix = not any(known_equal(size, 1) for size in graph.example(allowed).shape[2:])
        return is_matrix and not known_equal(self.found.scores.shape[3] % _RUN, 0)

    @property
    def _is_autocast(self) -> bool:
        return dict(call_of(self.output).modes.autocast).get(fake(self.output).device.type) is not None

    def replace(self, graph: Builder) -> Replacement:
        scores = self.found.scores
        key = scores.identity, self._is_autocast, self.needs_grad
        allowed, lists, tables = graph.shared(key, lambda: self._prepare(graph))
        formula = PRODUCT if scores.is_boolean else scores.formula - _SHIFT
        program = stamped(flatten([formula], [PRODUCT, *([*scores.tables, _SHIFT] if tables else [])]))
        operands = self._operands(graph)
        if self._pads_keys(graph, allowed):
            operands[1:] = (_padded(graph, it, -2) for it in operands[1:])
        with torch.no_grad():  # This is not in the graph. It spares the example value a trace of the backward.
            result = sparse_attention(*operands, allowed, lists, tables, program, scores.scale, self._is_pipelined)
        return self._replacement(graph, result)

    def describe(self) -> str:
        return self._in_words("flex_attention over the blocks that the mask allows")
