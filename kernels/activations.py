"""The gate's activations as formulas over any array type, for the PyTorch path and the Inductor lowering.

`gate.py` has the same formulas in Triton. At a kink and at NaN each follows PyTorch's own function.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

SQRT_HALF = math.sqrt(0.5)
NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
# 0.5 * (1 + tanh(u)) is sigmoid(2u), which does not cancel in the left tail. These give 2u.
TANH_LINEAR = 2 * math.sqrt(2 / math.pi)
TANH_CUBIC = TANH_LINEAR * 0.044715


Math = Any  # a namespace with erf, exp, sigmoid and where, such as the `torch` module


class Activation(NamedTuple):
    value: Callable[[Math, Any, float], Any]  # (math, a, slope) -> f(a)
    pull_back: Callable[[Math, Any, float, Any], Any]  # (math, a, slope, g) -> g * f'(a)


def _normal_cdf(m: Math, a: Any) -> Any:
    return 0.5 + 0.5 * m.erf(a * SQRT_HALF)


def _tanh_cdf(m: Math, a: Any) -> Any:
    return m.sigmoid(a * (TANH_LINEAR + TANH_CUBIC * a * a))


def _slope_of_self_gated(a: Any, sigmoid: Any, inner_slope: Any) -> Any:
    """The derivative of a * sigmoid(u(a)), given sigmoid(u) and u'."""
    return sigmoid + a * sigmoid * (1.0 - sigmoid) * inner_slope


ACTIVATIONS = {
    "gelu": Activation(
        lambda m, a, slope: a * _normal_cdf(m, a),
        lambda m, a, slope, g: g * (_normal_cdf(m, a) + a * NORMAL_PEAK * m.exp(-0.5 * a * a)),
    ),
    "gelu_tanh": Activation(
        lambda m, a, slope: a * _tanh_cdf(m, a),
        lambda m, a, slope, g: g * _slope_of_self_gated(a, _tanh_cdf(m, a), TANH_LINEAR + 3 * TANH_CUBIC * a * a),
    ),
    "silu": Activation(
        lambda m, a, slope: a * m.sigmoid(a),
        lambda m, a, slope, g: g * _slope_of_self_gated(a, m.sigmoid(a), 1.0),
    ),
    "relu": Activation(
        lambda m, a, slope: m.where(a <= 0.0, 0.0, a),
        lambda m, a, slope, g: m.where(a <= 0.0, 0.0, g),
    ),
    "squared_relu": Activation(
        lambda m, a, slope: m.where(a <= 0.0, 0.0, a * a),
        lambda m, a, slope, g: m.where(a <= 0.0, 0.0, 2.0 * a * g),
    ),
    "leaky_relu": Activation(
        lambda m, a, slope: m.where(a > 0.0, a, a * slope),
        lambda m, a, slope, g: m.where(a > 0.0, g, g * slope),
    ),
}
