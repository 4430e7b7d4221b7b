"""Which weights are quantized, and quantizing each as it is read, so that the model never exists at full size."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from ltune.config import ModelConfig
from ltune.hub import load_architecture
from ltune.model.loading import experts
from ltune.model.loading.prequantized import effective_quantization, kept_as_stored
from ltune.model.loading.towers import tower_names

_METHOD = "ltune_4bit"


def _skipped(skeleton: PreTrainedModel, options: ModelConfig) -> list[str]:
    stored = kept_as_stored(options, load_architecture(options)) or {}
    # Gemma 3n clamps its AltUp weights in place.
    whole = tower_names(skeleton, options) + [n for n, m in skeleton.named_modules() if "AltUp" in type(m).__name__]
    skipped = stored.get("llm_int8_skip_modules") or [*get_keys_to_not_convert(skeleton), *map(re.escape, whole)]
    return [*skipped, *skeleton._keep_in_fp32_modules, *skeleton._keep_in_fp32_modules_strict]


def quantized_weights(skeleton: PreTrainedModel, options: ModelConfig) -> list[Tensor]:
    """Those of the skeleton's weights that will be quantized in the real model."""
    if not (quantization := effective_quantization(options)):
        return []
    skipped, head = _skipped(skeleton, options), set(skeleton.get_output_embeddings().modules())
    linear = [
        layer.weight
        for name, layer in skeleton.named_modules()
        if (type(layer) is nn.Linear or isinstance(layer, Conv1D))
        and layer not in head
        and "lora_" not in name
        and should_convert_module(name.removesuffix(".base_layer"), skipped)
    ]
    return [*linear, *experts.expert_stacks(skeleton).values()] if quantization.packs_experts else linear


def quantization_warnings(skeleton: PreTrainedModel, options: ModelConfig) -> list[str]:
    """Where the model will not be stored as `model.quantization` leads one to expect."""
    requested, used, warnings = options.quantization, effective_quantization(options), []
    if not (requested and used):
        return []
    if requested.type != used.type or requested.double_quant > used.double_quant:
        kind = f"{used.type} without double_quant" if requested.type == used.type else used.type
        warnings.append(f"{options.name_or_path} is quantized already, in {kind}. That replaces model.quantization.")
    if not used.packs_experts and (count := sum(p.numel() for p in experts.expert_stacks(skeleton).values())):
        warnings.append(
            f"The {count:,} weights of this model's experts take their full size in memory. To be quantized, they need "
            "an unquantized checkpoint, nf4 or fp4, and model.quantization.experts."
        )
    return warnings


def bnb_config(
    skeleton: PreTrainedModel, options: ModelConfig, dtype: torch.dtype, quantize_on: torch.device
) -> BitsAndBytesConfig:
    """`dtype` is that of the matmuls. 4-bit weights are quantized on `quantize_on`."""
    quantization, skipped = options.quantization, _skipped(skeleton, options)
    assert quantization
    if quantization.type == "int8":
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0, llm_int8_skip_modules=skipped)
    return _Settings(
        quantization.packs_experts,
        str(quantize_on),
        load_in_4bit=True,
        bnb_4bit_quant_type=quantization.type,
        bnb_4bit_use_double_quant=quantization.double_quant,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=skipped,
    )


@register_quantization_config(_METHOD)
class _Settings(BitsAndBytesConfig):
    def __init__(self, packs_experts: bool = False, quantize_on: str = "cpu", **options: Any) -> None:
        super().__init__(**options)
        self.quant_method, self.packs_experts, self.quantize_on = _METHOD, packs_experts, quantize_on


@register_quantizer(_METHOD)
class _Quantizer(Bnb4BitHfQuantizer):
    def is_packed_stack(self, model: PreTrainedModel, name: str) -> bool:
        return self.quantization_config.packs_experts and experts.is_stack(name, model.get_parameter_or_buffer(name))

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        return self.is_packed_stack(model, param_name) or super().param_needs_quantization(model, param_name, **kwargs)

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self, super().get_quantize_ops())


class _Quantize(ConversionOps):
    def __init__(self, quantizer: _Quantizer, linear: ConversionOps) -> None:
        self._quantizer, self._linear = quantizer, linear

    def convert(self, input_dict: dict[str, Any], model: PreTrainedModel, **kwargs: Any) -> dict[str, Tensor]:
        settings = self._quantizer.quantization_config
        results: dict[str, Tensor] = {}
        for name, value in input_dict.items():
            weight = value[0] if isinstance(value, list) else value
            device, weight = weight.device, weight.to(settings.quantize_on)
            if self._quantizer.is_packed_stack(model, name):
                path, _, leaf = name.rpartition(".")
                owner, kind = model.get_submodule(path), settings.bnb_4bit_quant_type
                if weight.shape != getattr(owner, leaf).shape:
                    raise ValueError(f"{name} does not have the shape that the config gives it")
                packed = experts.pack(owner, leaf, weight, kind, settings.bnb_4bit_use_double_quant)
                results[name] = nn.Parameter(packed.to(device), requires_grad=False)
            else:
                (packed,) = self._linear.convert({name: weight}, model=model, full_layer_name=name).values()
                results[name] = packed if packed.device == device else packed.to(device)
        return results
