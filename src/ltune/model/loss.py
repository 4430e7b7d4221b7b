"""A micro-batch's predictions, and their cross-entropy.

`Fused` projects only the positions that are asked for, a chunk at a time, and makes each chunk's gradient while its
logits are at hand. Its memory is that of one chunk, whatever the number of tokens.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from ltune.model.precision import compute_dtype


def chunk_rows(device: torch.device, vocabulary_size: int) -> int:
    """Enough rows to repay one reading of the head's weights."""
    return max(256, 2**26 // vocabulary_size) if device.type == "cuda" else 256


class Predictions(Protocol):
    def logits(self, slots: Tensor) -> Tensor:
        """[slots, vocabulary], in float32."""

    def cross_entropy(self, slots: Tensor, targets: Tensor, repeats: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss, and the right guesses, which are counted only without gradients. All inputs are [n]."""


class Plain(NamedTuple):
    all_logits: Tensor
    """[tokens, vocabulary], as the model computed them."""

    def logits(self, slots: Tensor) -> Tensor:
        return self.all_logits.index_select(0, slots).float()

    def cross_entropy(self, slots: Tensor, targets: Tensor, repeats: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.logits(slots)
        loss = (functional.cross_entropy(logits, targets, reduction="none") * repeats).sum()
        if torch.is_grad_enabled():
            return loss, torch.zeros_like(loss)
        return loss, ((logits.argmax(-1) == targets) * repeats).sum()


class Head(NamedTuple):
    """logits = softcap * tanh((hidden @ weight.T + bias) * multiplier / softcap)"""

    weight: Tensor
    bias: Tensor | None
    multiplier: float
    softcap: float | None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Head":
        """The start-up check finds out if a model does anything else to its logits."""
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        multiplier = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return cls(
            layer.weight,
            getattr(layer, "bias", None),
            multiplier,
            getattr(config, "final_logit_softcapping", None),
        )

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = functional.linear(hidden, self.weight, self.bias).float()
        logits = logits if self.multiplier == 1 else logits * self.multiplier
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


class Fused(NamedTuple):
    hidden: Tensor
    """[tokens, hidden size]"""
    head: Head
    gain: Tensor | float = 1.0
    """About what the loss will be multiplied by. In float16, gradients made without it would underflow."""

    def logits(self, slots: Tensor) -> Tensor:
        return self.head(self.hidden.index_select(0, slots))

    def cross_entropy(self, slots: Tensor, targets: Tensor, repeats: Tensor) -> tuple[Tensor, Tensor]:
        hidden, dtype = self.hidden.index_select(0, slots), compute_dtype(self.hidden)
        weight, bias = self.head.weight, self.head.bias
        with torch.autocast(hidden.device.type, enabled=False):
            return _ChunkedCrossEntropy.apply(
                hidden.to(dtype), weight, bias, self, targets, repeats, torch.is_grad_enabled()
            )


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        fused: Fused,
        targets: Tensor,
        repeats: Tensor,
        learning: bool,
    ) -> tuple[Tensor, Tensor]:
        head = fused.head._replace(weight=weight.to(hidden.dtype), bias=None if bias is None else bias.to(hidden.dtype))
        grad_hidden, grad_weight, grad_bias = (
            torch.zeros_like(tensor) if learning and needed and tensor is not None else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        loss, correct = repeats.new_zeros(()), repeats.new_zeros(())
        chunks = -(-len(hidden) // chunk_rows(hidden.device, len(weight)))
        size = -(-len(hidden) // chunks) if chunks else 1
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            logits, target, repeat = head(hidden[rows]), targets[rows, None], repeats[rows, None]
            slope = 1 - (logits / head.softcap).square_() if head.softcap and learning else None
            if not learning:
                correct += ((logits.argmax(-1, keepdim=True) == target) * repeat).sum()
            log_probs = torch.log_softmax(logits, -1, out=logits)
            loss -= (log_probs.gather(1, target) * repeat).sum()
            if learning:
                grad = log_probs.exp_().scatter_add_(1, target, -torch.ones_like(repeat))
                grad *= repeat * (fused.gain * head.multiplier)
                grad = (grad if slope is None else grad.mul_(slope)).to(hidden.dtype)
                if grad_hidden is not None:
                    torch.mm(grad, head.weight, out=grad_hidden[rows])
                if grad_weight is not None and grad_weight.dtype == grad.dtype:
                    grad_weight.addmm_(grad.T, hidden[rows])
                elif grad_weight is not None:
                    grad_weight += grad.T @ hidden[rows]
                if grad_bias is not None:
                    grad_bias += grad.sum(0)
                del grad
            del logits, log_probs, slope  # or two chunks would be alive at once
        ctx.grads, ctx.gain = (grad_hidden, grad_weight, grad_bias), fused.gain
        ctx.mark_non_differentiable(correct)
        return loss, correct

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        factor, grads, ctx.grads = grad_loss / ctx.gain, ctx.grads, None
        return *(None if grad is None else grad.mul_(factor) for grad in grads), None, None, None, None
