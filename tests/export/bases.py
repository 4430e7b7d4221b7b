"""Tiny bases that are built as the published ones are: in their settings, and in their tokenizers."""

import json
import os
import tempfile
from functools import cache
from pathlib import Path

import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

from tests.data.test_templates import FOLDER, MARKER
from tests.support.families import published_class
from tests.support.models import TEMPLATE, tiny

SHORT = {"trainer.max_steps": 2, "checkpoint.every": "never", "model.quantization": None}
TEXT = "What is 12345 plus 7?\n\n  It's   café,  naïve 🙂! HelloThere, we'LL see a/b\n/c"
_CORPUS = [TEXT, "The user asks and the assistant answers.\n\n system  question Hello there! 12345 123 45"] * 2
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+SUFFIX|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*SUFFIX|"
    r"DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _SUFFIX + r"|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_PATTERNS = {
    "llama3": _WORDS.replace("DIGITS", r"\p{N}{1,3}"),
    "phi4": _WORDS.replace("DIGITS", r"\p{N}{1,3}"),
    "qwen": _WORDS.replace("DIGITS", r"\p{N}"),
    "tekken": _CASED.replace("SUFFIX", "").replace("DIGITS", r"\p{N}"),
    "phi4_mini": _CASED.replace("SUFFIX", _SUFFIX + "?").replace("DIGITS", r"\p{N}{1,3}"),
}
_SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def _trained(backend, alphabet, size):
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(_CORPUS, trainer)
    model = json.loads(backend.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [tuple(pair) for pair in model["merges"]]


def _numbered(tokens):
    return {token: number for number, token in enumerate([*_SPECIAL, *tokens])}


def _byte_level(style):
    """Its merges reach across every split, so that another pattern gives other tokens."""
    backend, unsplit = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = unsplit, decoders.ByteLevel()
    tokens, merges = _trained(backend, pre_tokenizers.ByteLevel.alphabet(), 320)
    backend.model = models.BPE(_numbered([*tokens, "Ġsee"]), merges, ignore_merges=style in ("llama3", "tekken"))
    backend.pre_tokenizer = (
        pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_PATTERNS[style]), "isolated"), unsplit])
        if style in _PATTERNS
        else pre_tokenizers.ByteLevel(add_prefix_space=False)
    )
    return backend


def _sentencepiece(style):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    tokens, merges = _trained(backend, [chr(code) for code in range(33, 127)], 150)
    tokens = [
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *(t for t in tokens if "🙂" not in t and "\n" not in t),
        "▁▁",
    ]
    merges = [*(pair for pair in merges if "".join(pair) in tokens), ("▁", "▁")]
    backend = Tokenizer(models.BPE(_numbered(tokens), merges, unk_token="<unk>", byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    if style in ("first", "always"):
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
    else:
        prefix = [normalizers.Prepend("▁")] * (style != "gemma")
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    if style == "gemma":
        backend.add_tokens([AddedToken("▁▁", normalized=False)])
    return backend


def tokenizer(style):
    """SentencePiece puts its space `first` or `always`, as Llama 2's `legacy` and `phi3` do, or as `gemma` never."""
    is_sentencepiece = style in ("first", "always", "legacy", "phi3", "gemma")
    backend = _sentencepiece(style) if is_sentencepiece else _byte_level(style)
    strips = ("</s>", "<|im_start|>", "<|im_end|>") if style == "phi3" else ()
    backend.add_special_tokens([AddedToken(text, rstrip=text in strips, normalized=False) for text in _SPECIAL])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", unk_token="<unk>", eos_token="<|im_end|>", chat_template=TEMPLATE
    )


def _rope(kind, theta=5e4, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **values}}


_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 6}
_GEMMA3 = _GEMMA | {"num_hidden_layers": 6}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_LONG = {"short_factor": [1.0 + n for n in range(6)], "long_factor": [9.0] * 6, "partial_rotary_factor": 0.75}
FAMILIES = {
    "llama3": ("llama", "llama3", _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)),
    "llama2": ("llama", "legacy", _rope("linear", factor=4.0) | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", "first", {"sliding_window": 1024}),
    "nemo": ("mistral", "tekken", {"sliding_window": None, "head_dim": 32}),
    "qwen2": ("qwen2", "qwen", _rope("yarn", factor=4.0, original_max_position_embeddings=512)),
    "qwen3": ("qwen3", "qwen", {"head_dim": 32, "tie_word_embeddings": True}),
    "gemma": ("gemma", "gemma", {"head_dim": 32} | _rope("default")),
    "gemma2": ("gemma2", "gemma", _GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", "gemma", _GEMMA3),
    "gemma3_vision": ("gemma3", "gemma", _GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "mistral3_vision": ("mistral3", "tekken", {"model_type": "mistral", "sliding_window": None, "head_dim": 32}),
    "phi2": ("phi", "gpt2", {"num_key_value_heads": 4}),
    "phi3": ("phi3", "phi3", {"original_max_position_embeddings": 2048}),
    "phi4": ("phi3", "phi4", {"original_max_position_embeddings": 2048}),
    "phi4_mini": (
        "phi3",
        "phi4_mini",
        _rope("longrope", **_LONG) | {"original_max_position_embeddings": 512, "tie_word_embeddings": True},
    ),
}
FAMILIES["llama3"][2]["rope_parameters"]["original_max_position_embeddings"] = 16


@cache
def base(family, style=None, **changes):
    """The folder of a model with its tokenizer. No weight has its default, so that none can be left out unseen."""
    model_type, own_style, settings = FAMILIES[family]
    words = tokenizer(style or own_style)
    values = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    values |= {"num_key_value_heads": 2, "max_position_embeddings": 2048, "vocab_size": len(words) + 3}
    values |= {"bos_token_id": 1, "eos_token_id": words.eos_token_id, "pad_token_id": 0} | settings | changes
    if family.endswith("vision"):
        values = {"text_config": values, "vision_config": _TOWER | {"image_size": 32, "patch_size": 16}}
    config = AutoConfig.for_model(model_type, **values)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = published_class(config).from_config(config, dtype=torch.float32)
        for name, parameter in model.named_parameters():
            torch.nn.init.normal_(parameter, mean=float("norm.weight" in name and "gemma" not in family), std=0.15)
    folder = Path(tempfile.mkdtemp(prefix=f"{family}-", dir=os.environ["HF_HOME"]))
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def with_template(name):
    options = {"model.name_or_path": str(tiny(chat=False, max_position_embeddings=4096)), "data.cutoff_len": 2000}
    if not (path := FOLDER / f"{name}.jinja").exists():
        return options | {"tokenizer.chat_template": name}
    markers = sorted(set(MARKER.findall(path.read_text())))
    return options | {"tokenizer.chat_template": str(path), "tokenizer.add_tokens": markers}
