"""A decoder layer in the place of its modules, for a pass over a forest.

For training, each block of `layer_passes` is one autograd function. Inference takes the same steps on linear layers
that are ready to multiply.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ltune.model.device import compute_dtype
from ltune.model.gradient_checkpointing import in_tiles
from ltune.model.hardware import Hardware
from ltune.model.kernels.attention import attend
from ltune.model.kernels.compiling import compiled
from ltune.model.kernels.dense import InferenceLinear
from ltune.model.kernels.families import family_of
from ltune.model.kernels.fused_lora import ADAPTER, Dropout, dropout_of
from ltune.model.kernels.layer_flow import LayerFlow
from ltune.model.kernels.layer_parts import LayerParts, base_of
from ltune.model.kernels.layer_passes import GatedMlp, Group, Linears, Normed, Rotation, gate_and_up, rotated
from ltune.model.kernels.matmuls import Matmul
from ltune.model.kernels.norms import RmsNorm, StepwiseRmsNorm
from ltune.types import Forward

Block = Linears | GatedMlp | Normed | Rotation


class _Call(NamedTuple):
    """All of a block's pass that is no tensor."""

    block: Block
    compiling: bool
    inputs: int
    """How many of its tensors are not adapters."""
    linears: Sequence[Sequence[Any]]
    dropout: Dropout | None
    dtype: torch.dtype
    matmul: Matmul

    def function(self, name: str) -> Callable[..., Any]:
        function = getattr(type(self.block), name)
        return partial(compiled(function) if self.compiling else function, self.block)

    def groups(self, adapters: Sequence[Tensor], like: Tensor) -> list[Group]:
        """`like` has the tokens. The masks are the same in each call."""
        adapted = [[isinstance(linear, LoraLayer) for linear in linears] for linears in self.linears]
        shapes = [(sum(has), len(like), group[0].in_features) for has, group in zip(adapted, self.linears, strict=True)]
        masks = self.dropout.masks(shapes, self.dtype, like.device) if self.dropout else [None] * len(shapes)
        matrices, groups = iter(adapters), []
        for linears, has, mask in zip(self.linears, adapted, masks, strict=True):
            a = next(matrices) if any(has) else None
            bs = [next(matrices) if has_adapter else None for has_adapter in has]
            groups.append(Group([base_of(linear) for linear in linears], a, bs, mask, self.matmul))
        return groups


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = [tensor.detach() for tensor in tensors]  # or the compiler would tell apart those that need a gradient
        inputs, adapters = given[: call.inputs], given[call.inputs :]
        outputs, kept = call.function("forward")(inputs, call.groups(adapters, inputs[0]))
        ctx.call, ctx.kept = call, len(kept)
        ctx.save_for_backward(*kept, *adapters)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = [tensor if tensor is None else tensor.detach() for tensor in ctx.saved_tensors]
        dense, groups = [grad.contiguous() for grad in grads], ctx.call.groups(saved[ctx.kept :], grads[0])
        return None, *ctx.call.function("backward")(dense, saved[: ctx.kept], groups, ctx.needs_input_grad[1])


def _adapters(parts: LayerParts, scale: float, dtype: torch.dtype) -> list[list[Tensor]]:
    """Each group's `a` and `bs`. They are cast together, since on a GPU each call costs more than its work."""
    groups = [[linear for linear in group if isinstance(linear, LoraLayer)] for group in parts.groups]
    if not parts.adapted:
        return [[] for _ in groups]
    a, b = ([getattr(linear, name)[ADAPTER].weight for linear in parts.adapted] for name in ("lora_A", "lora_B"))
    all_a = torch.cat([weight.flatten() for weight in a]).mul_(parts.adapted[0].scaling[ADAPTER] * scale).to(dtype)
    stacks = iter(all_a.split([len(group) * len(a[0]) * group[0].in_features for group in groups if group]))
    bs = iter(torch.cat(b).to(dtype).split([len(weight) for weight in b]))
    return [[next(stacks).view(-1, g[0].in_features), *(next(bs) for _ in g)] if g else [] for g in groups]


