"""The fused functions, for direct use. Each is differentiable once, and works in eager and under `torch.compile`."""

from ._loss.divergence import linear_divergence
from ._loss.log_probs import linear_log_probs
from ._loss.losses import linear_cross_entropy, linear_logsumexp
from ._mlp.gate import gate
from ._sinkhorn.normalise import sinkhorn

__all__ = ["gate", "linear_cross_entropy", "linear_divergence", "linear_log_probs", "linear_logsumexp", "sinkhorn"]
