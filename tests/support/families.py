"""A tiny random model of any type that transformers has, made by shrinking its default config."""

import os
import tempfile
from functools import cache
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM
from transformers import AutoModelForImageTextToText as AutoWrapper

from tests.support.models import tokenizer

_LAYERS, _MOST_WEIGHTS = 4, 20_000_000
_SIZES = {
    64: "hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "out_hidden_size vision_output_dim projector_input_dim projector_output_dim attention_hidden_size d_embed "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank",
    128: "intermediate_size ffn_dim d_ff dff n_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner "
    "intermediate_size_mlp dense_intermediate_size mlp_intermediate_size dim_ff mamba_d_ssm",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_key_heads linear_num_heads "
    "num_query_groups swa_num_attention_heads",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token top_k_experts moe_topk moe_k depth o_groups "
    "swa_num_key_value_heads num_global_key_value_heads",
    1: "n_group topk_group n_groups mamba_n_groups mamba_ngroups first_k_dense_replace",
    16: "head_dim global_head_dim v_head_dim kv_channels dim_head d_head linear_key_head_dim linear_value_head_dim "
    "linear_head_dim index_head_dim mamba_d_head mamba_head_dim mamba_d_state state_size ssm_state_size swa_head_dim "
    "hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size",
    32: "index_n_heads",  # with few, sparse attention has ties to break
    # Rows in tests are longer than these, and the start-up check's are not.
    24: "sliding_window attention_chunk_size window_size attention_window_size sliding_window_size index_topk",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_OFTEN_UNSET = ("num_experts_per_tok", "n_routed_experts")
_SPECIAL = {
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "bamba": {"attn_layer_indices": [1, 3]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "gemma4": {"vision_config": {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}},
    "dots1": {"n_shared_experts": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "nemotron": {"num_key_value_heads": 2},
    "zaya": {"num_experts_per_tok": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"num_heads": 8},
    "qwen3_5_vision": {"num_position_embeddings": 16},
    "siglip_vision_model": {"image_size": 32},
}


def _shrunk(default, words):
    """The arguments that make a small config of the same kind."""
    values, kind = default.to_dict(), type(default)
    layers = getattr(default, "num_hidden_layers", None)
    small = {name: _SMALL[name] for name, value in values.items() if name in _SMALL and type(value) is int}
    for name, value in values.items():
        if name in kind.sub_configs and getattr(default, name, None):
            inner = getattr(default, name)
            small[name] = _shrunk(inner, words) | ({"model_type": inner.model_type} if inner.model_type else {})
        elif isinstance(value, list) and len(value) == layers and name in kind.__dataclass_fields__:
            distinct = [item for n, item in enumerate(value) if item not in value[:n]]
            small[name] = [_SMALL[name]] * _LAYERS if name in _SMALL else (distinct * _LAYERS)[:_LAYERS]
        elif ("dropout" in name or name.endswith(("pdrop", "layerdrop", "jitter_noise"))) and type(value) is float:
            small[name] = 0.0
    if "kv_lora_rank" in small:  # latent attention has a key for every head, and rotates a part of each
        small |= {name: size for name, size in (("num_key_value_heads", 4), ("head_dim", 8)) if name in values}
    given = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), len(words))
    given |= {"bos_token_id": 1, "eos_token_id": words.eos_token_id, "pad_token_id": 0, "is_decoder": True}
    given |= {"initializer_range": 0.1} | {name: _SMALL[name] for name in _OFTEN_UNSET}
    return small | {name: value for name, value in given.items() if name in values} | _SPECIAL.get(kind.model_type, {})


def published_class(config):
    is_wrapper = "text_config" in config.sub_configs and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoWrapper if is_wrapper else AutoModelForCausalLM


@cache
def shrunk(model_type):
    """The folder of a model with its tokenizer. It raises if plain transformers cannot run the result."""
    words, kind = tokenizer(), CONFIG_MAPPING[model_type]
    config = kind(**_shrunk(kind(), words))
    with torch.device("meta"):
        assert published_class(config).from_config(config).num_parameters() < _MOST_WEIGHTS, "it is still large"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = published_class(config).from_config(config, dtype=torch.float32)
    logits = model(input_ids=torch.arange(5, 45)[None], use_cache=False).logits
    logits.sum().backward()
    assert logits.isfinite().all()
    folder = Path(tempfile.mkdtemp(prefix=f"{model_type}-", dir=os.environ["HF_HOME"]))
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder
