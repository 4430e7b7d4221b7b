"""A run's peak memory on one device, from the model's config and the data's lengths."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import psutil
import torch

from ltune.hub import load_architecture
from ltune.model import batches, memory
from ltune.model.device import choose_dtype
from ltune.model.loading.prequantized import kept_as_stored
from ltune.model.loading.quantizer import quantization_warnings
from ltune.model.module import Module
from ltune.model.planning.footprint import fit_memory, footprint
from ltune.model.planning.selfcheck import wanted_speed_ups
from ltune.model.speed.forest import plant
from ltune.types import Step, Vocabulary

_SAMPLED_STEPS = 50
_CUDA_CONTEXT = 2**29


class Estimate(NamedTuple):
    parts: dict[str, int]
    """Bytes of `weights`, `optimizer` (with gradients), `activations` and `runtime` (the libraries themselves).

    On a CPU, `loading` is what the peak is higher by while the model loads.
    """
    available: int
    setting: str
    longest_row: int
    """That would fit, with all the checkpointing that the config allows, whatever the model's context is."""
    warnings: list[str]

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def __str__(self) -> str:
        parts = " + ".join(f"{name} {size / 2**30:.2f}" for name, size in self.parts.items() if size)
        return (
            f"Memory      about {self.total / 2**30:.2f} GiB of {self.available / 2**30:.1f} available = {parts}\n"
            f"            {self.setting}\n"
            f"            Rows of up to {self.longest_row:,} tokens would fit."
        )


def estimate(
    module: Module,
    vocabulary: Vocabulary,
    steps: Iterable[Step],
    longest: int,
    device: torch.device,
    precision: str | int | None = None,
    ranks: int = 1,
    sharded: bool = False,
    gpu_bytes: int | None = None,
) -> Estimate:
    """It takes the speed-ups that are not turned off to pass their check.

    `gpu_bytes` stands in for a GPU that is not here.
    """
    config, objective = module.config, module.terms.objective
    if gpu_bytes:
        device = torch.device("cuda")
        precision = precision or ("bf16-mixed" if config.model.dtype == "auto" else None)
    dtype = choose_dtype(config.model.dtype, precision, device)
    runtime = _CUDA_CONTEXT if device.type == "cuda" else psutil.Process().memory_info().rss
    available = gpu_bytes or runtime + memory.free_memory(device) // (ranks if device.type == "cpu" else 1)

    skeleton = module.skeleton(vocabulary, dtype)
    speed_ups = frozenset(wanted_speed_ups(skeleton, config.model, device))
    flatten, share = "flatten" in speed_ups, {"flatten", "share_prefixes"} <= speed_ups
    needs = footprint(
        skeleton, config, speed_ups, device, ranks, sharded, skeleton.trains_token_rows, objective.uses_reference
    )
    free = available - runtime - needs.weights
    budget, checkpointing = fit_memory(config, needs, free, longest, device)
    sample = list(islice(steps, _SAMPLED_STEPS + 1))
    tokens = longest if len(sample) > _SAMPLED_STEPS else 0
    for step in sample:
        for batch in batches.split(batches.deal(step.examples, ranks)[0], budget, flatten, share, objective.coupled):
            rows = [sequence.ids for sequence in batch]
            tokens = max(tokens, len(plant(rows, share).ids) if flatten else len(rows) * max(map(len, rows)))

    parts = {
        "weights": needs.weights,
        "optimizer": needs.optimizer,
        "activations": needs.activations(tokens, checkpointing),
        "runtime": runtime,
    }
    warnings = []
    if sum(parts.values()) > available:
        warnings.append(
            "This may not fit. Lower data.cutoff_len, quantize the model, or shard it with trainer.strategy: fsdp."
        )
    if device.type == "cpu" and not config.model.from_scratch:
        # While the model loads, its file is mapped and counts as resident, though the system can drop it.
        architecture = load_architecture(config.model)
        stored = architecture.dtype or torch.float32
        if (stored != dtype or config.model.quantization) and not kept_as_stored(config.model, architecture):
            count = sum(p.numel() for p in skeleton.parameters() if not (config.model.lora and p.requires_grad))
            parts["loading"] = max(stored.itemsize * count - parts["optimizer"] - parts["activations"], 0)
    warnings += quantization_warnings(skeleton.language_model, config.model)
    setting = f"{device.type}, {str(dtype).removeprefix('torch.')}, up to {tokens:,} tokens a pass"
    setting += f", {checkpointing}" if checkpointing.layers else ""
    setting += f" ({tokens * needs.layers * needs.layer_input / 2**30:.1f} GiB)" if checkpointing.offloaded else ""
    longest_row = max(needs.most_tokens(free, choice) for choice in needs.choices)
    return Estimate(parts, available, setting, longest_row, warnings)
