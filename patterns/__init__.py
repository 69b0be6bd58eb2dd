"""What each family matches, when it pays, and what replaces it. Nothing here knows about Triton."""

from .core.candidate import Match
from .loss.match import LinearLogsumexp
from .mlp.gate import Gate
from .mlp.match import Mlp
from .sinkhorn.match import Sinkhorn

# In order of precedence: a Sinkhorn loop on a matrix product contains a logsumexp of that product.
FAMILIES: list[type[Match]] = [Sinkhorn, LinearLogsumexp, Mlp, Gate]
