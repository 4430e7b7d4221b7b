"""Several adapters in memory at once, with one copy of the base model's matrices."""

from copy import deepcopy
from typing import Any

import torch
from transformers import PreTrainedModel

from ltune.config import ModelConfig
from ltune.model.loading.adapter import changes_the_base
from ltune.model.loading.base import load_base
from ltune.types import Vocabulary


def _copy_sharing_weights(model: PreTrainedModel) -> PreTrainedModel:
    """Biases are copied, since an adapter may have trained them."""
    states = [state for layer in model.modules() if (state := getattr(layer, "quant_state", None))]
    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    return deepcopy(model, {id(shared): shared for shared in (*matrices, *states)})


class SharedBases:
    def __init__(self) -> None:
        self._loaded: dict[tuple[Any, ...], PreTrainedModel] = {}

    def load(
        self,
        options: ModelConfig,
        vocabulary: Vocabulary,
        device: torch.device,
        dtype: torch.dtype,
        quantize_on: torch.device,
    ) -> PreTrainedModel:
        """As `load_base`, for models that train no more."""
        if changes_the_base(options):
            return load_base(options, vocabulary, device, dtype, quantize_on)
        merged = options.adapter if options.adapter and options.adapter.merge else None
        key = (
            *(options.name_or_path, options.revision, options.config_name_or_path, options.code_revision),
            *(options.load_as, options.attention, repr(options.quantization), repr(merged)),
            *(vocabulary.size, device, dtype),
        )
        if key not in self._loaded:
            self._loaded[key] = load_base(options, vocabulary, device, dtype, quantize_on)
        return _copy_sharing_weights(self._loaded[key])
