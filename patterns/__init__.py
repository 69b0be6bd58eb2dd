"""What each family matches, when it pays, and what replaces it. Nothing here knows about Triton."""

from .base import Match
from .gate import Gate
from .logsumexp import LinearLogsumexp
from .mlp import Mlp
from .sinkhorn import Sinkhorn

# In order of precedence: a Sinkhorn loop on a matrix product contains a logsumexp of that product.
FAMILIES: list[type[Match]] = [Sinkhorn, LinearLogsumexp, Mlp, Gate]
