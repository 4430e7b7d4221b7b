"""A run's model as a network: the tuned one, or the one that training started from."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ltune.config import Config, ModelConfig
from ltune.errors import is_out_of_memory, require
from ltune.hub import identify_base, load_architecture
from ltune.loading import migrations
from ltune.loading.pretrained import Pretrained
from ltune.model.hardware import HOST, default_device, hardware_of
from ltune.model.loading.adapter import load_adapter_weights
from ltune.model.loading.sharing import SharedBases
from ltune.model.loading.towers import auto_class
from ltune.model.network import Network
from ltune.model.planning.selfcheck import choose_speed_ups
from ltune.model.weights import as_tensors, gather_weights, restore_weights
from ltune.run.run import Run

log = logging.getLogger(__name__)


def auto_class_of(run: Run) -> Any:
    """The class of transformers that loads its model."""
    config = run.tuned_config if (run.result / "config.json").exists() else run.config
    return auto_class(run.config.model, load_architecture(config.model))


def load_network(
    run: Run, tuned: bool = True, dtype: torch.dtype | None = None, bases: SharedBases | None = None
) -> Network:
    """In evaluation mode, on a GPU if it fits there. Networks that are loaded with the same `bases` share weights."""
    config = run.tuned_config if tuned else run.config
    if isinstance(run, Pretrained):
        return _load_base(run, config, dtype, bases).eval()
    require(
        run.commit or config is not run.config or identify_base(config) == run.record.base,
        f"{config.model.name_or_path} is gone, or is no longer the model that this run was trained on. "
        f"Point model.name_or_path in {run.folder.config} at that model.",
    )
    if config.model.adapter:
        require(
            run.folder.parent.is_dir() or migrations.uses_original_parent(run),
            f"{run.folder.parent} is gone. Restore it, or copy the adapter that this run started from there.",
        )
    with nullcontext() if config is run.config else run.snapshot.unchanged():  # a whole model is read by name
        network = _load_base(run, replace(config, model=replace(config.model, dtype="auto")), dtype, bases)
    if tuned and run.checkpoint:
        restore_weights(network, _stored_weights(run))
    elif tuned and config.model.lora:
        lacking = load_adapter_weights(network.model, _stored_weights(run))
        require(
            not lacking,
            f"{run.result} does not fit {run.folder.config}, as in {lacking[:1]}. Undo edits to its model section.",
        )
    return network.eval()


def load_fast(
    run: Run, tuned: bool = True, bases: SharedBases | None = None, dtype: torch.dtype | None = None
) -> Network:
    """The same, with the speed-ups that pass the start-up check. That repays itself over many rows."""
    return _sped_up(load_network(run, tuned, dtype, bases), run.config.model)


def load_instead(run: Run, model: ModelConfig) -> Network:
    """Another model with the run's tokens, as `load_fast` would load it."""
    return _sped_up(_load_base(run, replace(run.config, model=model)).eval(), run.config.model)


def tuned_weights(run: Run) -> dict[str, Tensor]:
    """As a checkpoint has them."""
    return _stored_weights(run) if run.checkpoint else gather_weights(load_network(run))


def _stored_weights(run: Run) -> dict[str, Tensor]:
    assert run.snapshot.tensors is not None
    if run.checkpoint and run.chosen_step is None:
        log.info(f"The run has not exported its weights, so those of {run.checkpoint} are used.")
    return as_tensors(run.snapshot.tensors)


def _load_base(run: Run, config: Config, dtype: torch.dtype | None = None, bases: SharedBases | None = None) -> Network:
    def load_on(device: torch.device) -> Network:
        hardware, model = hardware_of(device), config.model
        chosen = dtype or (torch.float32 if run.record.dtype == "float32" else hardware.dtype)
        if model.attention == "flash_attention_2" and not hardware.has_flash_attention(chosen):
            model = replace(model, attention="auto")
        return Network.load(replace(config, model=model), run.record.vocabulary, device, chosen, bases=bases)

    if hardware_of(device := default_device()).has_own_memory:
        try:
            return load_on(device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        log.warning("The model does not fit on the GPU, so it is loaded on the CPU.")
    return load_on(HOST)


def _sped_up(network: Network, options: ModelConfig) -> Network:
    choose_speed_ups(network, replace(options, speed=replace(options.speed, compile=False)))
    return network.eval()
