"""How far a student's predictions are from a teacher's, over the whole vocabulary.

A few positions are projected at a time. Their part of the hidden states' gradient is found while their logits are at
hand, so full logits never exist. A head that trains projects them again in the backward pass.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ltune.model.kernels.cross_entropy import Fused, Predictions

Logits = Callable[[slice], Tensor]
"""[positions, vocabulary] in float32, for some of the positions. The result may be overwritten."""
LEAST_POSITIONS = 128
"""With fewer in a chunk, a matmul would wait for the head's weights to be read."""


def _with_gradient(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Each position's divergence, and its gradient by the student's logits."""
    own, other = student.log_softmax(1), teacher.log_softmax(1)
    if beta == 0:
        weights = other.exp()
        return other.sub_(own).mul_(weights).sum(1), own.exp_().sub_(weights)
    mixture = other if beta == 1 else torch.logaddexp(own + math.log(1 - beta), other + math.log(beta))
    weights = own.exp()
    parts = own.sub_(mixture).mul_(weights)
    losses = parts.sum(1)
    gradients = parts.addcmul_(weights, losses[:, None], value=-1)
    if beta == 1:
        return losses, gradients
    return (1 - beta) * losses + beta * (other.exp() * (other - mixture)).sum(1), gradients.mul_(1 - beta)


@torch.no_grad()
def _measure(student: Tensor, teacher: Tensor, size: int, beta: float, temperature: float, most: int) -> Tensor:
    """Each position's divergence. Its gradient takes the place of the student's logits.

    Both heads are cut to `size` tokens. `most` logits are worked on at once, which a CPU's cache holds.
    """
    losses = []
    for own, other in zip(
        *(logits[:, :size].split(max(most // size, 1)) for logits in (student, teacher)), strict=True
    ):
        scaled = (own, other) if temperature == 1 else (own / temperature, other / temperature)
        loss, gradient = _with_gradient(*scaled, beta)
        torch.div(gradient, temperature, out=own)
        losses.append(loss)
    student[:, size:] = 0
    return torch.cat(losses)


def _with_slope(values: Tensor, inputs: Tensor, gradients: Tensor) -> Tensor:
    """`values`, as autograd sees a function of `inputs` with these gradients."""
    return values + ((inputs - inputs.detach()) * gradients).sum(1)


def divergence(
    student: Predictions, slots: Tensor, teacher: Logits, size: int, beta: float, temperature: float, most: int
) -> Tensor:
    """[slots]. With T for the teacher, `beta` 0 gives KL(T || S), 1 gives KL(S || T), and between them it is the
    generalized Jensen-Shannon divergence.
    """
    measure = partial(_measure, size=size, beta=beta, temperature=temperature, most=most)
    step = max(most // size, LEAST_POSITIONS)
    chunks = [slice(start, start + step) for start in range(0, len(slots), step)]

    def by_autograd(chunk: slice) -> Tensor:
        logits = student.logits(slots[chunk])
        gradients = logits.detach().clone()
        return _with_slope(measure(gradients, teacher(chunk)), logits, gradients)

    if not isinstance(student, Fused):
        return torch.cat(list(map(by_autograd, chunks)))
    head, needs_gradient = student.head, torch.is_grad_enabled()
    if needs_gradient and any(part is not None and part.requires_grad for part in (head.weight, head.bias)):
        return torch.cat([checkpoint(by_autograd, chunk, use_reentrant=False) for chunk in chunks])
    hidden, losses, gradients = student.hidden.index_select(0, slots), [], []
    with torch.no_grad():
        head = head._replace(weight=head.weight.to(student.dtype))
        for chunk in chunks:
            logits = head(hidden[chunk].to(student.dtype))
            slope = head.slope(logits) if needs_gradient else None
            losses.append(measure(logits, teacher(chunk)))
            if needs_gradient:
                logits = logits if slope is None else logits.mul_(slope)
                gradients.append(head.matmul(logits.to(student.dtype), head.weight).float() * head.multiplier)
    return _with_slope(torch.cat(losses), hidden.float(), torch.cat(gradients)) if gradients else torch.cat(losses)
