"""A whole decoder layer on a flat row, in the place of its modules. `layer_passes` has the arithmetic.

For training it is two autograd functions, one on each side of its attention.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ltune.model.device import compute_dtype
from ltune.model.gradient_checkpointing import in_tiles
from ltune.model.kernels import layer_passes
from ltune.model.kernels.attention import attend
from ltune.model.kernels.compiling import compiled
from ltune.model.kernels.dense import InferenceLinear
from ltune.model.kernels.fused_lora import ADAPTER, is_fusable
from ltune.model.kernels.matmuls import Matmul
from ltune.types import Forward

_FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_CLASSES = {f"transformers.models.{name}.modeling_{name}.{prefix}DecoderLayer" for name, prefix in _FAMILIES.items()}


class _Pass(NamedTuple):
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    inputs: int
    """How many of its tensors are not adapters."""


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stage: _Pass, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = [tensor.detach() for tensor in tensors]  # or the compiler would tell apart those that need a gradient
        inputs, adapters = given[: stage.inputs], given[stage.inputs :]
        outputs, kept = stage.forward(inputs, adapters)
        ctx.stage, ctx.kept = stage, len(kept)
        ctx.save_for_backward(*kept, *adapters)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, dense = [tensor.detach() for tensor in ctx.saved_tensors], [grad.contiguous() for grad in grads]
        return None, *ctx.stage.backward(dense, saved[: ctx.kept], saved[ctx.kept :], ctx.needs_input_grad[1])


def _groups(layer: Any) -> list[list[Any]]:
    attention, mlp = layer.self_attn, layer.mlp
    projections = [attention.q_proj, attention.k_proj, attention.v_proj]
    return [projections, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]


def _linears(layer: Any) -> list[Any]:
    return [linear for group in _groups(layer) for linear in group]


def _adapters(layer: Any, dtype: torch.dtype) -> list[Tensor]:
    """Each group's `a` and `bs`. They are cast together, since on a GPU each call costs more than its work."""
    groups = _groups(layer)
    a, b = ([getattr(linear, name)[ADAPTER].weight for linear in _linears(layer)] for name in ("lora_A", "lora_B"))
    all_a = torch.cat([weight.flatten() for weight in a]).mul_(groups[0][0].scaling[ADAPTER]).to(dtype)
    stacks = all_a.split([len(group) * len(a[0]) * group[0].in_features for group in groups])
    bs = iter(torch.cat(b).to(dtype).split([len(weight) for weight in b]))
    return [
        matrix
        for group, stack in zip(groups, stacks, strict=True)
        for matrix in (stack.view(-1, group[0].in_features), *(next(bs) for _ in group))
    ]


def _have_hooks(parts: list[nn.Module]) -> bool:
    return any(part._forward_hooks or part._forward_pre_hooks or part._backward_hooks for part in parts)


class FusedLayer:
    """Stands in for a layer's `forward`, in a pass over a forest."""

    def __init__(self, layer: Any, matmul: Matmul, compiling: bool, tiled: bool) -> None:
        def bound(function: Callable[..., Any]) -> Callable[..., Any]:
            return partial(compiled(function) if compiling else function, layer, matmul)

        self._layer, self._tiled, self._parts = layer, tiled, list(layer.modules())[1:]
        self._pre_attention = _Pass(bound(layer_passes.pre_attention), bound(layer_passes.pre_attention_backward), 3)
        self._post_attention = _Pass(bound(layer_passes.post_attention), bound(layer_passes.post_attention_backward), 2)

    def __call__(self, hidden_states: Tensor, **options: Any) -> Tensor:
        layer, attention, dtype = self._layer, self._layer.self_attn, compute_dtype(hidden_states)
        if _have_hooks(self._parts):
            return type(layer).forward(layer, hidden_states, **options)  # which calls them
        with torch.autocast(hidden_states.device.type, enabled=False):
            x, adapters = hidden_states.squeeze(0), _adapters(layer, dtype)
            cos, sin = (part.transpose(0, 1).to(dtype) for part in options["position_embeddings"])
            heads = _Run.apply(self._pre_attention, x, cos, sin, *adapters[:4])
            q, k, v = (part.transpose(0, 1)[None] for part in heads)
            dropout = attention.attention_dropout if layer.training else 0.0
            attended, _ = attend(attention, q, k, v, options["attention_mask"], dropout, attention.scaling)

            def finish(*inputs: Tensor) -> Tensor:
                return _Run.apply(self._post_attention, *inputs, *adapters[4:])[0]

            inputs = x, attended.reshape(len(x), -1)
            return (in_tiles(finish, *inputs) if self._tiled else finish(*inputs))[None]


def _inference_layer(
    layer: Any, linears: list[InferenceLinear], plain_attention: str, hidden_states: Tensor, **options: Any
) -> Tensor:
    attention, own = layer.self_attn, type(layer).forward
    if (name := attention.config._attn_implementation) == plain_attention:  # a padded batch, or transformers' cache
        return own(layer, hidden_states, **options)
    *projections, output, gate, up, down = (linear.of_rows for linear in linears)
    x, dtype, attend = hidden_states.squeeze(0), compute_dtype(hidden_states), ALL_ATTENTION_FUNCTIONS[name]
    with torch.inference_mode(), torch.autocast(x.device.type, enabled=False):
        cos, sin = (part.transpose(0, 1).to(dtype) for part in options["position_embeddings"])
        normed = layer_passes.rms_normed(layer.input_layernorm, dtype, x)
        heads, _ = layer_passes.as_heads(attention, [project(normed) for project in projections], cos, sin)
        q, k, v = (part.transpose(0, 1)[None] for part in heads)
        attended, _ = attend(attention, q, k, v, options["attention_mask"], scaling=attention.scaling)
        x = x + output(attended.reshape(len(x), -1))
        normed = layer_passes.rms_normed(layer.post_attention_layernorm, dtype, x)
        return (x + down(functional.silu(gate(normed), inplace=True).mul_(up(normed))))[None]


def inference_layers(
    layers: Iterable[Any], replaced: dict[nn.Module, InferenceLinear], plain_attention: str
) -> dict[nn.Module, Forward]:
    """Without gradients, for layers that `can_fuse`. `replaced` has their linear layers."""
    forwards: dict[nn.Module, Forward] = {}
    for layer in layers:
        if not _have_hooks(list(layer.modules())[1:]):
            linears = [replaced[linear] for linear in _linears(layer)]
            forwards[layer] = partial(_inference_layer, layer, linears, plain_attention)
    return forwards


def can_fuse(layer: Any, dtype: torch.dtype) -> bool:
    """A layer of a known class, in which nothing trains but one kind of plain adapter on each of its linear layers."""
    if not _CLASSES & {f"{kind.__module__}.{kind.__name__}" for kind in type(layer).__mro__}:
        return False
    linears = _linears(layer)
    return (
        all(map(is_fusable, linears))
        and layer.mlp.config.hidden_act == "silu"
        and all(weight.requires_grad == (".lora_" in name) for name, weight in layer.named_parameters())
        and len({(linear.r[ADAPTER], linear.scaling[ADAPTER]) for linear in linears}) == 1
        and not any(isinstance(module, nn.Dropout) for module in layer.modules())  # each adapter has its own mask
        and all(getattr(linear.base_layer, "compute_dtype", dtype) == dtype for linear in linears)
    )
