"""How many operations training needs, and how many this device can do."""

import time
from collections.abc import Iterable
from statistics import median

import torch

from ltune.model.hardware import Hardware
from ltune.model.kernels.forest import build_forest
from ltune.model.kernels.matmuls import onednn_matmul, torch_matmul
from ltune.model.loading.experts import expert_stacks
from ltune.model.network import Network
from ltune.model.planning.dimensions import Dimensions
from ltune.types import Step


def matmul_flops(hardware: Hardware, dtype: torch.dtype) -> float:
    """Operations a second in large square matmuls, by the library that training would use."""
    matmul = onednn_matmul if hardware.gains_from_onednn(dtype) else torch_matmul
    size = 8192 if hardware.has_own_memory else 2048
    matrix, times = torch.randn(size, size, device=hardware.device, dtype=dtype), []
    for _ in range(9):
        started = time.perf_counter()
        float(matmul(matrix, matrix)[0, 0])
        times.append(time.perf_counter() - started)
    return 2 * size**3 / median(times)


def necessary_work(skeleton: Network, steps: Iterable[Step]) -> float:
    """Operations in these updates, with each shared prefix computed once and logits for trained tokens only."""
    model, stacks = skeleton.language_model, expert_stacks(skeleton.decoder)
    shape, embeddings = Dimensions.of(model.config), set(model.get_input_embeddings().parameters())
    visited = model.config.get_text_config().num_experts_per_tok / len(next(iter(stacks.values()))) if stacks else 1

    def operations(weight: torch.Tensor) -> int:
        """A matmul forward, one for the input's gradient, and one for the weight's if it trains."""
        return weight.numel() * (6 if weight.requires_grad else 4)

    per_token = sum(
        operations(weight) * (visited if ".experts." in name else 1)
        for name, weight in skeleton.decoder.named_parameters()
        if weight.ndim > 1 and weight not in embeddings
    )
    work = 0.0
    for step in steps:
        sequences = [sequence for example in step.examples for sequence in example]
        positions = build_forest([sequence.ids for sequence in sequences], True, min_shared=1).positions
        work += len(positions) * per_token + int((positions + 1).sum()) * 12 * shape.query_width * shape.layers
        work += sum(int(s.trained.sum()) for s in sequences) * operations(model.get_output_embeddings().weight)
    return work
