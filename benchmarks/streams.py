"""One hyper-connection around an identity, as DeepSeek-V4 and the hyper-connections package write it."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .workload import Workload, normal, widened


def _deepseek(site: nn.Module, x: Tensor) -> Tensor:
    post, comb, collapsed = site(x)
    return post.to(x.dtype).unsqueeze(-1) * collapsed.unsqueeze(-2) + comb.to(x.dtype).transpose(-1, -2) @ x


def _workload(site: nn.Module, call: Callable[[nn.Module, Tensor], Tensor], x: Tensor) -> Workload:
    for parameter in site.parameters():
        nn.init.normal_(parameter, std=0.02 if parameter.numel() > 100 else 0.5)
    upstream = torch.randn_like(x)

    def exact(train: bool) -> list[Tensor]:
        wide = copy.deepcopy(site).double()  # Both libraries still take the coefficients in fp32.
        workload = Workload(lambda x: call(wide, x), [widened(x)], upstream.double(), parameters=[*wide.parameters()])
        return workload.run(workload.plain, train)

    return Workload(lambda x: call(site, x), (x,), upstream, exact=exact, parameters=list(site.parameters()))


def layer(library: str = "deepseek", tokens: int = 4096, width: int = 4096, dtype: str = "bfloat16") -> Workload:
    """With four streams. The `package` folds them into the batch, and normalises each by itself."""
    kind = getattr(torch, dtype)
    if library == "package":
        from hyper_connections.manifold_constrained_hyper_connections import ManifoldConstrainedHyperConnections

        site = ManifoldConstrainedHyperConnections(4, dim=width, branch=nn.Identity(), layer_index=0)
        return _workload(site, lambda site, x: site(x), normal(2 * 4, tokens // 2, width, dtype=kind))
    import transformers
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

    site = DeepseekV4HyperConnection(transformers.DeepseekV4Config(hidden_size=width))
    return _workload(site, _deepseek, normal(1, tokens, 4, width, dtype=kind))
