"""Checkpoints that were published quantized.

bitsandbytes' own are trained as they are. Those that transformers can turn back into plain weights are treated as such.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from huggingface_hub.repocard import metadata_load
from transformers import PreTrainedConfig
from yaml import YAMLError

from ltune.config import ModelConfig, QuantizationConfig
from ltune.errors import UserError
from ltune.hub import find_file, load_architecture

_BITSANDBYTES = "bitsandbytes"
_DEQUANTIZABLE = ("fp8", "mxfp4")


def stored_quantization(architecture: PreTrainedConfig) -> dict[str, Any] | None:
    """The checkpoint's `quantization_config`. Early ones of bitsandbytes do not name their method."""
    found = (getattr(part, "quantization_config", None) for part in (architecture, architecture.get_text_config()))
    stored = next(filter(None, found), None)
    if stored and (stored.get("load_in_4bit") or stored.get("load_in_8bit")):
        return {"quant_method": _BITSANDBYTES} | stored
    return stored


def forget_quantization(architecture: PreTrainedConfig) -> None:
    for part in (architecture, architecture.get_text_config()):
        vars(part).pop("quantization_config", None)


def request_dequantizing(architecture: PreTrainedConfig) -> None:
    stored = stored_quantization(architecture)
    if stored and stored["quant_method"] in _DEQUANTIZABLE:
        architecture.quantization_config = stored | {"dequantize": True}


def _made_from(options: ModelConfig) -> str:
    with suppress(UserError, ValueError, YAMLError):  # the refusal stands without the name
        card = find_file(options.name_or_path, "README.md", options.revision, options.cache_dir)
        if base := card and (metadata_load(card) or {}).get("base_model"):
            return f"{base[0] if isinstance(base, list) else base}, which it was made from"
    return "the unquantized model that it was made from"


def check_stored(options: ModelConfig, architecture: PreTrainedConfig) -> None:
    stored = stored_quantization(architecture)
    if stored and (method := stored.get("quant_method")) not in (_BITSANDBYTES, *_DEQUANTIZABLE):
        raise UserError(
            f"model.name_or_path: {options.name_or_path} is quantized with {method or 'an unknown method'}, which "
            f"ltune cannot train. Use {_made_from(options)}: ltune quantizes that itself, with bitsandbytes.",
            "model.name_or_path",
        )


def kept_as_stored(options: ModelConfig, architecture: PreTrainedConfig) -> dict[str, Any] | None:
    """The checkpoint's `quantization_config`, if training is to run on its very weights."""
    stored, merges = stored_quantization(architecture), options.adapter and options.adapter.merge
    is_bitsandbytes = stored and stored.get("quant_method") == _BITSANDBYTES
    return stored if is_bitsandbytes and options.quantization and not merges else None


def effective_quantization(options: ModelConfig) -> QuantizationConfig | None:
    """`model.quantization`, or the checkpoint's own format: quantizing it a second time would only lose more."""
    if not options.quantization or not (stored := kept_as_stored(options, load_architecture(options))):
        return options.quantization
    kind: Any = "int8" if stored.get("load_in_8bit") else stored.get("bnb_4bit_quant_type", "fp4")
    double_quant = kind != "int8" and stored.get("bnb_4bit_use_double_quant", False)
    return replace(options.quantization, type=kind, double_quant=double_quant, experts=False)
