"""Have Inductor lower `flex_attention` for CPU tensors as it does for a GPU, so that Triton's interpreter runs it."""

import importlib
import inspect
import textwrap

import torch
from torch._inductor import lowering
from torch.nn.attention import flex_attention


def lower_as_on_a_gpu(monkeypatch):
    """Returns Inductor's options."""
    module = importlib.import_module("torch._inductor.kernel.flex.flex_attention")
    source = textwrap.dedent(inspect.getsource(inspect.unwrap(module.flex_attention)))
    monkeypatch.delitem(lowering.lowerings, torch.ops.higher_order.flex_attention)
    monkeypatch.setattr(module, "flex_attention", module.flex_attention)
    exec(source.replace('.type == "cpu"', '.type == "none"'), vars(module))
    monkeypatch.setattr(torch.utils._triton, "triton_hash_with_backend", lambda: "interpreter")
    options = flex_attention._apply_kernel_options
    monkeypatch.setattr(
        flex_attention, "_apply_kernel_options", lambda *given: options(*given) | {"OUTPUT_LOGSUMEXP": True}
    )
    return {"cpu_backend": "triton"}
