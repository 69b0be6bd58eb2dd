"""One decoder layer of Hugging Face's DeepSeek-V4 at its real width, in bf16."""

import torch
from torch import Tensor, nn

from .workload import Workload, normal


class _Absent(nn.Module):
    def __init__(self, pair: bool) -> None:
        super().__init__()
        self.pair = pair

    def forward(self, x: Tensor, **_: object) -> Tensor | tuple[Tensor, None]:
        return (x, None) if self.pair else x


def layer(part: str = "whole", sequences: int = 2, length: int = 2048) -> Workload:
    """With `streams`, attention, the experts and their norms are left out, and only the mixing of streams remains."""
    import transformers
    from transformers.masking_utils import create_sliding_window_causal_mask

    kinds = {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"], "experts_implementation": "grouped_mm"}
    experts = {"n_routed_experts": 8} if part == "streams" else {}
    config = transformers.DeepseekV4Config(num_hidden_layers=1, vocab_size=8, use_cache=False, **kinds, **experts)
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).train()
    net = model.layers[0]
    if part == "streams":
        net.self_attn = _Absent(pair=True)
        net.mlp = net.input_layernorm = net.post_attention_layernorm = _Absent(pair=False)
    shape = sequences, length, config.hc_mult, config.hidden_size
    streams, positions = normal(*shape), torch.arange(length)[None]
    one = streams.detach()[:, :, 0]
    angles = {kind: model.rotary_emb(one, position_ids=positions, layer_type=kind) for kind in ("main", "compress")}
    mask = create_sliding_window_causal_mask(
        config=config, inputs_embeds=one, attention_mask=None, past_key_values=None, position_ids=positions
    )

    def plain(x: Tensor) -> Tensor:
        return net(x, position_embeddings=angles, position_ids=positions, attention_mask=mask)

    workload = Workload(plain, (streams,), normal(*shape, grad=False), parameters=list(net.parameters()))
    workload.exact = lambda train: workload.run(plain, train)  # Eager: a wider copy would not fit.
    return workload
