"""What each family matches, when it pays, and what replaces it. Nothing here knows about Triton."""

from .attention.match import ATTENTION
from .core.rule import RulePass
from .loss.match import LOSS
from .loss.outside import OUTSIDE
from .mlp.adapted import ADAPTED
from .mlp.experts.match import EXPERTS
from .mlp.gate import GATE
from .mlp.match import MLP
from .sinkhorn.match import SINKHORN
from .sinkhorn.streams.match import STREAMS

# In order of precedence: a Sinkhorn loop on a matrix product contains a logsumexp of that product.
PASSES: list[RulePass] = [ATTENTION, SINKHORN, STREAMS, LOSS, OUTSIDE, EXPERTS, MLP, GATE, ADAPTED]
