"""The `auto` choices of a run. Checkpoints store them, so that a resume on the same hardware repeats its arithmetic."""

from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from ltune.config import Config
from ltune.model.batches import Budget
from ltune.model.network import SpeedUps


class Plan(NamedTuple):
    speed_ups: SpeedUps
    budget: Budget
    checkpointing: bool

    def __str__(self) -> str:
        speed_ups = ", ".join(sorted(self.speed_ups)) or "plain path"
        most, preferred = self.budget.tokens, self.budget.preferred
        size = f"about {preferred:,} tokens, at most {most:,}" if preferred < most else f"at most {most:,} tokens"
        return f"{speed_ups}; micro-batches of {size}" + ("; gradient checkpointing" if self.checkpointing else "")

    def smaller(self, failed_tokens: int, alone: bool, may_checkpoint: bool) -> "Plan | None":
        """What to try after a micro-batch ran out of memory. `alone`: it held a single sequence."""
        if not alone:
            return self._replace(budget=self.budget._replace(tokens=min(failed_tokens, self.budget.tokens) // 2))
        return self._replace(checkpointing=True) if may_checkpoint and not self.checkpointing else None

    def to_dict(self) -> dict[str, Any]:
        return {"levers": sorted(self.speed_ups), "budget": list(self.budget), "checkpointing": self.checkpointing}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Plan":
        return cls(frozenset(values["levers"]), Budget(*values["budget"]), values["checkpointing"])


def circumstances(config: Config, device: torch.device, dtype: torch.dtype, strategy: str, ranks: int) -> list[Any]:
    """What a plan depends on. A stored plan is reused only if none of it has changed."""
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    model, data = config.model, config.data
    options = [
        asdict(model.speed),
        model.attention,
        model.gradient_checkpointing,
        data.micro_batch_tokens,
        data.micro_batch_size,
    ]
    return [hardware, str(torch.__version__), str(dtype), strategy, ranks, *options]
