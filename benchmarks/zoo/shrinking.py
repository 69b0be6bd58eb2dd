"""Shrink a Hugging Face architecture's default configuration, keeping each kind of layer that it has."""

import inspect
import itertools
import re
from typing import Any

VOCABULARY = 300
TOKENS = range(10, 250)  # for inputs. The special tokens lie outside.
BATCH, LENGTH = 2, 12
HEADS, HEAD = 4, 16
WIDTH = HEADS * HEAD

_LAYERS = re.compile(r"(num_(hidden_|decoder_|encoder_)?|n_|decoder_|encoder_)layers?|num_blocks|depth")
# The first pattern that fits a field's name gives its largest value.
_SIZES = {
    r".*vocab(_size.*)?": VOCABULARY,
    r".*(key_value|kv)_heads|num_query_groups": HEADS,
    r"mamba_(n|num)_heads": 2 * HEADS,
    r".*heads?(?<!d_head)(?<!dim_head)": HEADS,
    r"qk_(nope|rope)_head_dim|rotary_dim": HEAD // 2,
    r".*head_?(dim|size)|(mamba_)?(d|dim)_head|kv_channels|.*_rank|.*lowrank|.*state_size|mamba_d_state": HEAD,
    r".*(intermediate|ffn?|inner|feed_forward).*(size|dim|mlp)|d_inner|dff|dim_ff|hidden_dim|mlp_dim": 96,
    r"mamba_d_ssm": 2 * WIDTH,
    r".*(hidden|embedding|bottleneck)_size.*|.*emb(ed|edding)?_(proj_)?dim": WIDTH,
    r"d_model|d_latents|n_embd|dim|lru_width": WIDTH,
    r"(num_|moe_num_|n_routed_|num_local_)experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|attn_layer_period|num_self_attends_per_block|num_layers_per_stack": 2,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers|attn_layer_offset": 1,
    r"max_position_embeddings|n_positions|max_seq_len|context_length": 128,
    r"(mamba_)?chunk_size|index_topk|num_latents": 8,
    r"o_groups": 2,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
_LEFT_TO_THE_USER = ("num_experts_per_tok", "n_routed_experts", "vocab_size")  # by some defaults
_RANDOM = re.compile(r".*(dropout|pdrop|layerdrop|drop_path|jitter|_noise).*")
_KINDS = re.compile(r".*(layer_types|block_types?|indexer_types)")

# What no rule gives, by `model_type`.
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": None}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": WIDTH, "ffn_hidden_size": WIDTH},
    },
    "dots1": {"n_shared_experts": 1},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "esmc": {"vocab_size": VOCABULARY},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": HEAD // 2},
    "mamba2": {"num_heads": 2 * HEADS},
    "mimo_v2_flash": {"num_key_value_heads": HEADS // 2, "head_dim": 24},
    "nemotron": {"num_key_value_heads": HEADS},
    "perceiver": {"max_position_embeddings": LENGTH, "num_blocks": 1},
    "qwen4_exp_text": {f"indexer_{name}": 4 for name in ("n_heads", "budget", "compress_ratio")}
    | {"indexer_kv_heads": 1, "indexer_head_dim": HEAD},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 2 * WIDTH,
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
    },
    **{name: {"head_dim": HEAD} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
}


def _changes(config: Any) -> dict[str, Any]:
    import transformers

    accepted = inspect.signature(type(config).__init__).parameters
    fields = {name: given for name, given in vars(config).items() if name in accepted}
    kinds = {name: list(dict.fromkeys(given)) for name, given in fields.items() if _KINDS.fullmatch(name) and given}
    layers, special = max([2, *map(len, kinds.values())]), itertools.count(TOKENS.stop)
    changes = {name: (distinct + distinct[-1:] * layers)[:layers] for name, distinct in kinds.items()}
    for name, given in fields.items():
        if isinstance(given, transformers.PreTrainedConfig):
            changes[name] = type(given)(**_changes(given))
        elif re.search("token_(id|index)$", name):
            changes[name] = given if given is None or given in range(TOKENS.start) else next(special)
        elif _RANDOM.fullmatch(name) and isinstance(given, float):
            changes[name] = 0.0
        elif type(given) is int and _LAYERS.fullmatch(name):
            changes[name] = layers
        elif type(given) is int or (given is None and name in _LEFT_TO_THE_USER):
            limit = next((size for names, size in _SIZES.items() if re.fullmatch(names, name)), given)
            changes |= {name: limit} if given is None or limit < given else {}
    changes |= {name: False for name in ("use_cache",) if name in fields}
    return changes | _EXCEPTIONS.get(config.model_type, {})


def small_config(model_type: str) -> Any:
    """Dropout is off, so that two runs can be compared."""
    import transformers

    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_changes(kind()))
