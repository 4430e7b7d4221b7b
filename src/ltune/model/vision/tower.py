"""From an image to its features, one image at a time, so that they never depend on a batch."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
import xxhash
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from ltune.config import Config
from ltune.errors import require
from ltune.hub import cache_folder, identify_adapter, identify_base
from ltune.images.processor import Processor
from ltune.model.gradient_checkpointing import recomputed
from ltune.model.hardware import hardware_of
from ltune.model.loading.towers import projector_names, tower_names
from ltune.model.vision.onednn import OneDnn
from ltune.model.vision.store import FeatureStore
from ltune.types import Image
from ltune.version import __version__


def _as_rows(parts: Any) -> Tensor:
    """A family gives one tensor, or one for each image."""
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in ([parts] if isinstance(parts, Tensor) else parts)])


def _is_tuned(module: nn.Module) -> bool:
    return isinstance(module, BaseTunerLayer) or any(p.requires_grad for p in module.parameters(recurse=False))


class Tower:
    """With its projectors. What is stored is the output of the last part that no training changes."""

    def __init__(self, model: PreTrainedModel, config: Config, dtype: torch.dtype) -> None:
        self._model, self._config, self._dtype = model, config, dtype
        self._processor = Processor(config, model.config)
        self._store = FeatureStore(cache_folder(config), config.data.image_store_gib)
        self._parts = [model.get_submodule(name) for name in tower_names(model, config.model)]
        self._projectors = [model.get_submodule(name) for name in projector_names(model)]
        projecting = {module for projector in self._projectors for module in projector.modules()}
        self.has_adapter = any(_is_tuned(m) for part in self._parts for m in part.modules() if m not in projecting)
        self.trains_projectors = any(map(_is_tuned, projecting))

    def features(self, image: Image, device: torch.device) -> Tensor:
        """[tokens, projectors, hidden size]. The first projector's stand in for embeddings. It runs under autocast."""
        if not image.source:
            shape = image.tokens, len(self._projectors), self._model.config.get_text_config().hidden_size
            return torch.randn(shape, generator=torch.Generator().manual_seed(int(image.ids[0]))).to(device)
        if self.has_adapter:  # kept for the backward pass, a few images would outweigh the language model
            features = recomputed(partial(self._whole, self._pixels(image, device)), False)
        else:
            compute = self._before_projectors if self.trains_projectors else self._frozen
            key = xxhash.xxh3_128_digest(f"{self.identity} {hardware_of(device).name} {image.key}".encode())
            stored = self._store.get(key, lambda: compute(self._pixels(image, device)), image.is_data)
            stored = {name: hardware_of(device).upload(tensor) for name, tensor in stored.items()}
            features = self._projected(stored) if self.trains_projectors else stored["features"]
        require(
            len(features) == image.tokens,
            f"The model's tower gives an image {len(features)} features, and its processor gives it {image.tokens} "
            "tokens. Check data.image_options, and that the processor's files are this model's.",
        )
        return features

    def in_every_pass(self) -> AbstractContextManager[Any]:
        """Inside, the embeddings depend on each weight that trains here, with a gradient of zero.

        A rank without images then reduces what the others do, in their order, and the optimizer steps alike on any
        number of ranks.
        """
        if not ((self.has_adapter or self.trains_projectors) and torch.is_grad_enabled()):
            return nullcontext()
        zero = sum(p.view(-1)[:0].sum() for part in self._parts for p in part.parameters() if p.requires_grad)
        return self._model.get_input_embeddings().register_forward_hook(lambda _, __, embedded: embedded + zero)

    @cached_property
    def identity(self) -> str:
        """Of all that decides what is stored for an image. Asking for it loads the processor."""
        config, model = self._config, self._config.model
        key = [
            *(__version__, identify_base(config), model.adapter and model.adapter.merge and identify_adapter(config)),
            *(model.config_name_or_path, model.from_scratch and config.seed_everything, self._processor.identity),
            *(self._dtype, next(self._parts[0].parameters()).dtype, self.trains_projectors),
        ]
        return json.dumps(key, default=str)

    def _pixels(self, image: Image, device: torch.device) -> dict[str, Tensor]:
        return {name: torch.as_tensor(value).to(device) for name, value in self._processor.pixels(image).items()}

    def _whole(self, pixels: dict[str, Tensor]) -> Tensor:
        output = self._model.base_model.get_image_features(**pixels, return_dict=True)
        levels = output.pooler_output, *getattr(output, "deepstack_features", ())
        return torch.stack([_as_rows(level) for level in levels], 1)

    @contextmanager
    def _inference(self, device: torch.device) -> Iterator[ExitStack]:
        speed = self._config.model.speed
        gains = hardware_of(device).gains_from_onednn(self._dtype)
        with (
            ExitStack() as stack,
            torch.no_grad(),
            OneDnn() if gains and speed.onednn and speed.fused_lora else nullcontext(),
        ):
            for part in self._parts:
                stack.callback(part.train, part.training)
                part.eval()
            yield stack

    def _frozen(self, pixels: dict[str, Tensor]) -> dict[str, Tensor]:
        with self._inference(pixels["pixel_values"].device):
            return {"features": self._whole(pixels).to(self._dtype)}

    def _before_projectors(self, pixels: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each projector's arguments, and the `order` in which the model takes their rows, which Qwen2.5-VL changes."""
        found: dict[str, Tensor] = {}

        def numbered(number: int, _: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
            found.update({f"{number}.{n}": argument.clone() for n, argument in enumerate(arguments)})
            rows = torch.arange(output[..., 0].numel(), device=output.device, dtype=torch.float32)
            return rows.view(*output.shape[:-1], 1)

        with self._inference(pixels["pixel_values"].device) as stack:
            for number, projector in enumerate(self._projectors):
                stack.enter_context(projector.register_forward_hook(partial(numbered, number)))
            order = self._whole(pixels)[:, 0, 0].long()
        return found | {"order": order}

    def _projected(self, stored: dict[str, Tensor]) -> Tensor:
        levels = (
            projector(*(stored[name] for name in sorted(stored) if name.startswith(f"{number}.")))
            for number, projector in enumerate(self._projectors)
        )
        return torch.stack([_as_rows(level) for level in levels], 1)[stored["order"]]
