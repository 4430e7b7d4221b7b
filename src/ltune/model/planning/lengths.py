"""Models in which one long row changes how the whole batch is computed.

LongRoPE and dynamic NTK scaling choose their frequencies by the largest position in the batch. No short row shows that,
but one with a far position does, whatever code is behind it. Rows beyond the length at which it starts then run alone.
"""

import inspect
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ltune.hub import max_positions, rope_type
from ltune.model.network import Network
from ltune.model.planning.probes import without_experts
from ltune.types import Sequence

_WIDTH = 3


@torch.no_grad()
def _loss_next_to(network: Network, position: int) -> Tensor:
    """A row's loss, when the row after it ends at this position."""
    watched, other = (np.arange(start, start + _WIDTH, dtype=np.int32) for start in (10, 20))

    def move(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        given = kwargs.get("position_ids")
        positions = torch.arange(_WIDTH, device=network.device).repeat(2, 1) if given is None else given.clone()
        if len(positions) == 1 and "flatten" not in network.speed_ups:
            positions = positions.repeat(2, 1)
        positions[..., -1, -1] = position
        return args, kwargs | {"position_ids": positions}

    with network.decoder.register_forward_pre_hook(move, with_kwargs=True):
        return network([Sequence(watched, watched > 10), Sequence(other, other < 0)])["next_token"]


def max_batchable_length(network: Network, all_agree: Callable[[bool], bool] = bool) -> int | None:
    """The longest row that leaves the others in its batch as they are, for a network that is `probing`."""
    config, decoder = network.language_model.config, network.decoder
    limit = max_positions(config)
    # A repository's own code may look positions up in a table as long as the row, which on a GPU is fatal.
    is_safe = type(decoder).__module__.startswith("transformers.") or rope_type(config) != "default"
    if not (limit and is_safe and "position_ids" in inspect.signature(decoder.forward).parameters):
        return None
    with without_experts(network):
        near = _loss_next_to(network, _WIDTH - 1)

        def has_effect(position: int) -> bool:
            return not all_agree(torch.allclose(_loss_next_to(network, position), near, 0, 0, equal_nan=True))

        if not has_effect(limit - 1):
            return None
        first = bisect_left(range(limit - 1), True, lo=_WIDTH, key=has_effect)
    return min(first, config.get_text_config().max_position_embeddings)  # dynamic scaling sets in too gently to see
