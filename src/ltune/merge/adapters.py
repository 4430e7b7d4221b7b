"""One adapter from several. PEFT does the arithmetic, a layer at a time, on a stand-in that has no weights."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor, nn

from ltune.display import progress_bar
from ltune.errors import require
from ltune.model.hardware import default_device
from ltune.model.weights import as_tensors
from ltune.run.merged import Recipe
from ltune.run.run import Run

PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_JOINED = "joined"


class Layer(NamedTuple):
    path: str
    is_embedding: bool

    def key(self, factor: str) -> str:
        return f"{self.path}.lora_embedding_{factor}" if self.is_embedding else f"{self.path}.lora_{factor}.weight"


class Adapter(NamedTuple):
    config: Any
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, run: Run) -> "Adapter":
        name = run.folder.path
        require(run.written.model.lora, f"{name} trained every weight, so it has no adapter to merge.")
        require(not run.checkpoint, f"{name} is not finished. Resume it first, with --ckpt_path last.")
        config, tensors = peft.LoraConfig.from_pretrained(str(run.result)), as_tensors(run.snapshot.tensors or {})
        obstacles = {
            "is a DoRA adapter": config.use_dora,
            "adapts a mixture's stacked experts": config.target_parameters,
            "has a rank or an alpha for each layer": config.rank_pattern or config.alpha_pattern,
            "has biases in its factors": config.lora_bias,
            f"was initialized by {config.init_lora_weights}": config.init_lora_weights not in (True, False, "gaussian"),
            "adapts a convolution": any(t.ndim != 2 for key, t in tensors.items() if _FACTOR.fullmatch(key)),
        }
        for obstacle, is_there in obstacles.items():
            require(not is_there, f"{name} {obstacle}, and only plain LoRA adapters can be merged.")
        return cls(config, tensors)

    @property
    def layers(self) -> list[Layer]:
        return [Layer(found[1], bool(found[3])) for found in map(_FACTOR.fullmatch, self.tensors) if found]

    @property
    def whole(self) -> dict[str, Tensor]:
        """What it trains beside the factors: saved modules, biases, and the rows of new tokens."""
        return {key: tensor for key, tensor in self.tensors.items() if not _FACTOR.fullmatch(key)}


def joined_rank(adapters: list[Adapter], recipe: Recipe) -> int:
    ranks = [adapter.config.r for adapter in adapters]
    if recipe.method == "cat":
        return sum(ranks)
    remedy = "svd" if recipe.method == "linear" else f"{recipe.method}_svd"
    require(
        recipe.is_by_svd or len(set(ranks)) == 1,
        f"--method {recipe.method} needs equal ranks, and these are {', '.join(map(str, ranks))}. Use cat or {remedy}.",
    )
    return recipe.rank or max(ranks)


def _stand_in(layer: Layer, inputs: int, outputs: int) -> nn.Module:
    module = (nn.Embedding if layer.is_embedding else nn.Linear)(inputs, outputs, device="meta")
    nothing = torch.zeros((), device=default_device())
    for name, parameter in list(module.named_parameters()):
        setattr(module, name, nn.Parameter(nothing.expand(parameter.shape), requires_grad=False))
    return nn.ModuleDict({"layer": module})


def _factor(model: Any, layer: Layer, name: str, factor: str) -> Tensor:
    found = getattr(model.layer, f"lora_embedding_{factor}" if layer.is_embedding else f"lora_{factor}")[name]
    return found.data if layer.is_embedding else found.weight.data


def _joined_layer(layer: Layer, adapters: list[Adapter], recipe: Recipe, rank: int) -> dict[str, Tensor]:
    """An adapter that lacks the layer takes part with zeros. So does any of the `rank` that exceeds the layer's."""
    first = next(adapter.tensors for adapter in adapters if layer.key("A") in adapter.tensors)
    inputs, outputs, model = first[layer.key("A")].shape[1], len(first[layer.key("B")]), None
    for name, adapter in enumerate(adapters):
        shape = {key: getattr(adapter.config, key) for key in ("r", "lora_alpha", "use_rslora")}
        config = peft.LoraConfig(target_modules=["layer"], **shape)
        if model is None:
            model = peft.get_peft_model(_stand_in(layer, inputs, outputs), config, str(name))
        else:
            model.add_adapter(str(name), config)
        for factor in "AB":
            _factor(model, layer, str(name), factor).copy_(adapter.tensors.get(layer.key(factor), torch.zeros(())))
    assert model
    options = {"density": recipe.density, "svd_rank": rank, "svd_full_matrices": False}
    model.add_weighted_adapter(list(model.peft_config), recipe.weights, _JOINED, recipe.method, **options)
    a, b = (_factor(model, layer, _JOINED, factor).cpu() for factor in "AB")
    lacking = rank - len(a)
    return {
        layer.key("A"): nn.functional.pad(a, (0, 0, 0, lacking)),
        layer.key("B"): nn.functional.pad(b, (0, lacking)),
    }


def joined_factors(adapters: list[Adapter], recipe: Recipe) -> dict[str, Tensor]:
    """Their scale is 1."""
    layers, rank = (
        list(dict.fromkeys(layer for each in adapters for layer in each.layers)),
        joined_rank(adapters, recipe),
    )
    factors: dict[str, Tensor] = {}
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)  # DARE drops values at random
        for layer in progress_bar("Merging", len(layers), "layer", iterable=layers, leave=False, delay=2):
            factors |= _joined_layer(layer, adapters, recipe, rank)
    return factors


def joined_whole(adapters: list[Adapter], weights: list[float], untrained: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """PEFT has no method for these, so each moves by the weighted sum of the runs' changes to it."""
    starts = {key: untrained[key].float().cpu() for key in adapters[0].whole}
    return {
        key: start + sum(weight * (each.tensors[key] - start) for each, weight in zip(adapters, weights, strict=True))
        for key, start in starts.items()
    }
