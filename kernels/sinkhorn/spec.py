"""What the Sinkhorn ops compute, and the tensors that they compute it from."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..launch.plan import Buffer
from ..sizes import round_up

ON_CHIP = 1 << 14  # entries of a matrix, with both sides rounded up to powers of two
OFFSET, DAMPINGS, TOLERANCE = 4, 5, 7  # places among a spec's `small_numbers`
HISTORY_BUDGET = 256 << 20  # bytes, for matrices that stop. Their bound may be far above the steps that they take.
LINE_PADDING = 16  # A history pads each side to a multiple of this.
LONGEST_ON_CHIP = 1 << 9  # A thin matrix's vectors take as many registers as its entries.


class Side(NamedTuple):
    """Every other half-step."""

    constant: float  # multiplies the marginal, or in the log domain is added to it
    eps: float = 0.0
    adds_eps: bool = False  # to the sums
    clamps: bool = False  # the sums at `eps`
    damping: float = 1.0  # positive. Without `matrix`: `f = m - damping * sums`, or `u = m * guard(sums) ** -damping`.

    @property
    def guards(self) -> tuple[float, float]:
        """An addend and a floor, which both may always be applied."""
        return self.eps if self.adds_eps else 0.0, self.eps if self.clamps else -math.inf

    def without_small_numbers(self) -> "Side":
        """All that is left of the damping is whether there is one."""
        return self._replace(eps=0.0, damping=0.5 if self.damping != 1 else 1.0)


class Spec(NamedTuple):
    half_steps: int
    first_dim: int  # the axis that the first half-step sums over, -1 or -2
    log: bool
    first: Side
    second: Side
    matrix: bool = True  # The half-steps normalise the matrix. Otherwise they renew potentials or scaling vectors.
    factored: bool = False  # The results are vectors, as `result_buffers` says. They have to be without `matrix`.
    absolute: bool = False  # The sums are of magnitudes.
    exp: bool = False  # The result is exponentiated. This and the rest apply only if it is not `factored`.
    logits: bool = False  # The matrix is exponentiated first.
    softmax: int = 0  # if not 0, the axis of a softmax that comes first
    offset: float = 0.0  # added to that softmax
    dtype: str = "float32"  # of a resulting matrix
    # With `matrix`: each stops after the first iteration that leaves the first side's sums within the tolerance of its
    # marginal, in the Euclidean norm. If `half_steps` is odd, the results are those before that iteration's last step.
    stops: bool = False
    tolerance: float = 0.0

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.first, self.second

    @property
    def carried(self) -> bool:
        return self.matrix and not self.log

    @property
    def damped(self) -> bool:
        return any(side.damping != 1 for side in self.sides)

    @property
    def neutral(self) -> float:
        return 0.0 if self.log else 1.0

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def small_numbers(self) -> list[float]:
        """Addends and floors, the offset, dampings and the tolerance. In a tensor instead, these may change freely."""
        first, second = self.sides
        return [*first.guards, *second.guards, self.offset, first.damping, second.damping, self.tolerance]

    def without_small_numbers(self) -> "Spec":
        first, second = (side.without_small_numbers() for side in self.sides)
        return self._replace(first=first, second=second, offset=0.0, tolerance=0.0)

    def dim(self, step: int) -> int:
        return self.first_dim if step % 2 == 0 else -3 - self.first_dim


class Operands(NamedTuple):
    """All but `scale` and `numbers` have the same leading axes. The gradients come in this form too."""

    x: Tensor
    first: Tensor | None = None  # the marginal of the first half-step
    second: Tensor | None = None
    start: Tensor | None = None  # the second side's vector, which the first half-step reads
    scale: Tensor | None = None  # one number. The matrix is `x * scale + bias`.
    bias: Tensor | None = None
    numbers: Tensor | None = None  # fp32, in the place of the spec's `small_numbers`

    @property
    def vectors(self) -> list[tuple[int, Tensor | None]]:
        """Each with the side that it belongs to."""
        return [(0, self.first), (1, self.second), (1, self.start)]


class Upstream(NamedTuple):
    """What else the backward takes."""

    grad: Tensor  # of the matrix, or of the first side's vector or sums
    second_grad: Tensor | None
    history: Tensor | None  # Without one, a large matrix's forward is run again.
    counts: Tensor | None = None  # the half-steps that each matrix took, if it stops


class Results(NamedTuple):
    """The forward's, by their kind."""

    values: Sequence[Tensor]  # the matrix or the vectors
    counts: Tensor | None
    history: Tensor | None

    @staticmethod
    def of(results: Sequence[Tensor], x: Tensor, spec: Spec, keep: bool) -> "Results":
        values = 1 if not spec.factored else 4 if spec.carried else 2
        history = results[-1] if keep and is_large(x, spec) else None
        return Results(results[:values], results[values] if spec.stops else None, history)


