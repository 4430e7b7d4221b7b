"""One decoder layer's modules, found by its family's description, and whether they can be fused."""

from collections.abc import Iterable
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from ltune.model.kernels.families import Family, family_of
from ltune.model.kernels.fused_lora import ADAPTER, dropout_of, is_fusable
from ltune.model.kernels.layer_passes import ACTIVATIONS, SILU
from ltune.model.kernels.norms import LayerNorm, RmsNorm
from ltune.model.loading.quantized import QUANTIZED


def _present(owner: Any, names: Iterable[str]) -> list[Any]:
    return [part for name in names if (part := getattr(owner, name, None)) is not None]


def base_of(linear: Any) -> Any:
    return linear.base_layer if isinstance(linear, LoraLayer) else linear


class LayerParts:
    def __init__(self, layer: Any, family: Family, rms_norm: type[RmsNorm] = RmsNorm) -> None:
        def norm(owner: Any, name: str | None) -> RmsNorm | None:
            module = getattr(owner, name, None) if name else None
            kind = LayerNorm if family.norm == "layer" else rms_norm
            return None if module is None else kind(module, family.norm == "rms_offset")

        self.layer, self.family = layer, family
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            norm(layer, name) for name in family[:4]
        )

        self.mixer: nn.Module | None = next(iter(_present(layer, family.mixers)), None)
        self.attention: Any = None if self.mixer else layer.self_attn
        self.projections = _present(self.attention, family.projections)
        self.output = _present(self.attention, [family.output])
        self.head_norms = [norm(self.attention, name) for name in family.head_norms]

        self.mlp = getattr(layer, family.mlp)
        self.gate_up, self.down = _present(self.mlp, family.gate_up), _present(self.mlp, [family.down])
        activation = type(getattr(self.mlp, family.activation, None)).__name__ if family.activation else None
        self.activation = ACTIVATIONS.get(activation) if activation else SILU

        self.groups = [self.projections, self.output, self.gate_up, self.down]
        self.adapted = [linear for group in self.groups for linear in group if isinstance(linear, LoraLayer)]
        norms = filter(None, (self.before_attention, self.after_attention, self.before_mlp, self.after_mlp))
        owners = [self.attention, self.mlp if self.down else None, *(norm.module for norm in norms)]
        self.bypassed = [module for owner in owners if owner is not None for module in owner.modules()]
        """The modules whose `forward` a fused layer does not call."""

    @property
    def has_hooks(self) -> bool:
        return any(part._forward_hooks or part._forward_pre_hooks or part._backward_hooks for part in self.bypassed)


def can_fuse(layer: Any, dtype: torch.dtype) -> bool:
    """A layer of a known family, in whose fused parts nothing trains but one kind of plain adapter."""
    if not (family := family_of(layer)):
        return False
    parts = LayerParts(layer, family)
    bases = [base_of(linear) for group in parts.groups for linear in group]
    matrices = {side[ADAPTER].weight for linear in parts.adapted for side in (linear.lora_A, linear.lora_B)}
    dropouts = (m for name, m in layer.named_modules() if isinstance(m, nn.Dropout) and ".lora_dropout." not in name)
    return (
        all(map(is_fusable, parts.adapted))
        and all(type(base) is nn.Linear or isinstance(base, QUANTIZED) for base in bases)
        and all(getattr(base, "compute_dtype", dtype) == dtype for base in bases)
        and (not parts.down or parts.activation is not None)
        and all(w.requires_grad == (w in matrices) for part in parts.bypassed for w in part.parameters(recurse=False))
        and len({(linear.r[ADAPTER], linear.scaling[ADAPTER], dropout_of(linear)) for linear in parts.adapted}) <= 1
        and not any(dropout.p for dropout in dropouts)
    )
