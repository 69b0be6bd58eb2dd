"""A `torch.compile` backend that fuses gated activations, `logsumexp(x @ W.T)` and Sinkhorn loops.

model = torch.compile(model, backend=inductor_ext.backend)
"""

from . import ops
from ._backend import Backend, install, uninstall

__all__ = ["Backend", "backend", "compare", "explain", "install", "ops", "uninstall"]

backend = Backend()
compare = backend.compare
explain = backend.explain
