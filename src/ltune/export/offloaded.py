"""A model whose weights stay on disk, and are read a layer at a time.

transformers finds each weight, and saves again those that it converts as it loads. accelerate's hooks would then read a
weight only for its own module's call, and some models use it in another's.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn
from transformers import PreTrainedModel

from ltune.model.gradient_checkpointing import decoder_layers
from ltune.model.loading.towers import decoder_name


def layers_of(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The decoder's, by name. BERT marks its embeddings as one."""
    marked = decoder_layers(model, model.get_submodule(decoder_name(model)))
    layers = [layer for layer in marked if model.get_input_embeddings() not in layer.modules()]
    return {name: module for name, module in model.named_modules() if module in layers}


class OffloadedModel:
    def __init__(self, model: PreTrainedModel, missing_keys: Iterable[str]) -> None:
        self.model, self.missing_keys = model, sorted(missing_keys)
        self._stored = {module: module._hf_hook.weights_map for module in filter(has_offloaded_params, model.modules())}
        remove_hook_from_module(model, recurse=True)

    def weight(self, name: str) -> Tensor:
        path, _, leaf = name.rpartition(".")
        return self._stored[self.model.get_submodule(path)][leaf]

    def _read(self, modules: Iterable[nn.Module], device: torch.device) -> None:
        for module in modules:
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))
            for name, parameter in list(module.named_parameters(recurse=False)):
                weight = self._stored[module][name] if parameter.is_meta else parameter
                setattr(module, name, nn.Parameter(weight.to(device, parameter.dtype), requires_grad=False))

    @staticmethod
    def _forget(modules: Iterable[nn.Module]) -> None:
        for module in modules:
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(parameter.to("meta"), requires_grad=False))

    @torch.no_grad()
    def logits(self, ids: Tensor) -> Tensor:
        """On the device of `ids`, which holds one layer at a time, and what is outside the layers."""
        layers = layers_of(self.model).values()
        self._read({*self.model.modules()} - {module for layer in layers for module in layer.modules()}, ids.device)
        for layer in layers:
            layer.register_forward_pre_hook(lambda layer, _: self._read(layer.modules(), ids.device))
            layer.register_forward_hook(lambda layer, *_: self._forget(layer.modules()))
        return self.model(ids, use_cache=False).logits


@contextmanager
def offloaded(auto_class: Any, name: str | Path, scratch: Path, **options: Any) -> Iterator[OffloadedModel]:
    """`options` go to `from_pretrained`. Converted weights, such as a mixture's experts, are kept in `scratch`."""
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)  # it warns that the weights are on disk
    with TemporaryDirectory(prefix=".offloaded-", dir=scratch, ignore_cleanup_errors=True) as folder:
        model, report = auto_class.from_pretrained(
            name, device_map={"": "disk"}, offload_folder=folder, output_loading_info=True, use_kernels=False, **options
        )
        yield OffloadedModel(model, report["missing_keys"])
