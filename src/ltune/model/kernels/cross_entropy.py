"""A micro-batch's predictions, and their cross-entropy.

`Fused` projects only the positions that have targets, onto one chunk of the vocabulary at a time, and keeps a running
softmax. Each chunk adds its part of the hidden states' gradient while its logits are at hand, so full logits never
exist and a frozen head costs two matmuls. A head that trains costs two more, in the backward pass.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from ltune.model.kernels.matmuls import Matmul, torch_matmul

_LOG2_E = math.log2(math.e)


class Plain(NamedTuple):
    all_logits: Tensor
    """[tokens, vocabulary], as the model computed them."""

    def logits(self, slots: Tensor) -> Tensor:
        """[slots, vocabulary], in float32."""
        return self.all_logits.index_select(0, slots).float()

    def at_temperature(self, temperature: float) -> "Plain":
        return Plain(self.all_logits.float() / temperature)

    def cross_entropy(self, slots: Tensor, targets: Tensor, guess: bool) -> tuple[Tensor, Tensor]:
        """Each position's loss and, with `guess`, its likeliest token. All are [n]."""
        logits = self.logits(slots)
        guesses = logits.argmax(-1) if guess else torch.full_like(targets, -1)
        return functional.cross_entropy(logits, targets, reduction="none"), guesses


