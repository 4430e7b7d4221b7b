"""The base model: its weights, quantized or not, with room for every token of the tokenizer."""

import importlib.util
import os
import tempfile
from dataclasses import replace
from typing import Any, NoReturn

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.integrations import hub_kernels
from transformers.pytorch_utils import Conv1D

from ltune.config import ModelConfig
from ltune.errors import UserError, require
from ltune.hub import fetching, find_file, hub_options, load_architecture
from ltune.model.hardware import Hardware
from ltune.model.host_memory import returning_large_blocks
from ltune.model.loading import prequantized
from ltune.model.loading.adapter import adapter_keys, load_adapter
from ltune.model.loading.cpu_quantizing import quantizing_by_counting
from ltune.model.loading.generation import saveable
from ltune.model.loading.quantized import QUANTIZED, cast_unquantized, replace_bnb_layers
from ltune.model.loading.quantizer import bnb_config
from ltune.model.loading.towers import auto_class, decoder_name, is_wrapper
from ltune.types import Vocabulary

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")


def _refuse_hub_kernel(repository: str, **_: Any) -> NoReturn:
    raise UserError(
        f"This model would download and run the kernel {repository}, and ltune runs none from the Hub. "
        "Set model.attention to auto, or use another model."
    )


# transformers' own switch misses the kernels that a model fetches for itself, as RWKV and gpt-oss's attention do.
if os.environ.get("USE_HUB_KERNELS") == "NO":
    hub_kernels.get_kernel_hub = _refuse_hub_kernel


def _architecture(options: ModelConfig, vocabulary: Vocabulary) -> PreTrainedConfig:
    architecture = load_architecture(options)
    text = architecture.get_text_config()
    if options.from_scratch:
        text.vocab_size, text.eos_token_id = vocabulary.size, vocabulary.stop_ids[0]
        text.bos_token_id, text.pad_token_id = vocabulary.bos_id, None
    architecture._experts_implementation = None  # a config may name a kernel from the Hub
    if getattr(text, "output_router_logits", False):
        text.output_router_logits = False  # the router's auxiliary loss would depend on the micro-batch
    return architecture


def _attention(options: ModelConfig, architecture: PreTrainedConfig) -> str | None:
    soft_capped = getattr(architecture.get_text_config(), "attn_logit_softcapping", None)
    require(
        not (soft_capped and options.attention == "sdpa"),
        "model.attention: sdpa cannot soft-cap as this model does. Use auto.",
        "model.attention",
    )
    if options.attention == "auto":
        return "eager" if soft_capped else None
    return options.attention


def check_attention(options: ModelConfig, hardware: Hardware, dtype: torch.dtype) -> None:
    if options.attention != "flash_attention_2":
        return
    require(
        importlib.util.find_spec("flash_attn"),
        "model.attention: flash_attention_2 is not installed. Run `pip install flash-attn --no-build-isolation`, "
        "or use auto.",
        "model.attention",
    )
    require(
        hardware.has_flash_attention(dtype),
        "model.attention: flash_attention_2 needs half precision, and a GPU from Ampere on. Use auto.",
        "model.attention",
    )


def _from_config(options: ModelConfig, vocabulary: Vocabulary, **arguments: Any) -> PreTrainedModel:
    architecture = _architecture(options, vocabulary)
    if not options.from_scratch:
        prequantized.check_stored(options, architecture)
    prequantized.forget_quantization(architecture)
    reference = getattr(architecture, "auto_map", {}).get("AutoModelForCausalLM")
    if options.trust_remote_code and reference:
        # Once transformers has fetched and registered the class, it would hand this argument to the class itself.
        known = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(architecture), None)
        if known is None or known.__module__.startswith("transformers."):
            is_elsewhere = "--" in reference  # other/repository--module.Class
            arguments["code_revision"] = options.code_revision or (None if is_elsewhere else options.revision)
    attention = _attention(options, architecture)
    with fetching("model.name_or_path", options.name_or_path):
        return auto_class(options, architecture).from_config(
            architecture, trust_remote_code=options.trust_remote_code, **{"attn_implementation": attention, **arguments}
        )


def _shapes(options: ModelConfig, vocabulary: Vocabulary) -> PreTrainedModel:
    with torch.device("meta"):
        return _from_config(options, vocabulary, attn_implementation="eager", dtype=torch.float32)


def load_skeleton(options: ModelConfig, vocabulary: Vocabulary) -> PreTrainedModel:
    """The model's shapes on the meta device. It takes no memory and reads no weights."""
    model = _shapes(options, vocabulary)
    _attention(options, model.config)
    with torch.device("meta"):
        _grow_embeddings(model, vocabulary.size)
    return model


