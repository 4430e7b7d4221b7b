"""GGUF for llama.cpp.

The Llama architecture is written here, a tensor at a time; others go through llama.cpp's converter.
"""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ltune.data.tokens.tokenizer import Tokenizer
from ltune.errors import UserError, require
from ltune.run.loader import Run

_CONVERTER = "convert_hf_to_gguf.py"
# llama.cpp has its pre-tokenizers built in, by name. These are told apart by how they split digits.
_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PATTERN_NAMES = {
    _SPLIT_PATTERN.replace("DIGITS", r"\p{N}{1,3}"): "llama-bpe",
    _SPLIT_PATTERN.replace("DIGITS", r"\p{N}"): "qwen2",
}


def _tokenizer_kind(state: dict[str, Any]) -> str | None:
    """`sentencepiece`, llama.cpp's name for a byte-level pre-tokenizer, or None for anything else."""
    if state["model"]["type"] != "BPE":
        return None
    if state["model"].get("byte_fallback"):
        return "sentencepiece"
    first = state["pre_tokenizer"] or {"type": None}
    steps = first.get("pretokenizers", [first])
    if any(step.get("add_prefix_space") for step in steps):
        return None
    match [step["type"] for step in steps]:
        case ["ByteLevel"] if steps[0]["use_regex"]:
            return "gpt-2"
        case ["Digits", "ByteLevel"] if steps[0]["individual_digits"]:
            return "smollm"
        case ["Split", "ByteLevel"]:
            return _PATTERN_NAMES.get(steps[0]["pattern"].get("Regex"))
    return None


def _state(tokenizer: Tokenizer) -> dict[str, Any]:
    return json.loads(tokenizer.library.backend_tokenizer.to_str())


def _obstacle(config: PreTrainedConfig, tokenizer: Tokenizer) -> str | None:
    if (
        config.model_type not in ("llama", "mistral")
        or config.hidden_act != "silu"
        or getattr(config, "sliding_window", None)
    ):
        return f"this {config.model_type} model is not of the plain Llama architecture"
    if config.rope_parameters["rope_type"] not in ("default", "linear", "llama3"):
        return f"its rotary scaling is {config.rope_parameters['rope_type']}"
    if not tokenizer.library.is_fast or not _tokenizer_kind(_state(tokenizer)):
        return "its tokenizer is of a kind that ltune cannot describe to llama.cpp"
    return None


def check_convertible(config: PreTrainedConfig, tokenizer: Tokenizer, checkout: Path | None) -> None:
    if checkout:
        require(
            (checkout / _CONVERTER).is_file(),
            f"--llama_cpp: {checkout} has no {_CONVERTER}. Give a checkout of llama.cpp.",
        )
        return
    obstacle = _obstacle(config, tokenizer)
    require(
        not obstacle,
        f"ltune cannot write this GGUF file itself: {obstacle}. Clone https://github.com/ggml-org/llama.cpp, install "
        "its converter's requirements, and add --llama_cpp with the path of the checkout.",
    )
    require(importlib.util.find_spec("gguf"), "Writing GGUF needs the gguf package. Run `pip install gguf`.")


def _adds_bos(run: Run) -> bool:
    """llama.cpp puts BOS before a prompt if the file says so. It must do so only if training did."""
    opening = run.encoder.tokenizer.opening
    return bool(opening) and run.record.probe[:1] == opening


def _add_tokenizer(writer: Any, run: Run, size: int) -> None:
    from gguf import TokenType

    tokenizer, vocabulary = run.encoder.tokenizer, run.record.vocabulary
    library, state = tokenizer.library, _state(tokenizer)
    kind, names = _tokenizer_kind(state), {token: text for text, token in library.get_vocab().items()}
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in state["model"]["merges"]]

    def token_type(token: int) -> int:
        if added := library.added_tokens_decoder.get(token):
            return TokenType.CONTROL if added.special else TokenType.USER_DEFINED
        if token not in names:
            return TokenType.UNUSED
        is_byte = kind == "sentencepiece" and len(names[token]) == 6 and names[token].startswith("<0x")
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    tokens = [names.get(token, f"[unused{token}]") for token in range(size)]
    writer.add_token_list(tokens)
    writer.add_token_types([token_type(token) for token in range(size)])
    if kind == "sentencepiece":  # llama.cpp merges the pair whose result scores highest
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in tokens])
        writer.add_add_space_prefix(library.tokenize("a")[0].startswith("▁"))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(kind)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    for add, token in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), vocabulary.stop_ids, strict=False
    ):
        add(token)
    for add, known in (
        (writer.add_bos_token_id, library.bos_token_id),
        (writer.add_unk_token_id, library.unk_token_id),
        (writer.add_pad_token_id, vocabulary.pad_id),
    ):
        if known is not None:
            add(known)
    writer.add_add_bos_token(_adds_bos(run))
    if library.chat_template:
        writer.add_chat_template(library.get_chat_template())


def _add_architecture(writer: Any, config: PreTrainedConfig, head_size: int) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(head_size)
    base, scaling = config.rope_parameters["rope_theta"], config.rope_parameters["rope_type"]
    writer.add_rope_freq_base(base)
    if scaling != "default":  # llama.cpp divides each frequency by these
        unscaled = base ** -(torch.arange(0, head_size, 2) / head_size)
        writer.add_tensor("rope_freqs.weight", (unscaled / ROPE_INIT_FUNCTIONS[scaling](config)[0]).numpy())


def _interleave(tensor: Tensor, head_size: int) -> Tensor:
    """transformers rotates a head's first half with its second; llama.cpp rotates neighbours."""
    return tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _write_llama(merged: Path, output: Path, kind: str, run: Run) -> None:
    import gguf

    config = AutoConfig.from_pretrained(merged)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer = gguf.GGUFWriter(output, "llama", use_temp_file=True)
    writer.add_name(run.folder.path.name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_architecture(writer, config, head_size)
    _add_tokenizer(writer, run, config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    types = gguf.GGMLQuantizationType
    for path in sorted(merged.glob("*.safetensors")):
        with safe_open(path, "pt") as tensors:
            for key in tensors.offset_keys():
                tensor = tensors.get_tensor(key).float()
                tensor = _interleave(tensor, head_size) if ".q_proj." in key or ".k_proj." in key else tensor
                # q8_0 works in blocks of 32.
                stored = types.F32 if tensor.ndim == 1 else types.F16 if tensor.shape[-1] % 32 else types[kind.upper()]
                data = gguf.quants.quantize(tensor.numpy(), stored)
                writer.add_tensor(names.get_name(key, try_suffixes=(".weight", ".bias")), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(merged: Path, output: Path, kind: str, run: Run, checkout: Path | None) -> None:
    """`merged` is a scratch copy."""
    if checkout is None:
        _write_llama(merged, output, kind, run)
        return
    settings = merged / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_bytes()) | {"add_bos_token": _adds_bos(run)}))
    command = [sys.executable, str(checkout / _CONVERTER), str(merged), "--outfile", str(output), "--outtype", kind]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode or not output.exists():
        raise UserError("\n  ".join(["llama.cpp's converter failed:", *done.stderr.strip().splitlines()[-3:]]))
