"""A model whose predictions another learns, and the store of what it has said of fixed rows.

Its last hidden states and its head give its logits, at a small fraction of their size. With both on disk, a later epoch
or a later run does not load the rest of it.
"""

import logging
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from ltune.atomic import replacing
from ltune.errors import UserError, first_line
from ltune.memo import Memo
from ltune.model import batches
from ltune.model.device import to_device
from ltune.model.hardware import Hardware, hardware_of
from ltune.model.kernels.cross_entropy import Fused, Head
from ltune.model.kernels.divergence import LEAST_POSITIONS, Logits
from ltune.model.kernels.matmuls import onednn_matmul, torch_matmul
from ltune.model.network import Network
from ltune.model.output import Output
from ltune.objectives.reference import key_of
from ltune.types import Sequence

log = logging.getLogger(__name__)

States = NDArray[np.uint8]
"""[trained tokens, bytes of one state]. numpy has no bfloat16."""


class TeacherOptions(NamedTuple):
    name: str
    quantization: str | None
    store_bytes: int


class TeacherSize(NamedTuple):
    weights: int
    """In bytes, as is what a layer needs for a token."""
    layer: int
    tokens: int
    max_positions: int | None

    def needs(self, hardware: Hardware) -> int:
        """Beside the student, which is idle while the teacher reads, but not while their logits are compared."""
        logits = 3 * 4 * max(LEAST_POSITIONS * self.tokens, hardware.chunk_logits)
        return self.weights + max(hardware.micro_batch_tokens * self.layer, logits)


class Teacher:
    def __init__(
        self,
        load: Callable[[], Network],
        identity: str,
        size: TeacherSize,
        tokens: int,
        folder: Path,
        store_bytes: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`identity` is of all that decides what it computes. `tokens` is how many it shares with its student."""
        self._load, self.identity, self.size, self.tokens = load, identity, size, tokens
        self._head_file = folder / f"teacher-{identity}.safetensors"
        self._memo = Memo(self._head_file.with_suffix(".sqlite"), "states", "the teacher's hidden states")
        self._store_bytes, self._device, self._dtype = store_bytes, device, dtype
        self._is_full = not store_bytes

    @cached_property
    def _network(self) -> Network:
        return self._load()

    @cached_property
    def _head(self) -> Head | None:
        """None for a model that does more to its logits than a `Head` can. Its logits then stand for its states."""
        hardware = hardware_of(self._device)
        matmul = onednn_matmul if hardware.gains_from_onednn(self._dtype) else torch_matmul
        if self._store_bytes and self._head_file.exists():
            try:
                parts = safetensors.torch.load_file(self._head_file)
            except (OSError, safetensors.SafetensorError) as error:
                raise UserError(f"{self._head_file} is damaged ({first_line(error)}). Delete it.") from None
            multiplier, softcap = parts["scales"].tolist()
            head = Head(parts["weight"], hardware.chunk_logits, parts.get("bias"), multiplier, softcap or None)
        elif "fused_loss" in self._network.speed_ups:
            head = Head.of(self._network.language_model, matmul, hardware.chunk_logits)
        else:
            return None
        weight = head.weight.detach().to(self._device, self._dtype)
        bias = None if head.bias is None else head.bias.detach().to(self._device)
        return head._replace(weight=weight, bias=bias, matmul=matmul)

    def with_states(self, sequences: list[Sequence]) -> list[Sequence]:
        """Each with the `teacher` among its extras. A sampled answer never comes again, so it is not stored."""
        by_key = {key_of(sequence): sequence for sequence in sequences}
        fixed = [key for key, sequence in by_key.items() if sequence.imitated and self._store_bytes and self._head]
        known = {
            key: np.frombuffer(stored, np.uint8).reshape(int(by_key[key].trained.sum()), -1)
            for key, stored in zip(fixed, self._memo.recall(fixed) if fixed else [], strict=True)
            if stored
        }
        if missing := [sequence for key, sequence in by_key.items() if key not in known]:
            computed = self._compute(missing)
            self._store({key: computed[key].tobytes() for key in fixed if key in computed})
            known |= computed
        return [s._replace(extras={**s.extras, "teacher": known[key_of(s)]}) for s in sequences]

    @torch.no_grad()
    def _compute(self, sequences: list[Sequence]) -> dict[bytes, States]:
        network, found = self._network, dict[bytes, States]()

        def read(output: Output) -> list[States]:
            predictions = output.predictions
            states = predictions.hidden if isinstance(predictions, Fused) else predictions.all_logits
            states = states.index_select(0, output.token_slots).to(self._dtype).cpu().view(torch.uint8)
            return np.split(states.numpy(), np.cumsum([s.trained.sum() for s in output.sequences])[:-1])

        tokens = network.hardware.micro_batch_tokens
        for batch in network.split([(sequence,) for sequence in sequences], batches.Budget(tokens, tokens)):
            # A student may sample from its head's padding, for which the teacher has no embedding.
            own = [s._replace(ids=np.where(s.ids < self.tokens, s.ids, network.vocabulary.pad_id)) for s in batch]
            found |= zip(map(key_of, batch), network(own, read), strict=True)
        return found

    def _store(self, states: dict[bytes, bytes]) -> None:
        if self._is_full or not states or not (head := self._head):
            return
        used = head.weight.nbytes + (self._memo.path.stat().st_size if self._memo.path.exists() else 0)
        if used + sum(map(len, states.values())) > self._store_bytes:
            self._is_full = True
            log.info(
                f"The teacher's store has reached objective.store_gib, which is {self._store_bytes / 2**30:g}. "
                "The teacher reads the other rows again in each epoch."
            )
            return
        if not self._head_file.exists():
            scales = torch.tensor([head.multiplier, head.softcap or 0], dtype=torch.float64)
            parts = {"weight": head.weight.contiguous(), "scales": scales}
            with replacing(self._head_file) as partial:
                safetensors.torch.save_file(parts | ({} if head.bias is None else {"bias": head.bias}), partial)
        self._memo.remember(states)

    def logits(self, sequences: list[Sequence]) -> Logits:
        """For their trained tokens, one sequence after another. They must come from `with_states`."""
        states: Tensor = to_device(np.concatenate([s.extras["teacher"] for s in sequences]), self._device)
        states, head = states.view(self._dtype), self._head
        return lambda chunk: head(states[chunk]) if head else states[chunk].to(torch.float32, copy=True)
