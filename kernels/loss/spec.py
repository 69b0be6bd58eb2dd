"""What the loss's op computes: row statistics of `z = transform(x @ weight.T + bias)`, and their gradients."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula.algebra import simplified
from ..formula.expr import ZERO, numbered, variable
from ..formula.gradient import gradients
from ..formula.programs import Program, flatten, value_of, with_slopes
from ..formula.syntax import parse
from ..launch.plan import Buffer
from .workspace import kept_shape

# The rows of the statistics' table. A row's logsumexp is `top + log_sum`: adding the two first would round at the size
# of the logits, and so lose a small loss. `top` counts as a constant, so `log_sum` has logsumexp's gradient.
STATISTICS = (
    "top",  # the largest logit
    "log_sum",  # log(sum(exp(z - top)))
    "picked",  # z[pick]
    "log_p",  # log_softmax(z)[pick]
    "weighted",  # sum(class_weight * z)
    "entropy",  # of softmax(z)
)
PRODUCT = variable("u")  # `x @ weight.T + bias` in a transform, whose other variables `Head` names


class Head(NamedTuple):
    """The op's tensors."""

    x: Tensor  # [..., depth]. Its other axes are flattened into rows.
    weight: Tensor  # [vocabulary, depth]
    bias: Tensor | None = None
    scalars: Tensor | None = None  # fp32: the transform's s0, s1, ...
    expand: Tensor | None = None  # [vocabulary, rank]: an adapter's further columns of the weight, which `x` has too
    active: Tensor | None = None  # bool, [rows]. The other rows cost nothing, and their results are zeros.
    pick: Tensor | None = None  # int64, [rows]: a column of each
    class_weight: Tensor | None = None  # fp32, [vocabulary]; None stands for ones
    by_row: Tensor | None = None  # fp32, [count, rows]: the transform's r0, r1, ..., which get no gradient
    by_column: Tensor | None = None  # fp32, [count, vocabulary]: likewise, its c0, c1, ...
    terms: Tensor | None = None  # fp32, [terms, rows]: the objective's t0, t1, ...

    @property
    def weights(self) -> list[tuple[Tensor, slice]]:
        """Each with its columns of `x`."""
        depth = self.weight.shape[1]
        return [(self.weight, slice(0, depth)), *([] if self.expand is None else [(self.expand, slice(depth, None))])]


class Known(NamedTuple):
    """What the backward is given."""

    statistics: Any  # fp32, [len(STATISTICS), rows]
    grads: Any  # likewise
    exponentials: Any = None  # as in `Results`. The backward writes each row's entry at its target, and never reads it.
    factors: Any = None


class Extras(NamedTuple):
    """The results that are computed only on request."""

    weighted: bool = False
    entropy: bool = False
    argmax: bool = False
    column_sums: bool = False


class Trained(NamedTuple):
    """The tensors that get a gradient."""

    x: bool = False
    weight: bool = False
    bias: bool = False
    scalars: bool = False
    expand: bool = False

    @property
    def any_weight(self) -> bool:
        return self.weight or self.expand


class Keeps(NamedTuple):
    """What a forward without an objective leaves for the backward, which must recompute the logits for the rest.

    Both are of the softmax times the transform's slope, without the target. That is all of a row's gradient but for a
    factor and one entry, unless `weighted` or `entropy` has one. fp16 lacks the range for it.
    """

    input_gradient: bool = False  # its product with the weight, which is enough if only `x` is trained
    exponentials: bool = False  # itself, but for a factor, for as many of the first active rows as the workspace holds
    all_rows: bool = False  # or for all


class Spec(NamedTuple):
    transform: str = "u"
    extras: Extras = Extras()
    logits: str = ""  # a transform whose values are returned for every row, active or not
    logits_dtype: str = ""
    objective: str = ""  # a function of one row's statistics and terms. The forward differentiates its sum.
    trained: Trained = Trained()
    keeps: Keeps = Keeps()
    # Whether the statistics are differentiable beside an objective, or `weighted` and `entropy` beside what is kept.
    # The backward recomputes the logits of the rows that get such a gradient.
    metrics: bool = False
    guarded: bool = False  # whether a logit of minus infinity adds 0 to the entropy, and not NaN

    @property
    def transforms(self) -> bool:
        """Whether the logits are more than the product."""
        return "(" in self.transform

    @property
    def stores(self) -> bool:
        """Whether the forward stores chunks of the logits' size."""
        return bool(self.objective) or any(self.keeps)


class Programs(NamedTuple):
    transform: Program  # the logit, then its derivatives by the product and by each scalar
    logits: Program | None
    objective: Program | None  # the derivative by each statistic
    dense: bool  # whether the objective's gradient is more than a multiple of the softmax and one entry


@functools.cache
def _programs(spec: Spec, scalars: int, by_row: int, by_column: int, terms: int) -> Programs:
    variables = [PRODUCT, *numbered("s", scalars)]
    transform = with_slopes(parse(spec.transform), variables, [*numbered("r", by_row), *numbered("c", by_column)])
    logits = value_of(parse(spec.logits), variables) if spec.logits else None
    if not spec.objective:
        return Programs(transform, logits, None, False)
    statistics = list(map(variable, STATISTICS))
    slopes = [ZERO, *gradients(simplified(parse(spec.objective)), statistics[1:])]
    objective = flatten(slopes, [*statistics, *numbered("t", terms)])
    return Programs(transform, logits, objective, any(slope != ZERO for slope in slopes[-2:]))


def count_in(table: Tensor | None) -> int:
    return 0 if table is None else len(table)


def programs(head: Head, spec: Spec) -> Programs:
    return _programs(spec, *map(count_in, (head.scalars, head.by_row, head.by_column, head.terms)))


class Gradients(NamedTuple):
    x: Any
    weight: Any
    bias: Any
    scalars: Any
    expand: Any


class Results(NamedTuple):
    statistics: Any  # fp32, [len(STATISTICS), rows]
    argmax: Any
    column_sums: Any  # fp32: of the active rows' logits
    logits: Any
    gradient_carrier: Any  # with an objective: a zero, which stands for it in the autograd graph
    exponentials: Any
    factors: Any  # fp32, [2, rows]: what a row of `exponentials` lacks, or 0 if there is none; the slope at the target


def result_buffers(head: Head, spec: Spec, budget: int) -> Results:
    rows, vocabulary = math.prod(head.x.shape[:-1]), head.weight.shape[0]
    room = None if spec.keeps.all_rows else budget
    return Results(
        Buffer((len(STATISTICS), rows), torch.float32),
        Buffer((rows,), torch.int64) if spec.extras.argmax else None,
        Buffer((vocabulary,), torch.float32) if spec.extras.column_sums else None,
        Buffer((rows, vocabulary), getattr(torch, spec.logits_dtype)) if spec.logits else None,
        Buffer((), torch.float32) if spec.objective else None,
        Buffer(kept_shape(rows, vocabulary, head.x.itemsize, room), head.x.dtype) if spec.keeps.exponentials else None,
        Buffer((2, rows), torch.float32) if any(spec.keeps) else None,
    )


def gradient_buffers(head: Head, spec: Spec) -> Gradients:
    """In fp16, a gradient that the forward computes would underflow before the loss scale is known."""
    unscaled = spec.keeps.input_gradient or (spec.objective and head.x.dtype == torch.float16)
    dtype = torch.float32 if unscaled else head.x.dtype
    triples = zip(head, spec.trained, (dtype, dtype, *[torch.float32] * 3), strict=False)
    return Gradients(*(Buffer(t.shape, dtype) if t is not None and wanted else None for t, wanted, dtype in triples))