class Head(NamedTuple):
    """logits = softcap * tanh((hidden @ weight.T + bias) * multiplier / softcap)"""

    weight: Tensor
    chunk_logits: int
    """How many logits may exist at once."""
    bias: Tensor | None = None
    multiplier: float = 1.0
    softcap: float | None = None
    trained_rows: list[int] | None = None
    """Set when only these rows of the weight train."""
    matmul: Matmul = torch_matmul

    @classmethod
    def of(cls, model: PreTrainedModel, matmul: Matmul, chunk_logits: int) -> "Head":
        """The start-up check finds out if a model does anything else to its logits."""
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        multiplier = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        softcap = getattr(config, "final_logit_softcapping", None)
        tokens = getattr(layer, "token_adapter", None)
        rows = tokens and [row for indices in tokens.token_indices.values() for row in indices]
        bias = getattr(tokens.base_layer if tokens else layer, "bias", None)
        return cls(layer.weight, chunk_logits, bias, multiplier, softcap, rows, matmul)

    def __call__(self, hidden: Tensor, chunk: slice = slice(None)) -> Tensor:
        """[positions, hidden size] -> [positions, chunk of the vocabulary], in float32."""
        logits = self.matmul(hidden, self.weight[chunk].to(hidden.dtype).T).float()
        logits = logits if self.bias is None else logits + self.bias[chunk]
        logits = logits if self.multiplier == 1 else logits * self.multiplier
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def slope(self, logits: Tensor) -> Tensor | None:
        """The derivative of soft-capping."""
        return 1 - (logits / self.softcap).square() if self.softcap else None

    def chunks(self, hidden: Tensor) -> list[slice]:
        """At most 16,384 tokens each, so that a chunk's sum cannot overflow float16."""
        size = 512 * min(max(self.chunk_logits // max(len(hidden), 1) // 512, 1), 32)
        return [slice(start, start + size) for start in range(0, len(self.weight), size)]


class Fused(NamedTuple):
    hidden: Tensor
    """[tokens, hidden size]"""
    head: Head
    dtype: torch.dtype
    """Of the head's matmuls."""

    def logits(self, slots: Tensor) -> Tensor:
        return self.head._replace(matmul=torch_matmul)(self.hidden.index_select(0, slots).to(self.dtype))

    def at_temperature(self, temperature: float) -> "Fused":
        head = self.head
        softcap = head.softcap and head.softcap / temperature
        return self._replace(head=head._replace(multiplier=head.multiplier / temperature, softcap=softcap))

    def cross_entropy(self, slots: Tensor, targets: Tensor, guess: bool) -> tuple[Tensor, Tensor]:
        hidden, head = self.hidden.index_select(0, slots).to(self.dtype), self.head
        return _CrossEntropy.apply(hidden, head.weight, head.bias, head, targets, torch.is_grad_enabled(), guess)


Predictions = Plain | Fused


def _exp_less(logits: Tensor, shift: Tensor) -> Tensor:
    """exp(logits - shift), in place. On a CPU, `exp2` is several times as fast as `exp`."""
    return torch.add(shift[:, None] * -_LOG2_E, logits, alpha=_LOG2_E, out=logits).exp2_()


def _take_targets(logits: Tensor, targets: Tensor, start: int) -> tuple[Tensor, Tensor, Tensor]:
    """Which positions have their target in this chunk, its column there, and its logit.

    No branch, so no wait for a GPU.
    """
    columns = (targets - start).clamp(0, logits.shape[1] - 1)[:, None]
    return columns[:, 0] == targets - start, columns, logits.gather(1, columns)[:, 0]


class _CrossEntropy(torch.autograd.Function):
    """Each position's loss and, with `guess`, its likeliest token.

    The target is kept out of the running sums. Its gradient, probability - 1, is then the sum of the others, and
    half precision never has to take the difference of two nearly equal numbers.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        targets: Tensor,
        needs_grad: bool,
        guess: bool,
    ) -> tuple[Tensor, Tensor]:
        running_max = torch.full(targets.shape, -torch.inf, device=hidden.device)
        others, target_logits = torch.zeros_like(running_max), torch.zeros_like(running_max)
        guesses = torch.full_like(targets, -1)
        other_rows = torch.zeros_like(hidden, dtype=torch.float32)  # their weight rows, weighted as in `others`
        for chunk in head.chunks(hidden):
            logits = head(hidden, chunk)
            slope = head.slope(logits) if needs_grad else None
            if guess:
                top, where = logits.max(1)
                guesses = torch.where(top > running_max, where + chunk.start, guesses)
            else:
                top = logits.amax(1)
            is_here, columns, found = _take_targets(logits, targets, chunk.start)
            target_logits = torch.where(is_here, found, target_logits)
            logits.scatter_(1, columns, found.masked_fill(is_here, -torch.inf)[:, None])

            previous, running_max = running_max, torch.maximum(running_max, top)
            decay, weights = (previous - running_max).exp_(), _exp_less(logits, running_max)
            others = others * decay + weights.sum(1)
            if needs_grad:
                weights, rows = weights if slope is None else weights.mul_(slope), weight[chunk].to(hidden.dtype)
                if hidden.dtype == other_rows.dtype:
                    other_rows = head.matmul(weights, rows, other_rows.mul_(decay[:, None]))
                else:
                    other_rows.mul_(decay[:, None]).add_(weights.to(hidden.dtype) @ rows)

        total = others + (target_logits - running_max).exp()
        log_total, miss = running_max + total.log(), others / total
        if needs_grad:
            slope = head.slope(target_logits)
            toward_target = miss if slope is None else miss * slope
            ctx.head = head._replace(weight=weight.new_empty(0), bias=None)
            target_rows = toward_target[:, None] * weight[targets]
            grad_hidden = other_rows.div_(total[:, None]).sub_(target_rows).mul_(head.multiplier)
            ctx.save_for_backward(grad_hidden, hidden, weight, bias, targets, log_total, miss)
        ctx.mark_non_differentiable(guesses)
        return log_total - target_logits, guesses

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        """`grad_losses` holds float16's loss scale, and is applied in float32 before anything is rounded."""
        grad_hidden, hidden, weight, bias, targets, log_total, miss = ctx.saved_tensors
        head = ctx.head._replace(weight=weight, bias=bias)
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for chunk in head.chunks(hidden):
            has_rows = head.trained_rows is None or any(chunk.start <= row < chunk.stop for row in head.trained_rows)
            if grad_bias is None and not (grad_weight is not None and has_rows):
                continue
            logits = head(hidden, chunk)
            slope, grad = head.slope(logits), _exp_less(logits, log_total)
            is_here, columns, found = _take_targets(grad, targets, chunk.start)
            grad.scatter_(1, columns, torch.where(is_here, -miss, found)[:, None])
            grad.mul_(grad_losses[:, None] * head.multiplier)
            grad = grad if slope is None else grad.mul_(slope)
            if grad_weight is not None:
                grad_weight[chunk] = head.matmul(grad.to(hidden.dtype).T, hidden)
            if grad_bias is not None:
                grad_bias[chunk] = grad.sum(0)
        return grad_hidden * grad_losses[:, None], grad_weight, grad_bias, None, None, None, None
