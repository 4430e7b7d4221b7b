"""The arithmetic of a Llama-shaped decoder layer with LoRA, before and after its attention, forward and backward.

These are plain functions of tensors, which record nothing for autograd. So each compiles to one graph, and what is
kept for the backward pass is decided here: no norm's output, no gated activation and no dequantized weight.

Linear layers that read the same input form a group. `a` holds their LoRA A matrices, one below the other and times the
LoRA scale, and `bs` their B matrices. Tensors are [tokens, width].
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import vjp
from torch.nn import functional

from ltune.model.kernels.fused_lora import dense_weight
from ltune.model.kernels.matmuls import Matmul

Tensors = Sequence[Tensor]


class Group(NamedTuple):
    layers: Sequence[Any]
    a: Tensor
    bs: Tensors
    matmul: Matmul

    def forward(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each layer's output, and the input's projection to the adapters' rank."""
        low, outputs = self.matmul(x, self.a.T), []
        for layer, b, part in zip(self.layers, self.bs, low.chunk(len(self.bs), 1), strict=True):
            base = layer.base_layer
            bias = None if base.bias is None else base.bias.to(x.dtype)
            outputs.append(self.matmul(part, b.T, self.matmul(x, dense_weight(base, base.weight, x.dtype).T, bias)))
        return outputs, low

    def backward(self, grads: Tensors, x: Tensor, low: Tensor, to_input: bool = True) -> tuple[Any, list[Tensor]]:
        """The gradient of x, and those of `a` and `bs`."""
        parts = [self.matmul(grad, b) for grad, b in zip(grads, self.bs, strict=True)]
        grad_low = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        grad_bs = [self.matmul(grad.T, part) for grad, part in zip(grads, low.chunk(len(grads), 1), strict=True)]
        grad_x = None
        if to_input:
            grad_x = self.matmul(grad_low, self.a)
            for layer, grad in zip(self.layers, grads, strict=True):
                grad_x = self.matmul(grad, dense_weight(layer.base_layer, layer.base_layer.weight, x.dtype), grad_x)
        return grad_x, [self.matmul(grad_low.T, x), *grad_bs]


def rms_normed(norm: Any, dtype: torch.dtype, x: Tensor) -> Tensor:
    return functional.rms_norm(x, norm.weight.shape, norm.weight.to(x.dtype), norm.variance_epsilon).to(dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """x [tokens, heads, size], cos and sin [tokens, 1, size]. The way back is the gradient."""
    result, half = x * cos, x.shape[-1] // 2
    result[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-direction)
    result[..., half:].addcmul_(x[..., :half], sin[..., half:], value=direction)
    return result


def _head_norms(attention: Any) -> list[Any]:
    return [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []


def _projections(layer: Any, matmul: Matmul, adapters: Tensors) -> Group:
    attention = layer.self_attn
    return Group((attention.q_proj, attention.k_proj, attention.v_proj), adapters[0], adapters[1:], matmul)


def as_heads(attention: Any, outputs: Tensors, cos: Tensor, sin: Tensor) -> tuple[Tensors, Tensors]:
    """The three projections -> q, k and v as [tokens, heads, size], and the inputs of the heads' norms, if any."""
    *raw, v = (output.unflatten(1, (-1, attention.head_dim)) for output in outputs)
    norms = _head_norms(attention)
    q, k = [rms_normed(norm, v.dtype, part) for norm, part in zip(norms, raw, strict=True)] if norms else raw
    return (_rotated(q, cos, sin, 1), _rotated(k, cos, sin, 1), v), raw[: len(norms)]


def pre_attention(layer: Any, matmul: Matmul, inputs: Tensors, adapters: Tensors) -> tuple[Tensors, Tensors]:
    """x, cos and sin -> q, k and v, and what to keep."""
    (x, cos, sin), group = inputs, _projections(layer, matmul, adapters)
    outputs, low = group.forward(rms_normed(layer.input_layernorm, group.a.dtype, x))
    heads, raw = as_heads(layer.self_attn, outputs, cos, sin)
    return heads, (x, cos, sin, low, *raw)


def pre_attention_backward(
    layer: Any, matmul: Matmul, grads: Tensors, kept: Tensors, adapters: Tensors, to_input: bool
) -> list[Tensor | None]:
    (x, cos, sin, low, *raw), group = kept, _projections(layer, matmul, adapters)
    grads = [_rotated(grads[0], cos, sin, -1), _rotated(grads[1], cos, sin, -1), grads[2]]
    for index, norm in enumerate(_head_norms(layer.self_attn)):
        (grads[index],) = vjp(partial(rms_normed, norm, low.dtype), raw[index])[1](grads[index])
    normed, through_norm, *_ = vjp(partial(rms_normed, layer.input_layernorm, low.dtype), x)
    grad, grad_adapters = group.backward([grad.flatten(1) for grad in grads], normed, low, to_input)
    return [through_norm(grad)[0] if to_input else None, None, None, *grad_adapters]


def _post_attention_groups(layer: Any, matmul: Matmul, adapters: Tensors) -> tuple[Group, Group, Group]:
    return (
        Group((layer.self_attn.o_proj,), adapters[0], adapters[1:2], matmul),
        Group((layer.mlp.gate_proj, layer.mlp.up_proj), adapters[2], adapters[3:5], matmul),
        Group((layer.mlp.down_proj,), adapters[5], adapters[6:], matmul),
    )


def post_attention(layer: Any, matmul: Matmul, inputs: Tensors, adapters: Tensors) -> tuple[Tensors, Tensors]:
    """x and the attention's result -> the layer's output, and what to keep."""
    (x, attended), (output, gate_up, down) = inputs, _post_attention_groups(layer, matmul, adapters)
    (mixed,), low_output = output.forward(attended)
    x = x + mixed
    (gate, up), low_gate_up = gate_up.forward(rms_normed(layer.post_attention_layernorm, attended.dtype, x))
    (y,), low_down = down.forward(functional.silu(gate).mul_(up))
    return (x + y,), (attended, x, gate, up, low_output, low_gate_up, low_down)


def post_attention_backward(
    layer: Any, matmul: Matmul, grads: Tensors, kept: Tensors, adapters: Tensors, to_input: bool
) -> list[Tensor | None]:
    attended, x, gate, up, low_output, low_gate_up, low_down = kept
    (grad_x,), (output, gate_up, down) = grads, _post_attention_groups(layer, matmul, adapters)
    activated = functional.silu(gate)
    grad, of_down = down.backward([grad_x.to(gate.dtype)], activated * up, low_down)
    grad_up = activated.mul_(grad)
    grad = torch.ops.aten.silu_backward(grad.mul_(up), gate)
    normed, through_norm, *_ = vjp(partial(rms_normed, layer.post_attention_layernorm, gate.dtype), x)
    grad, of_gate_up = gate_up.backward([grad, grad_up], normed, low_gate_up)
    grad_x = grad_x + through_norm(grad)[0]
    grad, of_output = output.backward([grad_x.to(gate.dtype)], attended, low_output)
    return [grad_x if to_input else None, grad, *of_output, *of_gate_up, *of_down]
