"""The order of a decoder layer's steps on a flat row, for training and inference. Tensors are [tokens, width]."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ltune.compat import options_for
from ltune.model.device import autocast
from ltune.model.kernels.layer_parts import LayerParts
from ltune.model.kernels.norms import RmsNorm


class LayerFlow(ABC):
    """It runs outside autocast. A subclass says how each block is computed."""

    def __init__(self, parts: LayerParts, dtype: torch.dtype, attend: Callable[..., Any]) -> None:
        self.parts, self.dtype, self._attend = parts, dtype, attend

    @abstractmethod
    def normed(self, norm: RmsNorm, x: Tensor) -> Tensor: ...

    @abstractmethod
    def projections(self, x: Tensor) -> Sequence[Tensor]:
        """With the norm before them."""

    @abstractmethod
    def rotated(self, cos: Tensor, sin: Tensor, heads: Sequence[Tensor]) -> Sequence[Tensor]: ...

    @abstractmethod
    def output(self, attended: Tensor) -> Tensor: ...

    @abstractmethod
    def gated_mlp(self, x: Tensor) -> Tensor:
        """With the norm before it."""

    def _through(self, norm: RmsNorm | None, x: Tensor) -> Tensor:
        return self.normed(norm, x) if norm else x

    def _own(self, function: Callable[..., Any], x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        """What transformers computes."""
        with autocast(x.device, self.dtype):
            result = function(x, *args, **kwargs)
        return result[0] if isinstance(result, tuple) else result

    def _heads(self, x: Tensor) -> list[Tensor]:
        """q, k and v as [tokens, heads, size], or q alone in a layer that takes another's keys."""
        attention, outputs = self.parts.attention, list(self.projections(x))
        size, config = attention.head_dim, attention.config
        if len(self.parts.family.projections) == 1:
            keys = size * config.num_key_value_heads
            outputs = list(outputs[0].split([size * config.num_attention_heads, keys, keys], 1))
        if len(outputs) == 2:  # one layer gives keys and values
            outputs.append(outputs[1])
        heads, limit = [], config.clip_qkv if self.parts.family.clips else None
        for output, norm in zip(outputs, self.parts.head_norms, strict=False):
            span = size if norm is None or norm.weight is None else len(norm.weight)
            output = self._through(norm, output.unflatten(1, (-1, span)))
            heads.append((output if limit is None else output.clamp(-limit, limit)).view(len(x), -1, size))
        return heads

    def mix(self, x: Tensor, options: dict[str, Any]) -> Tensor:
        """The part in which tokens see each other: attention up to its output layer, or a mixer."""
        parts, attention = self.parts, self.parts.attention
        if parts.mixer:
            normed = self._through(parts.before_attention, x)
            return self._own(parts.mixer, normed[None], **options_for(parts.mixer, options))[0]
        heads = self._heads(x)
        cos, sin = (part.transpose(0, 1) for part in options["position_embeddings"])
        q, *pair = (part.transpose(0, 1)[None] for part in (*self.rotated(cos, sin, heads[:2]), *heads[2:]))
        if parts.family.shares_keys:
            pair = pair or options["shared_kv_states"][attention.layer_type]
            if attention.store_full_length_kv:
                options["shared_kv_states"][attention.layer_type] = tuple(pair)
        settings = {
            "dropout": getattr(attention, "attention_dropout", 0.0) if attention.training else 0.0,
            "scaling": attention.scaling,
            "softcap": attention.attn_logit_softcapping if parts.family.caps_scores else None,
        }
        return self._attend(attention, q, *pair, options["attention_mask"], **settings)[0].reshape(len(x), -1)

    def finish(self, x: Tensor, mixed: Tensor, *others: Tensor) -> Tensor:
        """The rest, which treats each token on its own."""
        parts, family, layer = self.parts, self.parts.family, self.parts.layer
        x = x + self._through(parts.after_attention, mixed if parts.mixer else self.output(mixed))
        y = self.gated_mlp(x) if parts.down else self._own(parts.mlp, self._through(parts.before_mlp, x)[None])[0]
        if with_experts := family.with_experts:
            y = self._own(lambda x: with_experts(layer, x, y), x)
        x = x + self._through(parts.after_mlp, y)
        if finish := family.finish:
            return self._own(lambda x: finish(layer, x, *others), x)
        return x
