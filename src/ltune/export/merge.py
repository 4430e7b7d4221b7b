"""A merged model: written a shard at a time, then loaded a layer at a time and compared with the trained one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ltune.engine.coroutines import Request
from ltune.engine.generate import complete
from ltune.engine.sampling import Sampling
from ltune.errors import UserError, require
from ltune.export.folding import Original, merged_parts
from ltune.export.offloaded import offloaded
from ltune.export.shards import fits_one_shard, save_in_shards
from ltune.hub import hub_options, load_architecture
from ltune.loading.networks import auto_class_of, load_network
from ltune.model.host_memory import returning_large_blocks
from ltune.model.loading.base import load_base, load_skeleton
from ltune.model.loading.generation import for_export
from ltune.model.loading.prequantized import stored_quantization
from ltune.model.network import Network
from ltune.run.run import Run

log = logging.getLogger(__name__)

Base = Literal["dequantized", "original"]
_STOP_TOKENS = 256
_POSITIONS = 32
"""Logits are compared at so many."""


class LogitCheck(NamedTuple):
    """The exported model against the trained one, on a training prompt."""

    difference: float
    """The largest difference between two logits."""
    relative_error: float

    def __str__(self) -> str:
        return (
            f"Logits differ from the trained model's by at most {self.difference:.1e} (relative error "
            f"{self.relative_error:.1e})."
        )


def _report_stop(network: Network, run: Run) -> None:
    """The trained model answers, since the export would be read from disk again for each token."""
    try:
        answer = complete(network, Request(run.record.probe, Sampling(_STOP_TOKENS)))
    except UserError as error:
        log.warning(error)
        return
    if answer.stopped:
        log.info(f"The model answered a training prompt and stopped by itself after {len(answer.tokens)} tokens.")
    else:
        log.warning(f"The model did not end its answer to a training prompt within {len(answer.tokens)} tokens.")


@contextmanager
def _original_weights(run: Run, base: Base, dtype: torch.dtype, scratch: Path) -> Iterator[Original | None]:
    options = run.config.model
    if base == "dequantized" or not options.quantization:
        yield None
    elif options.adapter and options.adapter.merge:  # these are in no file
        cpu = torch.device("cpu")
        yield load_base(replace(options, quantization=None), run.record.vocabulary, cpu, dtype, cpu).get_parameter
    else:
        arguments = {"config": load_architecture(options), "dtype": dtype, **hub_options(options)}
        with offloaded(auto_class_of(run), options.name_or_path, scratch, **arguments) as model:
            yield model.weight


def _exported_logits(folder: Path, ids: Tensor, run: Run) -> Tensor:
    """With the folder's files alone, as anyone would load them."""
    options = {"trust_remote_code": run.config.model.trust_remote_code}
    with offloaded(auto_class_of(run), folder, folder, **options) as export:
        if export.missing_keys:
            raise RuntimeError(f"The merged model lacks {export.missing_keys[0]}, and was not kept.")
        if getattr(export.model.config.get_text_config(), "attn_logit_softcapping", None):
            export.model.set_attn_implementation("eager")
        return export.logits(ids)[0, -_POSITIONS:].float().cpu()


def save_merged(run: Run, folder: Path, base: Base) -> LogitCheck:
    """Its weights and settings, without the tokenizer. Beside the model as it was trained, memory holds one shard."""
    record, options = run.record, run.tuned_config.model
    require(
        base == "dequantized" or not stored_quantization(load_architecture(options)),
        f"--base original: {options.name_or_path} came quantized, and has no other weights. Remove it.",
    )
    dtype: torch.dtype = getattr(torch, record.dtype)
    network = load_network(run, dtype=dtype)
    ids = torch.tensor([[*record.probe, *record.vocabulary.new_ids[:16]][-256:]], device=network.device)
    with network.inference() as model:
        trained = model(ids, use_cache=False).logits[0, -_POSITIONS:].float().cpu()
    skeleton = load_skeleton(options, record.vocabulary).to(dtype)
    skeleton.generation_config = for_export(model.generation_config, record.vocabulary)
    if record.is_chat:
        _report_stop(network.keep_dense() if fits_one_shard(skeleton) else network, run)
    folder.mkdir()
    with returning_large_blocks():
        with _original_weights(run, base, dtype, folder) as original:
            save_in_shards(skeleton, merged_parts(network, skeleton, original), folder)
        model.to_empty(device="meta")
        difference = _exported_logits(folder, ids, run) - trained
    check = LogitCheck(float(difference.abs().max()), float(difference.norm() / trained.norm()))
    quantization = options.quantization
    is_exact = dtype == torch.float32 and (not quantization or quantization.compute_dtype in ("auto", "float32"))
    if not ((base == "original" and quantization) or check.relative_error < (1e-3 if is_exact else 0.1)):
        raise RuntimeError(f"The merged model is not the trained one, and was not kept. {check}")
    return check