def resolve_load_as(options: ModelConfig, vocabulary: Vocabulary) -> ModelConfig:
    """A model is loaded as published, unless the adapter to start from has the keys of its language model alone."""
    if options.load_as != "auto":
        return options
    whole = replace(options, load_as="published")
    if not (options.adapter and is_wrapper(load_architecture(options))):
        return whole
    prefix = f"base_model.model.{decoder_name(_shapes(whole, vocabulary))}."
    has_whole_keys = any(key.startswith(prefix) for key in adapter_keys(options))
    return whole if has_whole_keys else replace(options, load_as="causal_lm")


def _grow_embeddings(model: PreTrainedModel, size: int) -> None:
    """New rows start as the mean of the old ones, so they leave the predictions nearly as they were."""
    known = model.get_input_embeddings().weight.shape[0]
    if size > known:
        model.resize_token_embeddings(size, mean_resizing=False)
        with torch.no_grad():
            for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
                layer.weight[known:] = layer.weight[:known].mean(0)


def _pretrained(options: ModelConfig, vocabulary: Vocabulary, **arguments: Any) -> PreTrainedModel:
    architecture = _architecture(options, vocabulary)
    prequantized.request_dequantizing(architecture)
    # If the Hub does not answer, this says so. transformers would report that the model has no weights.
    any(find_file(options.name_or_path, name, options.revision, options.cache_dir) for name in _WEIGHT_FILES)
    with fetching("model.name_or_path", options.name_or_path), returning_large_blocks(), quantizing_by_counting():
        model, report = auto_class(options, architecture).from_pretrained(
            options.name_or_path,
            config=architecture,
            attn_implementation=_attention(options, architecture),
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **hub_options(options),
            **arguments,
        )
    lacking = sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
    require(
        not lacking,
        f"model.name_or_path: {options.name_or_path} has no fitting weights for {', '.join(lacking[:3])}, "
        "which would stay random. Check that it is a causal language model, and that model.config_name_or_path "
        "matches it.",
        "model.name_or_path",
    )
    if model.can_generate():
        model.generation_config = saveable(model.generation_config)
    if prequantized.stored_quantization(load_architecture(options)):
        cast_unquantized(model, arguments["dtype"])
    return model


def _save_dequantized(options: ModelConfig, vocabulary: Vocabulary, dtype: torch.dtype, folder: str) -> None:
    model, plain = _pretrained(options, vocabulary, dtype=dtype, device_map={"": "cpu"}), _shapes(options, vocabulary)
    replace_bnb_layers(model, dtype, dtype)
    weights = model.state_dict()
    for name, layer in model.named_modules():
        if isinstance(layer, QUANTIZED):
            dense = layer.dequantize(layer.weight).to(dtype)
            weights[f"{name}.weight"] = dense.T.contiguous() if isinstance(plain.get_submodule(name), Conv1D) else dense
    plain.generation_config = model.generation_config
    plain.save_pretrained(folder, state_dict={name: weights[name] for name in plain.state_dict()})


def _save_merged(options: ModelConfig, vocabulary: Vocabulary, dtype: torch.dtype, folder: str) -> None:
    """Merge before quantizing: added to weights that are already on the 4-bit grid, an adapter is rounded away."""
    model = _pretrained(options, vocabulary, dtype=dtype)
    _grow_embeddings(model, vocabulary.size)
    load_adapter(model, options).merge_and_unload().save_pretrained(folder)


def load_base(
    options: ModelConfig, vocabulary: Vocabulary, device: torch.device, dtype: torch.dtype, quantize_on: torch.device
) -> PreTrainedModel:
    """The model that training starts from. An adapter with `merge: true` is already merged into it.

    `quantize_on` is where weights are quantized on their way to `device`.
    """
    if options.from_scratch:
        return _from_config(options, vocabulary, dtype=dtype).to(device)
    architecture = load_architecture(options)
    as_stored = prequantized.kept_as_stored(options, architecture)
    dequantizes = prequantized.stored_quantization(architecture) and not as_stored
    if dequantizes or (options.adapter and options.adapter.merge):
        # transformers quantizes only what it reads from disk, so the changed weights go there first.
        with tempfile.TemporaryDirectory(prefix="ltune-", ignore_cleanup_errors=True) as folder:
            (_save_dequantized if dequantizes else _save_merged)(options, vocabulary, dtype, folder)
            adapter = options.adapter if dequantizes else None
            changed = replace(options, name_or_path=folder, config_name_or_path=None, adapter=adapter)
            return load_base(changed, vocabulary, device, dtype, quantize_on)
    arguments: dict[str, Any] = {"dtype": dtype, "device_map": {"": device}}
    quantization, matmul_dtype = options.quantization, dtype
    if quantization and quantization.compute_dtype != "auto":
        matmul_dtype = getattr(torch, quantization.compute_dtype)
    if quantization and not as_stored:
        arguments["quantization_config"] = bnb_config(_shapes(options, vocabulary), options, matmul_dtype, quantize_on)
    model = _pretrained(options, vocabulary, **arguments)
    _grow_embeddings(model, vocabulary.size)
    replace_bnb_layers(model, dtype, matmul_dtype)
    return model
