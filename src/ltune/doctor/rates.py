"""How many operations training needs, and how many this device can do."""

import time
from collections.abc import Iterable
from statistics import median

import torch

from ltune.model.dimensions import Dimensions
from ltune.model.loading.experts import expert_stacks
from ltune.model.network import Network
from ltune.model.speed.forest import plant
from ltune.model.speed.products import onednn_is_faster, onednn_product, torch_product
from ltune.types import Step


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in large square matrix products, by the library that training would use."""
    product = onednn_product if onednn_is_faster(device, dtype) else torch_product
    size = 8192 if device.type == "cuda" else 2048
    matrix, times = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(9):
        started = time.perf_counter()
        float(product(matrix, matrix)[0, 0])
        times.append(time.perf_counter() - started)
    return 2 * size**3 / median(times)


def necessary_work(skeleton: Network, steps: Iterable[Step]) -> float:
    """Operations in these updates, with each shared prefix computed once and logits for trained tokens only."""
    model, stacks = skeleton.language_model, expert_stacks(skeleton.decoder)
    shape, embeddings = Dimensions.of(model.config), set(model.get_input_embeddings().parameters())
    visited = model.config.get_text_config().num_experts_per_tok / len(next(iter(stacks.values()))) if stacks else 1

    def operations(weight: torch.Tensor) -> int:
        """A product forward, one for the input's gradient, and one for the weight's if it trains."""
        return weight.numel() * (6 if weight.requires_grad else 4)

    per_token = sum(
        operations(weight) * (visited if ".experts." in name else 1)
        for name, weight in skeleton.decoder.named_parameters()
        if weight.ndim > 1 and weight not in embeddings
    )
    work = 0.0
    for step in steps:
        sequences = [sequence for example in step.examples for sequence in example]
        positions = plant([sequence.ids for sequence in sequences], True, min_shared=1).positions
        work += len(positions) * per_token + int((positions + 1).sum()) * 12 * shape.query_width * shape.layers
        work += sum(int(s.trained.sum()) for s in sequences) * operations(model.get_output_embeddings().weight)
    return work
