"""Flatten formulas, and their gradients, into straight-line programs."""

from collections.abc import Sequence

from . import expr as e
from .algebra import folded, in_fp32, simplified
from .expr import Expr, Kind
from .functions import expanded
from .gradient import gradients

# Text, since Triton cannot take nested tuples as constants: "const 0.5;mul 0 1;tanh 2;return 3". Each step but the last
# appends a value to a list that starts with the variables. An operand is a position in that list.
Program = str

LITERALS = {Kind.FLOAT: "const", Kind.INTEGER: "integer", Kind.BOOL: "boolean"}  # steps whose operand is a number
UPSTREAM = e.variable("upstream")


def _step(y: Expr, positions: dict[Expr, int]) -> str:
    if y.op == "variable":
        raise ValueError(f"{y} is not one of the variables {[given for given in positions if given.op == 'variable']}")
    if y.op == "constant":
        return f"{LITERALS[y.kind]} {in_fp32(float, y.value) if y.kind == Kind.FLOAT else int(y.value)}"
    return " ".join([y.op, *(str(positions[given]) for given in y.args)])


def flatten(results: Sequence[Expr], variables: Sequence[Expr], half: bool = False) -> Program:
    """What is shared is computed once. `half` says that the results will be rounded to 16 bits."""
    results = [folded(expanded(result, half)) for result in results]
    positions, steps = {variable: at for at, variable in enumerate(variables)}, []
    for node in e.postorder(results):
        if node not in positions:
            steps.append(_step(node, positions))
            positions[node] = len(positions)
    return ";".join([*steps, " ".join(["return", *(str(positions[result]) for result in results)])])


def value_of(y: Expr, variables: Sequence[Expr], half: bool = False) -> Program:
    return flatten([simplified(y)], variables, half)


def with_gradients(y: Expr, variables: Sequence[Expr], half: bool = False, numbers: Sequence[Expr] = ()) -> Program:
    """Takes the variables, the numbers and the gradient of `y`. Returns `y` and each variable's gradient."""
    y = simplified(y)
    return flatten([y, *gradients(y, variables, UPSTREAM)], [*variables, *numbers, UPSTREAM], half)


def with_slopes(y: Expr, variables: Sequence[Expr], others: Sequence[Expr] = ()) -> Program:
    """Takes the variables and the others. Returns `y` and its derivative by each variable."""
    y = simplified(y)
    return flatten([y, *gradients(y, variables)], [*variables, *others])


def steps_of(program: Program) -> list[list[str]]:
    """The words of each."""
    return [step.split() for step in program.split(";")]


def operations_in(program: Program) -> list[str]:
    """The names of the steps that compute something."""
    return [name for name, *_ in steps_of(program)[:-1] if name not in LITERALS.values()]