class _Training(LayerFlow):
    def __init__(self, parts: LayerParts, dtype: torch.dtype, matmul: Matmul, compiling: bool) -> None:
        super().__init__(parts, dtype, attend)
        self._matmul, self._compiling = matmul, compiling
        self._dropout = dropout_of(parts.adapted[0]) if parts.adapted and parts.layer.training else 0.0
        self._adapters = _adapters(parts, 1 / (1 - self._dropout), dtype)

    def _run(self, block: Block, inputs: Sequence[Tensor], groups: slice = slice(0)) -> Sequence[Tensor]:
        adapters = [matrix for group in self._adapters[groups] for matrix in group]
        dropout = Dropout.draw(self._dropout) if adapters else None
        linears = self.parts.groups[groups]
        call = _Call(block, self._compiling, len(inputs), linears, dropout, self.dtype, self._matmul)
        return _Run.apply(call, *inputs, *adapters)

    def normed(self, norm: RmsNorm, x: Tensor) -> Tensor:
        return self._run(Normed(norm), [x])[0]

    def projections(self, x: Tensor) -> Sequence[Tensor]:
        return self._run(Linears(self.parts.before_attention, self.dtype), [x], slice(0, 1))

    def rotated(self, cos: Tensor, sin: Tensor, heads: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._run(Rotation(), [cos, sin, *heads])

    def output(self, attended: Tensor) -> Tensor:
        return self._run(Linears(None, self.dtype), [attended], slice(1, 2))[0]

    def gated_mlp(self, x: Tensor) -> Tensor:
        assert self.parts.activation
        return self._run(GatedMlp(self.parts.before_mlp, self.dtype, self.parts.activation), [x], slice(2, 4))[0]


def _parts(layer: Any, rms_norm: type[RmsNorm] = RmsNorm) -> LayerParts:
    family = family_of(layer)
    assert family
    return LayerParts(layer, family, rms_norm)


def _as_rows(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [tensor.squeeze(0) for tensor in tensors if tensor is not None]


class FusedLayer:
    """Stands in for the `forward` of a layer that `can_fuse`."""

    def __init__(
        self, layer: Any, is_last: bool, hardware: Hardware, matmul: Matmul, compiling: bool, tiled: bool
    ) -> None:
        self._parts = _parts(layer, RmsNorm if hardware.has_fused_norm else StepwiseRmsNorm)
        self._is_last, self._matmul, self._compiling, self._tiled = is_last, matmul, compiling, tiled

    def __call__(self, *inputs: Tensor, read_slots: Tensor | None = None, **options: Any) -> Tensor:
        """The last layer's output has the `read_slots` alone. The other tokens go no further than its attention."""
        layer, dtype = self._parts.layer, compute_dtype(inputs[0])
        read_slots = read_slots if self._is_last else None
        if self._parts.has_hooks:
            output = type(layer).forward(layer, *inputs, **options)  # which calls them
            return output if read_slots is None else output.index_select(1, read_slots)
        with torch.autocast(inputs[0].device.type, enabled=False):
            flow, (x, *others) = _Training(self._parts, dtype, self._matmul, self._compiling), _as_rows(inputs)
            rows = [x, flow.mix(x, options), *others]
            rows = rows if read_slots is None else [part.index_select(0, read_slots) for part in rows]
            return (in_tiles(flow.finish, *rows) if self._tiled else flow.finish(*rows))[None]


class _Inference(LayerFlow):
    def __init__(self, parts: LayerParts, dtype: torch.dtype, replaced: dict[nn.Module, InferenceLinear]) -> None:
        def attend(attention: Any, *args: Any, **kwargs: Any) -> Any:
            return ALL_ATTENTION_FUNCTIONS[attention.config._attn_implementation](attention, *args, **kwargs)

        super().__init__(parts, dtype, attend)
        self._projections, self._output, self._gate_up, self._down = (
            [replaced[linear].of_rows if linear in replaced else partial(self._own, linear) for linear in group]
            for group in parts.groups
        )

    def _input(self, norm: RmsNorm | None, x: Tensor) -> Tensor:
        return norm(self.dtype, x) if norm else x.to(self.dtype)

    def normed(self, norm: RmsNorm, x: Tensor) -> Tensor:
        return norm(x.dtype, x)

    def projections(self, x: Tensor) -> Sequence[Tensor]:
        normed = self._input(self.parts.before_attention, x)
        return [project(normed) for project in self._projections]

    def rotated(self, cos: Tensor, sin: Tensor, heads: Sequence[Tensor]) -> Sequence[Tensor]:
        return [rotated(part, cos, sin) for part in heads]

    def output(self, attended: Tensor) -> Tensor:
        return self._output[0](attended)

    def gated_mlp(self, x: Tensor) -> Tensor:
        assert self.parts.activation
        normed = self._input(self.parts.before_mlp, x)
        gate, up = gate_and_up([project(normed) for project in self._gate_up])
        return self._down[0](self.parts.activation.forward(gate).mul_(up))


def _inference_layer(flow: _Inference, is_plain: Callable[[], bool], *inputs: Tensor, **options: Any) -> Tensor:
    if is_plain():
        return type(flow.parts.layer).forward(flow.parts.layer, *inputs, **options)
    with torch.inference_mode(), torch.autocast(inputs[0].device.type, enabled=False):
        x, *others = _as_rows(inputs)
        return flow.finish(x, flow.mix(x, options), *others)[None]


def inference_layers(
    layers: Iterable[Any], dtype: torch.dtype, replaced: dict[nn.Module, InferenceLinear], is_plain: Callable[[], bool]
) -> dict[nn.Module, Forward]:
    """Without gradients, for layers that `can_fuse`. `is_plain`: the pass is padded, or uses transformers' cache."""
    return {
        parts.layer: partial(_inference_layer, _Inference(parts, dtype, replaced), is_plain)
        for parts in map(_parts, layers)
        if not parts.has_hooks
    }