def fits_on_chip(rows: Any, columns: Any) -> Any:
    """One inequality. For symbolic sizes, PyTorch takes exponential time to guard on a list of alternatives."""
    most: Any = max if torch.compiler.is_dynamo_compiling() else torch.sym_max  # Dynamo rejects the second on ints.
    least: Any = min if torch.compiler.is_dynamo_compiling() else torch.sym_min
    excess, height = most(rows, columns), LONGEST_ON_CHIP
    while ON_CHIP // height <= LONGEST_ON_CHIP:
        excess, height = least(excess, most(rows - height, columns - ON_CHIP // height)), height // 2
    return excess <= 0


def balanced(spec: Spec, operands: Operands) -> Spec:
    """Unless both sides ask for the same total, one vector grows with every iteration, and the other shrinks.

    A normalised matrix does not depend on the constant of the side that goes last but one, so that is made to fit.
    When it stops does depend on it.
    """
    free = spec.matrix and not spec.stops and not any(side.adds_eps or side.clamps for side in spec.sides)
    if not free or operands.first is not None or operands.second is not None:
        return spec
    last = (spec.half_steps - 1) % 2
    kept, changed = spec.sides[last].constant, spec.sides[1 - last].constant
    if not (math.isfinite(changed) and (spec.log or changed > 0 < kept)):
        return spec
    share = operands.x.shape[spec.dim(1 - last)] / operands.x.shape[spec.dim(last)]
    side = Side(kept + math.log(share) if spec.log else kept * share)
    return spec._replace(first=side) if last else spec._replace(second=side)


def is_large(x: Tensor, spec: Spec) -> bool:
    """Whether the kernels for large matrices run."""
    return spec.factored and (spec.matrix or not fits_on_chip(*x.shape[-2:]))


def vector_shape(x: Tensor, spec: Spec, side: int) -> tuple[int, ...]:
    return *x.shape[:-2], x.shape[-3 - spec.dim(side)]


def history_buffer(matrices: int, rows: int, columns: int, spec: Spec, keep: bool) -> Buffer:
    """As `large/history.py` describes it. Without `keep`, two slots take turns, or three to look ahead."""
    length = sum(round_up(lines, LINE_PADDING) for lines in (rows, columns, 1))
    slots = spec.half_steps // 2 + 2 if keep else 2 + spec.stops
    return Buffer((matrices, slots, 2 if spec.log else 4, length), torch.float32)


def histories_in_budget(x: Tensor, spec: Spec) -> Any:
    """How many matrices' histories may exist at once, where they stop. As much memory as `x` in fp32 is always fine."""
    each = math.prod(history_buffer(1, x.shape[-2], x.shape[-1], spec, True).shape)
    return max(HISTORY_BUDGET // 4, x.numel()) // each


def result_buffers(operands: Operands, spec: Spec, keep: bool) -> list[Buffer]:
    """The matrix. Or both sides' vectors, then their levels if they are carried. Then counts and a history, if any.

    Without `matrix`, each side's last sums stand in for its vector: `logsumexp(x + g)`, or `x @ v` before the guard.
    A vector follows from its sums, but where a marginal is -inf or 0 the sums do not follow from the vector.
    """
    x = operands.x
    if spec.factored:
        buffers = [Buffer(vector_shape(x, spec, side), torch.float32) for side in range(4 if spec.carried else 2)]
    else:
        buffers = [Buffer(x.shape, spec.torch_dtype)]
    if spec.stops:
        buffers.append(Buffer(x.shape[:-2], torch.int32))
    if keep and is_large(x, spec):
        buffers.append(history_buffer(math.prod(x.shape[:-2]), x.shape[-2], x.shape[-1], spec, keep))
    return buffers


def gradient_buffers(operands: Operands, upstream: Upstream, spec: Spec, vectors: bool) -> list[Buffer | None]:
    """Of `x * scale + bias`. Then, with `vectors`, of each among the marginals and the start that is given."""
    x, affine = operands.x, operands.scale is not None or operands.bias is not None
    others = [
        Buffer(vector_shape(x, spec, side), torch.float32) if vectors and vector is not None else None
        for side, vector in operands.vectors
    ]
    return [Buffer(x.shape, torch.float32 if affine else x.dtype), *others]
