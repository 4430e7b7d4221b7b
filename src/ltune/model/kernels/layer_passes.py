"""The arithmetic of a decoder layer's blocks with LoRA, forward and backward.

These are plain functions of tensors, which record nothing for autograd. So each compiles to one graph, and what is
kept for the backward pass is decided here: no norm's output, no gated activation, no dequantized weight and no
dropout mask. Tensors are [tokens, width].

A block's `forward` takes its inputs and its groups, and gives its outputs and what to keep. Its `backward` takes the
outputs' gradients, what was kept and the groups again, and gives the gradients of the inputs and of the groups.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ltune.model.kernels.fused_lora import dense_weight
from ltune.model.kernels.matmuls import Matmul
from ltune.model.kernels.norms import Backward, RmsNorm

Tensors = Sequence[Tensor]
Results = tuple[Tensors, Sequence[Any]]
Gradients = list[Tensor | None]


class Group(NamedTuple):
    """Linear layers that read the same input. Any of them may have an adapter."""

    bases: Sequence[Any]
    a: Tensor | None
    """The adapters' A matrices, one below the other, times the LoRA scale and dropout's."""
    bs: Sequence[Tensor | None]
    masks: Tensor | None
    """[adapters, tokens, width]: what dropout keeps for each."""
    matmul: Matmul

    def _adapted(self, tensors: Sequence[Any]) -> list[Any]:
        return [tensor for tensor, b in zip(tensors, self.bs, strict=True) if b is not None]

    def _parts(self, low: Tensor) -> Tensors:
        return low.chunk(len(self._adapted(self.bs)), 1) if self.masks is None else low.unbind()

    def forward(self, x: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """Each layer's output, and the input's projection to the adapters' rank."""
        matmul, outputs = self.matmul, []
        for base in self.bases:
            bias = None if base.bias is None else base.bias.to(x.dtype)
            outputs.append(matmul(x, dense_weight(base, base.weight, x.dtype).T, bias))
        if self.a is None:
            return outputs, None
        if self.masks is None:
            low = matmul(x, self.a.T)
        else:
            low = (self.masks * x) @ self.a.unflatten(0, (len(self.masks), -1)).mT
        parts = iter(self._parts(low))
        return [y if b is None else matmul(next(parts), b.T, y) for y, b in zip(outputs, self.bs, strict=True)], low

    def backward(self, grads: Tensors, x: Tensor, low: Tensor, to_input: bool = True) -> tuple[Any, Gradients]:
        """The gradient of x, and those of `a` and `bs`."""
        matmul, grad_x = self.matmul, None
        for base, grad in zip(self.bases, grads, strict=True) if to_input else ():
            grad_x = matmul(grad, dense_weight(base, base.weight, x.dtype), grad_x)
        if self.a is None:
            return grad_x, []
        grads = self._adapted(grads)
        parts = [matmul(grad, b) for grad, b in zip(grads, self._adapted(self.bs), strict=True)]
        grad_bs = [matmul(part.T, grad).T for grad, part in zip(grads, self._parts(low), strict=True)]
        if self.masks is None:
            grad_low = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
            return matmul(grad_low, self.a, grad_x) if to_input else None, [matmul(grad_low.T, x), *grad_bs]
        grad_low = torch.stack(parts) if len(parts) > 1 else parts[0][None]
        if grad_x is not None:
            for dropped, mask in zip(grad_low @ self.a.unflatten(0, (len(parts), -1)), self.masks, strict=True):
                grad_x.addcmul_(dropped, mask)
        return grad_x, [(grad_low.mT @ (self.masks * x)).flatten(0, 1), *grad_bs]


def _normed(norm: RmsNorm | None, dtype: torch.dtype, x: Tensor) -> Tensor:
    return norm(dtype, x) if norm else x.to(dtype)


def _normed_again(norm: RmsNorm | None, dtype: torch.dtype, x: Tensor) -> tuple[Tensor, Backward]:
    return norm.recomputed(dtype, x) if norm else (x.to(dtype), lambda grad: grad.to(x.dtype))


