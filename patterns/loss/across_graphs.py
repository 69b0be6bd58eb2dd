"""Notice a loss that is cut off from its head.

No one graph shows it. The head is in the graph before, which is remembered, or ran in eager, which autograd recorded.
"""

import os
import re
import traceback
from collections.abc import Iterator

from torch import fx

from ... import _private
from ..core.calls import call_of
from ..core.graph import fake, size_hint, source_of
from ..core.rule import NoMatch, Search
from .paths import is_product, paths_to
from .returned import is_wide

_crossed: dict[int | None, traceback.FrameSummary] = {}  # by a product's columns, the last break that one crossed
_wide: set[int | None] = set()  # those among them that `drop_logits` takes for a head's

_PRODUCT = re.compile(r"(Mm|Addmm)Backward\d")
_BEFORE_LOGITS = re.compile(
    r"((Unsafe)?View|(Reshape)?Alias|(Uns|S)queeze|Slice|Transpose|Permute|Clone|ToCopy|Add|Mul|Div|Tanh)Backward\d"
)
_UNCOMPILED = (
    "the head ran outside the compiled code. Compile a function that holds both it and this loss, with no graph break "
    "between them. Under FSDP2, shard the head with its parent, not as a unit of its own. Or compile the head on its "
    "own, with Backend(drop_logits=True)"
)
_SETTING = ". Or set Backend(drop_logits=True), which fuses them across the break"


def _columns(node: fx.Node) -> int | None:
    return size_hint(fake(node).shape[-1]) if fake(node).ndim else None


def _is_within(place: traceback.FrameSummary, normaliser: fx.Node) -> bool:
    """Whether the code that broke has resumed in this graph, or has called it."""
    frames = "".join([*traceback.format_stack(), call_of(normaliser).node.meta.get("stack_trace") or ""])
    # Dynamo names a resumed function after the one that broke.
    file, function = re.escape(place.filename), re.escape(place.name)
    return bool(re.search(rf'"{file}", line \d+, in ({function}\n|\w+_resume_in_{function}_at_)', frames))


def _advice(place: traceback.FrameSummary) -> str:
    code, where = place.line or "", f"{os.path.basename(place.filename)}:{place.lineno}"
    remedy = "Remove the break; torch.compile(..., fullgraph=True) names its cause"
    if ".loss_function" in code:  # Hugging Face's property logs a warning if the class's name implies no loss.
        remedy += '. If transformers warns of `loss_type=None`, set model.loss_type = "ForCausalLM"'
    return f"a graph break at {where} (`{code}`) separates this loss from its head. {remedy}"


def _is_eager_product(logits: fx.Node) -> bool:
    step = _private.history_of(call_of(logits).node)
    while step is not None and _BEFORE_LOGITS.fullmatch(step.name()):
        step = next(earlier for earlier, _ in step.next_functions if earlier is not None)
    return step is not None and bool(_PRODUCT.fullmatch(step.name()))


def separated_loss(search: Search, normaliser: fx.Node) -> Iterator[NoMatch]:
    path = next(paths_to(source_of(normaliser), lambda node: is_product(node) or node.op == "placeholder"), None)
    if path is None or is_product(logits := path[0]):
        return
    if (place := _crossed.get(_columns(logits))) is not None and _is_within(place, normaliser):
        yield NoMatch(_advice(place) + _SETTING * (_columns(logits) in _wide and not search.settings.drop_logits))
    elif _is_eager_product(logits):
        yield NoMatch(_UNCOMPILED)


def remember_products(search: Search) -> None:
    if places := _private.graph_break_of(search.graph.owning_module):
        for output in search.graph.output_node().all_input_nodes:
            for product, *_ in paths_to(output, is_product):
                _crossed[columns := _columns(product)] = places[0]
                if is_wide(columns or 0, _columns(product.args[-2]) or 0):  # type: ignore[arg-type]
                    _wide.add(columns)
