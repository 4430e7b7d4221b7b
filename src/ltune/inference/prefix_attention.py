"""Generation after a prompt that all rows share. Its keys and values exist once, outside the rows' cache.

Copying them into the cache of every row would make each new token move them all through memory again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

_NAME = "ltune_prefix"
_prefixes: ContextVar[dict[nn.Module, tuple[Tensor, Tensor]]] = ContextVar("prefixes")


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query [rows, heads, tokens, size]. A layer's first call is the prefix itself, and is remembered."""
    prefixes, (rows, _heads, tokens, size) = _prefixes.get(), query.shape
    prefix_keys, prefix_values = prefixes.get(module) or (key[0, :, :0], value[0, :, :0])
    prefixes.setdefault(module, (key[0], value[0]))

    # [key heads, rows, queries of that head, ...], so that the prefix meets all rows in one product.
    q = (query * (scaling or size**-0.5)).reshape(rows, key.shape[1], -1, size).transpose(0, 1)
    scores = torch.cat([(q.flatten(1, 2) @ prefix_keys.mT).unflatten(1, q.shape[1:3]), q @ key.transpose(0, 1).mT], -1)
    scores = (torch.tanh(scores / softcap) * softcap if softcap else scores).float()
    shared = prefix_keys.shape[1]
    scores[..., shared:].unflatten(2, (-1, tokens)).add_(attention_mask)
    weights = scores.softmax(-1).to(value.dtype)
    output = (weights[..., :shared].flatten(1, 2) @ prefix_values).unflatten(1, q.shape[1:3])
    output += weights[..., shared:] @ value.transpose(0, 1)
    return output.unflatten(2, (-1, tokens)).permute(1, 3, 0, 2, 4).flatten(2, 3), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["eager"])


@contextmanager
def after_prefix(decoder: PreTrainedModel, prefix: list[int]) -> Iterator[None]:
    """Inside, every input to the model follows `prefix`. Its position ids must say so."""
    implementation, token = decoder.config._attn_implementation, _prefixes.set({})
    decoder.set_attn_implementation(_NAME)
    try:
        decoder(torch.tensor([prefix], device=decoder.device), use_cache=False)
        yield
    finally:
        decoder.set_attn_implementation(implementation)
        _prefixes.reset(token)
