"""The functions that have a gradient of their own but no instruction, in terms of those that a kernel runs."""

import functools
import math
from collections.abc import Callable

from . import expr as e
from .expr import Expr

GELU_SCALE, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
_MOST_MULTIPLIED = 32  # Up to this integer power, products are as exact as `exp2` and `log2`.

# log2 of the normal CDF at -t, by powers of t. The CDF is then off by at most 2.1e-5 of its value, plus the 3e-8 that
# `0.5 + 0.5 * erf` loses in fp32.
_LOG2_TAIL = (-1.0, -1.1507425308, -0.4605448544, -0.0510997623, 0.0067559043, -0.0004250875)


def gelu_tanh_factor(a: Expr) -> Expr:
    return e.sigmoid(a * (a * a * (GELU_CUBIC * GELU_SCALE) + GELU_SCALE))


def mish_factor(a: Expr) -> Expr:
    """`tanh(softplus(a))` needs no logarithm. From 20 on it is 1 in fp32."""
    power = e.exp(e.apply("minimum", a, 20))
    return power * (power + 2) / (power * (power + 2) + 2)


def _normal_cdf(a: Expr, half: bool) -> Expr:
    if not half:
        return e.erf(a * math.sqrt(0.5)) * 0.5 + 0.5
    *lower, highest = map(e.constant, _LOG2_TAIL)
    tail = e.exp2(functools.reduce(lambda higher, c: higher * e.absolute(a) + c, reversed(lower), highest))
    return e.where(e.less(0, a), 1 - tail, tail)


def _power(a: Expr, n: Expr) -> Expr:
    if n.value is None or not (abs(n.value) == 0.5 or (n.value.is_integer() and abs(n.value) <= _MOST_MULTIPLIED)):
        return a**n
    if n.value <= 0:
        return 1 / a**-n.value if n.value else e.ONE
    if n.value <= 1:
        return a if n.value == 1 else e.sqrt(a)
    root: Expr = a ** (n.value // 2)
    return root * root * a if n.value % 2 else root * root


def _softplus_of_minus(a: Expr) -> Expr:
    return e.log1p(e.exp(-a))


def _nan_to_num(a: Expr, nan: Expr, high: Expr, low: Expr) -> Expr:
    return e.where(e.equal(a, a), e.where(e.equal(a, math.inf), high, e.where(e.equal(a, -math.inf), low, a)), nan)


_DEFINITIONS: dict[str, Callable[..., Expr]] = {
    "silu": lambda a: a * e.sigmoid(a),
    "gelu": lambda a: a * e.ndtr(a),
    "gelu_tanh": lambda a: a * gelu_tanh_factor(a),
    "mish": lambda a: a * mish_factor(a),
    "glu": lambda a, b: a * e.sigmoid(b),
    "softcap": lambda a, cap: e.tanh(a / cap) * cap,
    "clamp_min": lambda a, bound, slope: e.apply("maximum", a, bound),
    "clamp_max": lambda a, bound, slope: e.apply("minimum", a, bound),
    "pow": _power,
    "log_sigmoid": lambda a: e.apply("minimum", a, 0) - _softplus_of_minus(e.absolute(a)),
    "logaddexp": lambda a, b: (
        e.apply("maximum", a, b) + _softplus_of_minus(e.where(e.equal(a, b), 0, e.absolute(a - b)))
    ),
    "xlogy": lambda a, b: e.where(e.apply("logical_and", e.equal(a, 0), e.equal(b, b)), 0, a * e.log(b)),
    "nan_to_num": _nan_to_num,
}


def expanded(y: Expr, half: bool) -> Expr:
    """`half` says that the result will be rounded to 16 bits."""
    definitions = _DEFINITIONS | {"ndtr": functools.partial(_normal_cdf, half=half)}

    def expand(node: Expr) -> Expr:
        definition = definitions[node.op](*node.args) if node.op in definitions else node
        return node if definition == node else e.rewritten(definition, expand)

    return e.rewritten(y, expand)
