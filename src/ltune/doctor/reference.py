"""What a check's run must come to: plain transformers and PEFT in float32 on the CPU, one row at a time."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from bitsandbytes import functional as kernels
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from transformers import Adafactor, AutoModelForCausalLM, PreTrainedModel

from ltune.config import ModelConfig, OptimizerConfig, QuantizationConfig
from ltune.doctor.findings import within
from ltune.doctor.random_inputs import TokenRows
from ltune.types import IGNORE

Loss = Callable[[nn.Module, dict[str, Any]], Tensor]
"""A row's, added up over its trained tokens."""
_ROUNDING = {"nf4": 0.11, "fp4": 0.14, "int8": 0.01}
"""Each format changes normally distributed weights by a little less than this. A wrong kernel changes them more."""


def relative_error(ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> float:
    first, second = (torch.cat([tensor.flatten().double() for tensor in group]) for group in (ours, theirs))
    return float((first - second).norm() / second.norm())


def _rounded(weight: Tensor, options: QuantizationConfig) -> Tensor:
    if options.type == "int8":
        return kernels.int8_vectorwise_dequant(*kernels.int8_vectorwise_quant(weight.half())[:2])
    packed, scales = kernels.quantize_4bit(weight, quant_type=options.type, compress_statistics=options.double_quant)
    return kernels.dequantize_4bit(packed, scales)


def load_float32(folder: str | Path) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager", use_kernels=False)


def load_plain(options: ModelConfig, adapter: str, device: torch.device) -> peft.PeftModel:
    """Where `options` quantize, its weights are what `device` rounds them to."""
    model = load_float32(options.name_or_path)
    for name, weight in model.named_parameters():
        if options.quantization and "_proj" in name and weight.ndim > 1:
            rounded = _rounded(weight.data.flatten(0, -2).to(device), options.quantization).cpu().view_as(weight)
            within(_ROUNDING[options.quantization.type], relative_error([rounded], [weight.data]), "a quantized weight")
            weight.data = rounded
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device="cpu")


class _Lion:
    def __init__(self, weights: list[nn.Parameter], lr: float, betas: tuple[float, float]) -> None:
        self._averages, self._lr, self._betas = {weight: torch.zeros_like(weight) for weight in weights}, lr, betas

    def step(self) -> None:
        for weight, average in self._averages.items():
            assert weight.grad is not None
            weight.data -= self._lr * weight.grad.lerp(average, self._betas[0]).sign()
            average.lerp_(weight.grad, 1 - self._betas[1])


def next_token_loss(model: nn.Module, row: dict[str, Any]) -> Tensor:
    return model(**{name: torch.tensor([row[name]]) for name in ("input_ids", "labels")}, num_items_in_batch=1).loss


def train_plainly(
    model: peft.PeftModel, updates: Iterable[TokenRows], loss: Loss, options: OptimizerConfig, clip: float, clip_by: str
) -> None:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    makers: dict[str, Any] = {
        "sgd": torch.optim.SGD,
        "adafactor": partial(Adafactor, scale_parameter=False, relative_step=False),
        "lion_8bit": partial(_Lion, betas=options.betas),
    }
    optimizer = makers.get(options.name, torch.optim.Adam)(weights, lr=options.lr)
    for rows in updates:
        model.zero_grad()
        tokens = sum(label != IGNORE for row in rows for label in row["labels"])
        for row in rows:
            (loss(model, row) / tokens).backward()
        if clip:
            (clip_grad_norm_ if clip_by == "norm" else clip_grad_value_)(weights, clip)
        optimizer.step()
