"""Folding an adapter into its base.

The adapter was trained against the quantized weights, so those, dequantized, are what it is added to. That is exact.
Layers are converted one at a time, so memory peaks near one copy of the merged model.
"""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ltune.errors import UserError
from ltune.inference.generate import continue_rows
from ltune.model.loading.base import load_skeleton
from ltune.model.loading.experts import unpack_for_good
from ltune.model.loading.quantized import QUANTIZED
from ltune.model.memory import free_memory
from ltune.model.network import Network
from ltune.model.speed.fused_lora import ADAPTER
from ltune.run.loader import Run

log = logging.getLogger(__name__)

_STOP_TOKENS = 256


class Check(NamedTuple):
    """The exported model against the trained one, on a training prompt."""

    difference: float
    """The largest difference between two logits."""
    relative_error: float
    stopped_after: int | None
    """The length of its answer under its own generation settings, if that ended."""

    def __str__(self) -> str:
        return (
            f"Logits differ from the trained model's by at most {self.difference:.1e} (relative error "
            f"{self.relative_error:.1e})."
        )


def _probe(run: Run) -> Tensor:
    added = list(run.record.vocabulary.new_ids[:16])
    return torch.tensor([(run.record.probe + added)[-256:]])


def probe_logits(network: Network, run: Run) -> Tensor:
    with network.inference() as model:
        return model(_probe(run).to(network.device), use_cache=False).logits[0, -32:].float().cpu()


def _dense_weight(layer: Any) -> Tensor:
    """A quantized layer's weight, [out, in], with its adapter added if it has one."""
    base = getattr(layer, "base_layer", layer)
    weight = base.dequantize(base.weight).float()
    if base is not layer:
        weight.addmm_(layer.lora_B[ADAPTER].weight, layer.lora_A[ADAPTER].weight, alpha=layer.scaling[ADAPTER])
        if layer.use_dora[ADAPTER]:
            weight *= (layer.lora_magnitude_vector[ADAPTER].weight / weight.norm(dim=1))[:, None]
    return weight


@torch.no_grad()
def merge(network: Network, run: Run, dtype: torch.dtype) -> PreTrainedModel:
    """A plain model on the CPU. The network is used up."""
    model, plain = network.language_model, load_skeleton(run.tuned_config.model, run.record.vocabulary)
    for name, dense in plain.named_modules():
        layer = model.get_submodule(name) if isinstance(dense, nn.Linear | Conv1D) else None
        if isinstance(base := getattr(layer, "base_layer", layer), QUANTIZED):
            weight = _dense_weight(layer).to("cpu", dtype)
            stand_in = nn.Module()
            stand_in.weight = nn.Parameter(weight.T.contiguous() if isinstance(dense, Conv1D) else weight)
            stand_in.bias = base.bias
            model.set_submodule(name, stand_in)
    unpack_for_good(model)
    if isinstance(network.model, PeftModel):
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        if isinstance(embeddings, LoraLayer) or isinstance(head, LoraLayer):  # each gets its own change
            head = getattr(head, "base_layer", head)
            head.weight = nn.Parameter(head.weight.clone())
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model = network.model.merge_and_unload()
    state = {
        name: tensor.to("cpu", dtype) if tensor.is_floating_point() else tensor.cpu()
        for name, tensor in model.state_dict().items()
    }
    plain.load_state_dict(state, assign=True)
    embeddings, head = plain.get_input_embeddings(), plain.get_output_embeddings()
    tied = torch.equal(embeddings.weight, head.weight)
    plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = tied
    if tied:
        head.weight = embeddings.weight
    plain.generation_config = model.generation_config
    return plain


@torch.no_grad()
def check_export(folder: Path, reference: Tensor, run: Run) -> Check:
    """Load the folder as anyone would, and compare."""
    model = run.auto_class.from_pretrained(folder, trust_remote_code=run.config.model.trust_remote_code)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")
    if torch.cuda.is_available() and 1.2 * model.get_memory_footprint() < free_memory(torch.device("cuda")):
        model.cuda()  # on a CPU, half precision can take minutes over one answer
    difference = model(_probe(run).to(model.device), use_cache=False).logits[0, -32:].float().cpu() - reference
    stopped_after = None
    if run.record.is_chat:
        prompt = torch.tensor([run.record.probe], device=model.device)
        room = min(_STOP_TOKENS, (run.encoder.max_positions or 2**31) - prompt.shape[1])
        model.generation_config.max_new_tokens = room
        try:
            (answer,) = continue_rows(model, prompt, torch.ones_like(prompt))
            stopped_after = len(answer) if answer[-1] in run.record.vocabulary.stop_ids else None
        except UserError as error:
            log.warning(error)
    return Check(float(difference.abs().max()), float(difference.norm() / reference.norm()), stopped_after)
