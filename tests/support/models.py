"""Tiny random models and tokenizers, saved once for each process."""

import os
import tempfile
from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ltune.doctor.random_inputs import add_outliers

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOL_TEMPLATE = TEMPLATE.replace("{% for m", "{{ tools | tojson if tools }}{% for m").replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}",
)
WEATHER = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}},
    }
]
_TEXT = [
    "What is 12 plus 7? It is 19.\n\nThe user asks and the assistant answers.\n\n system  question Hello there!"
] * 4
_ROTARY = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = _ROTARY | {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 2048}
_MIXTURE = _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 12},
    "gemma": _LLAMA,
    "gemma2": _LLAMA
    | {
        "sliding_window": 12,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 16,
    },
    "phi": _ROTARY | {"intermediate_size": 96},
    "falcon": _ROTARY,
    "gpt2": {
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 512,
        "attn_pdrop": 0,
        "embd_pdrop": 0,
        "resid_pdrop": 0,
    },
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "mixtral": _MIXTURE,
    "cohere": _LLAMA | {"logit_scale": 0.3},
    "granite": _LLAMA | {"logits_scaling": 3.0},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": _LLAMA
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 8},
    "gemma4_text": _LLAMA  # as in E2B and E4B, the last layers reuse keys and values, and have wider MLPs
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 12}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "global_head_dim": 32}
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 512},
    "gpt_oss": _MIXTURE | {"sliding_window": 12, "rope_parameters": {"rope_type": "default"}},
    "llama4_text": _MIXTURE
    | {"intermediate_size_mlp": 96, "no_rope_layer_interval": 2, "attention_chunk_size": 12}
    | {"floor_scale": 8, "attn_scale": 0.5},
}


def tokenizer(chat=True, sentencepiece=False):
    """It starts texts with BOS, and its pad token is its EOS. Without `chat`, it has no template and no pad token."""
    special = ["<unk>", "<s>", "</s>", *["<|im_start|>", "<|im_end|>"] * chat]
    backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=sentencepiece))
    if sentencepiece:
        backend.pre_tokenizer, backend.decoder = (
            pre_tokenizers.Metaspace(prepend_scheme="first"),
            decoders.Metaspace(prepend_scheme="first"),
        )
        alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        _TEXT,
        trainers.BpeTrainer(vocab_size=340, special_tokens=special, initial_alphabet=alphabet, show_progress=False),
    )
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    chat_options = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>", "chat_template": TEMPLATE}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", unk_token="<unk>", **chat_options if chat else {"eos_token": "</s>"}
    )


@cache
def tiny(architecture="llama", chat=True, sentencepiece=False, outliers=False, **changes):
    """The folder of a model with its tokenizer."""
    folder, words = (
        Path(tempfile.mkdtemp(prefix=f"{architecture}-", dir=os.environ["HF_HOME"])),
        tokenizer(chat, sentencepiece),
    )
    ids = {"vocab_size": len(words), "bos_token_id": 1, "eos_token_id": words.eos_token_id, "pad_token_id": None}
    changes = {name: list(value) if isinstance(value, tuple) else value for name, value in changes.items()}
    config = AutoConfig.for_model(
        architecture, **ARCHITECTURES[architecture] | ids | {"initializer_range": 0.1} | changes
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(parameter, std=0.1)
            if name.endswith("sinks"):
                torch.nn.init.normal_(parameter, mean=2)
            if name.endswith("A_log"):  # or a state would be forgotten within a token or two
                parameter.data = torch.linspace(-5, 1, len(parameter))
            if architecture == "gemma4_text" and name.endswith("k_norm.weight"):  # nothing else scales its scores
                parameter.data *= len(parameter) ** -0.5
            if outliers:
                add_outliers(name, parameter.data, config.head_dim)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def with_outliers():
    """Like a real model, and unlike other tiny ones, it shows a step that is rounded to half precision too soon."""
    return tiny("qwen2", outliers=True, rope_theta=1e8)