class Linears(NamedTuple):
    """x -> each layer's output, on x or on its norm."""

    norm: RmsNorm | None
    dtype: torch.dtype

    def forward(self, inputs: Tensors, groups: Sequence[Group]) -> Results:
        outputs, low = groups[0].forward(_normed(self.norm, self.dtype, inputs[0]))
        return outputs, (inputs[0], low)

    def backward(self, grads: Tensors, kept: Tensors, groups: Sequence[Group], to_input: bool) -> Gradients:
        normed, through_norm = _normed_again(self.norm, self.dtype, kept[0])
        grad, of_group = groups[0].backward(grads, normed, kept[1], to_input)
        return [through_norm(grad) if to_input else None, *of_group]


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]


SILU = Activation(functional.silu, torch.ops.aten.silu_backward)
ACTIVATIONS = {
    "SiLU": SILU,
    "SiLUActivation": SILU,
    "GELUActivation": Activation(functional.gelu, torch.ops.aten.gelu_backward),
    "GELUTanh": Activation(*(partial(f, approximate="tanh") for f in (functional.gelu, torch.ops.aten.gelu_backward))),
}
"""By the name of the module's class."""


def gate_and_up(outputs: Tensors) -> Tensors:
    return outputs if len(outputs) > 1 else outputs[0].chunk(2, 1)


class GatedMlp(NamedTuple):
    """x -> down(activation(gate) * up), where gate and up read x or its norm."""

    norm: RmsNorm | None
    dtype: torch.dtype
    activation: Activation

    def forward(self, inputs: Tensors, groups: Sequence[Group]) -> Results:
        outputs, low_gate_up = groups[0].forward(_normed(self.norm, self.dtype, inputs[0]))
        gate, up = gate_and_up(outputs)
        y, low_down = groups[1].forward(self.activation.forward(gate).mul_(up))
        return y, (inputs[0], low_gate_up, low_down, *outputs)

    def backward(self, grads: Tensors, kept: Tensors, groups: Sequence[Group], to_input: bool) -> Gradients:
        x, low_gate_up, low_down, *outputs = kept
        gate, up = gate_and_up(outputs)
        activated = self.activation.forward(gate)
        grad, of_down = groups[1].backward(grads, activated * up, low_down)
        activated.mul_(grad)
        grads = [self.activation.backward(grad.mul_(up), gate), activated]
        del grad, activated  # each is as large as the gate, and the layer's peak is still to come
        grads = grads if len(outputs) > 1 else [torch.cat(grads, 1)]
        return Linears(self.norm, self.dtype).backward(grads, (x, low_gate_up), groups, to_input) + of_down


class Normed(NamedTuple):
    """x -> its norm."""

    norm: RmsNorm

    def forward(self, inputs: Tensors, groups: Sequence[Group]) -> Results:
        return [self.norm(inputs[0].dtype, inputs[0])], inputs

    def backward(self, grads: Tensors, kept: Tensors, groups: Sequence[Group], to_input: bool) -> Gradients:
        return [self.norm.recomputed(kept[0].dtype, kept[0])[1](grads[0])]


def rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int = 1) -> Tensor:
    """x [tokens, heads, size], cos and sin [tokens, 1, at most size]. The way back is the gradient."""
    if (size := cos.shape[-1]) < x.shape[-1]:
        return torch.cat([rotated(x[..., :size], cos, sin, direction), x[..., size:]], -1)
    result, half = x * cos, size // 2
    result[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-direction)
    result[..., half:].addcmul_(x[..., :half], sin[..., half:], value=direction)
    return result.to(x.dtype)


class Rotation:
    """cos, sin and heads -> the heads at their positions."""

    def forward(self, inputs: Tensors, groups: Sequence[Group]) -> Results:
        cos, sin, *heads = inputs
        return [rotated(part, cos, sin) for part in heads], (cos, sin)

    def backward(self, grads: Tensors, kept: Tensors, groups: Sequence[Group], to_input: bool) -> Gradients:
        return [None, None, *(rotated(grad, kept[0], kept[1], -1) for grad in grads)]
