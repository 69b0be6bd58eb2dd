"""The gradient of a formula, in reverse mode. Each function's pullback is PyTorch's, at its kinks too."""

import math
from collections.abc import Callable, Sequence

from . import expr as e
from .algebra import folded
from .expr import ZERO, Expr, Kind, less, where
from .functions import GELU_CUBIC, GELU_SCALE, gelu_tanh_factor, mish_factor

Pullback = Callable[..., Expr | tuple[Expr | None, ...]]


def _normal_density(a: Expr) -> Expr:
    return e.exp2(a * a * (-0.5 / math.log(2))) * (1 / math.sqrt(2 * math.pi))


def _power(g: Expr, y: Expr, a: Expr, n: Expr) -> tuple[Expr | None, ...]:
    if n.value is not None:
        return None if n.value == 0 else g * (n * a ** (n.value - 1)), None
    is_flat = e.apply("logical_and", e.equal(a, 0), e.less_equal(0, n))
    return where(e.equal(n, 0), 0, g * (n * a ** (n - 1))), g * where(is_flat, 0, y * e.log(a))


def _maximum(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    shared = where(e.equal(a, b), g * 0.5, g)
    return where(less(a, b), 0, shared), where(less(b, a), 0, shared)


def _clamp(g: Expr, low: Expr, high: Expr, slope: Expr) -> tuple[Expr, Expr, None]:
    """The argument is inside if `low` is below `high`. Unlike in `maximum`, a NaN gives neither side a gradient."""
    return where((e.less_equal if slope.value else less)(low, high), g, 0), where(less(high, low), g, 0), None


def _gelu_tanh(g: Expr, y: Expr, a: Expr) -> Expr:
    s = gelu_tanh_factor(a)
    return g * (s + y * (1 - s) * (a * a * (3 * GELU_CUBIC * GELU_SCALE) + GELU_SCALE))


def _mish(g: Expr, y: Expr, a: Expr) -> Expr:
    t = mish_factor(a)
    return g * (t + a * e.sigmoid(a) * (1 - t * t))


def _softcap(g: Expr, y: Expr, a: Expr, cap: Expr) -> tuple[Expr, Expr]:
    t = e.tanh(a / cap)
    return g * (1 - t * t), g * (t - a / cap * (1 - t * t))


def _xlogy(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    return where(e.apply("logical_and", e.equal(a, 0), e.less_equal(b, 0)), 0, e.apply("xlogy", g, b)), g * a / b


# From the result's gradient `g`, the result `y` and the arguments, each argument's gradient.
_PULLBACKS: dict[str, Pullback] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * (y / b)),
    "neg": lambda g, y, a: -g,
    "pow": _power,
    "abs": lambda g, y, a: g * e.sign(a),
    "maximum": _maximum,
    "minimum": lambda g, y, a, b: _maximum(g, y, b, a),
    "clamp_min": lambda g, y, a, bound, slope: _clamp(g, bound, a, slope),
    "clamp_max": lambda g, y, a, bound, slope: _clamp(g, a, bound, slope),
    # Selected, not multiplied: the branch that is not taken gets 0 even of an infinity.
    "where": lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    "detach": lambda g, y, a: (None,),
    "float32": lambda g, y, a: g,
    "exp": lambda g, y, a: g * y,
    "exp2": lambda g, y, a: g * y * math.log(2),
    "expm1": lambda g, y, a: g * e.exp(a),
    "log": lambda g, y, a: g / a,
    "log2": lambda g, y, a: g / (a * math.log(2)),
    "log1p": lambda g, y, a: g / (a + 1),
    "sqrt": lambda g, y, a: g / (2 * y),
    "tanh": lambda g, y, a: g * (1 - y * y),
    "sigmoid": lambda g, y, a: g * (1 - y) * y,
    "erf": lambda g, y, a: 2 / math.sqrt(math.pi) * e.exp(-(a * a)) * g,
    "erfc": lambda g, y, a: -2 / math.sqrt(math.pi) * e.exp(-(a * a)) * g,
    "ndtr": lambda g, y, a: g * _normal_density(a),
    "atan": lambda g, y, a: g / (a * a + 1),
    "asinh": lambda g, y, a: g / e.sqrt(a * a + 1),
    "sin": lambda g, y, a: g * e.cos(a),
    "cos": lambda g, y, a: g * -e.sin(a),
    "silu": lambda g, y, a: g * (e.sigmoid(a) + y * (1 - e.sigmoid(a))),
    "gelu": lambda g, y, a: g * (e.ndtr(a) + a * _normal_density(a)),
    "gelu_tanh": _gelu_tanh,
    "mish": _mish,
    "glu": lambda g, y, a, b: (e.sigmoid(b) * g, (1 - e.sigmoid(b)) * e.sigmoid(b) * a * g),
    "softcap": _softcap,
    "log_sigmoid": lambda g, y, a: g * e.sigmoid(-a),
    "logaddexp": lambda g, y, a, b: (g * e.sigmoid(a - b), g * e.sigmoid(b - a)),
    "xlogy": _xlogy,
    "nan_to_num": lambda g, y, a, *fills: (where(less(e.absolute(a), math.inf), g, 0), None, None, None),
}


def gradients(y: Expr, by: Sequence[Expr], seed: Expr = e.ONE) -> list[Expr]:
    """The gradients of the variables `by`, given that of `y`. `ZERO` where none arrives.

    The chain rule runs from the result back, as in autograd. So `sqrt(relu(a))` has a finite gradient below 0, where
    the product of its slopes is infinity times 0.
    """
    grads = {y: seed} if y.kind == Kind.FLOAT else {}
    for node in reversed(e.postorder([y])):
        if node in grads and node.args:
            pulled = _PULLBACKS[node.op](grads[node], node, *node.args)
            for given, grad in zip(node.args, pulled if isinstance(pulled, tuple) else [pulled], strict=True):
                if grad is not None and given.kind == Kind.FLOAT and given.has(*by):
                    grads[given] = grads[given] + grad if given in grads else grad
    return [folded(grads.get(variable, ZERO)) for variable in by]


def is_curved(y: Expr, variables: Sequence[Expr]) -> bool:
    """Whether the gradient by these variables depends on them."""
    return any(grad.has(*variables) for grad in gradients(y, variables))
