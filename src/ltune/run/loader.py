"""A run folder, opened: finished or interrupted, wherever it has been moved."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ltune.config import Config, ModelConfig
from ltune.config.files import read_config
from ltune.data.datamodule import DataModule
from ltune.data.tokens.encode import Encoder
from ltune.errors import UserError, is_out_of_memory, require
from ltune.hub import identify_adapter, identify_base, load_architecture
from ltune.model.device import fast_dtype
from ltune.model.loading.adapter import misfits
from ltune.model.loading.prequantized import stored_quantization
from ltune.model.loading.sharing import SharedBases
from ltune.model.loading.towers import auto_class
from ltune.model.network import Network
from ltune.model.planning.selfcheck import choose_speed_ups
from ltune.model.weights import digest_of, gather_weights, read_tensors, restore_weights, stored_tensors
from ltune.run.checkpoint_io import read_checkpoint
from ltune.run.folder import RunFolder, RunRecord
from ltune.run.parent import from_copy
from ltune.run.resume import find_checkpoint

log = logging.getLogger(__name__)


class Run:
    """The result of a `fit`, with the template, system prompt and columns that it was trained with."""

    def __init__(
        self,
        path: str | Path,
        written: Config | None = None,
        record: RunRecord | None = None,
        trust_code: bool = False,
        step: int | None = None,
        bases: SharedBases | None = None,
    ) -> None:
        """Without `trust_code`, no dotted path in the folder's config is imported.

        With a `step`, the tuned weights are those of that checkpoint. Runs with the same `bases` share weights.
        """
        self.folder, self.chosen_step, self._bases = RunFolder(Path(path).expanduser().resolve()), step, bases
        self.record = record or self.folder.read_record()
        self.written = written or read_config(self.folder.config)
        """The config as it stands in the folder."""
        self._usable, self.withheld = (self.written, {}) if trust_code else self.written.without_own_code()
        """The paths that are not imported, by their keys."""

    @property
    def result(self) -> Path:
        """Where the trained weights are exported."""
        return self.folder.adapter if self.written.model.lora else self.folder.model

    @property
    def commit(self) -> str | None:
        """The base model's commit, if it is on the Hub."""
        return None if self.record.base.startswith("local-") else self.record.base

    @cached_property
    def config(self) -> Config:
        """The config, pinned to the base model's commit and pointing at the folder's own copies."""
        config = from_copy(self._usable, self.folder)
        template = "none" if config.tokenizer.chat_template == "none" else None
        return replace(
            config,
            output_dir=str(self.folder.path),
            model=replace(config.model, revision=self.commit or config.model.revision),
            tokenizer=replace(config.tokenizer, name_or_path=str(self.folder.tokenizer), chat_template=template),
        )

    @cached_property
    def checkpoint(self) -> Path | None:
        """Where the weights are if the run has not exported them, or if a step was chosen."""
        if self.chosen_step is not None:
            steps = self.folder.saved_steps()
            require(
                self.chosen_step in steps,
                f"{self.folder.path} has no checkpoint of step {self.chosen_step}. "
                f"It has: {', '.join(map(str, steps)) or 'none'}. checkpoint.keep decides how many stay.",
            )
            return self.folder.checkpoint(self.chosen_step)
        if self.record.exported_step is not None and self.result.is_dir():
            return None
        last = find_checkpoint("last", self.folder)
        require(last, f"{self.folder.path} has neither exported weights nor a checkpoint. Run `ltune fit` first.")
        assert last
        best = read_checkpoint(last)["ltune"]["best_step"]
        path = self.folder.checkpoint(best) if best in self.folder.saved_steps() else last
        log.info(f"The run has not exported its weights, so those of {path} are used.")
        return path

    @cached_property
    def step(self) -> int:
        """The update that the tuned weights come from."""
        return read_checkpoint(self.checkpoint)["global_step"] if self.checkpoint else self.record.exported_step or 0

    @cached_property
    def digest(self) -> str:
        """Of the tuned weights. Scores and exports carry it, and so belong to those weights alone."""
        if self.checkpoint:
            return digest_of(read_checkpoint(self.checkpoint)["state_dict"].values())
        return digest_of(stored_tensors(self.result))

    def is_scored_by(self, results: dict[str, Any]) -> bool:
        """Whether an evaluation is of the present weights."""
        weights = results.get("weights", self.digest if self.record.format_version == 1 else None)
        return (results["step"], weights) == (self.step, self.digest)

    @cached_property
    def tuned_config(self) -> Config:
        """When all weights were trained and exported, they stand on their own."""
        if self.config.model.lora or self.checkpoint:
            return self.config
        model = replace(
            self.config.model, name_or_path=str(self.result), config_name_or_path=None, from_scratch=False, adapter=None
        )
        return replace(self.config, model=model)

    @cached_property
    def encoder(self) -> Encoder:
        for name, _ in self.record.tokenizer.items() - self.folder.tokenizer_digests().items():
            raise UserError(f"{self.folder.tokenizer / name} has changed since training. Copy it from {self.result}.")
        encoder = Encoder(self.tuned_config)
        require(
            encoder.tokenizer.has_own_template or self.written.tokenizer.chat_template == "none",
            f"{self.folder.tokenizer} has lost its chat_template.jinja. Copy it back from {self.result}.",
        )
        return encoder

    @cached_property
    def auto_class(self) -> Any:
        """The class of transformers that loads this model."""
        config = self.tuned_config if (self.result / "config.json").exists() else self.config
        return auto_class(self.config.model, load_architecture(config.model))

    def load(self, tuned: bool = True, dtype: torch.dtype | None = None, quantized: bool = True) -> Network:
        """The tuned model or the one that training started from, in evaluation mode, on a GPU if it fits there."""
        config = self.tuned_config if tuned else self.config
        require(
            self.commit or config is not self.config or identify_base(config) == self.record.base,
            f"{config.model.name_or_path} is gone, or is no longer the model that this run was trained on. "
            f"Point model.name_or_path in {self.folder.config} at that model.",
        )
        require(
            quantized or not stored_quantization(load_architecture(config.model)),
            f"--base original: {config.model.name_or_path} came quantized, and has no other weights. Remove it.",
        )
        self._check_parent(config)
        model = replace(config.model, dtype="auto", quantization=config.model.quantization if quantized else None)
        network = self._load_base(replace(config, model=model), dtype)
        if tuned and self.checkpoint:
            restore_weights(network, read_checkpoint(self.checkpoint)["state_dict"])
        elif tuned and model.lora:
            lacking = misfits(network.model, read_tensors(self.result / "adapter_model.safetensors"))
            require(
                not lacking,
                f"{self.result} does not fit {self.folder.config}, as in {lacking[:1]}. "
                "Undo edits to its model section.",
            )
        return network.eval()

    def weights(self) -> dict[str, torch.Tensor]:
        """The tuned ones, as a checkpoint has them."""
        return read_checkpoint(self.checkpoint)["state_dict"] if self.checkpoint else gather_weights(self.load())

    def explain_withheld(self, has_other_rows: bool) -> None:
        """Say how scores differ without the run's own code, or refuse where its rows cannot be had without it."""
        trust = "If you trust that code, add --trust_code."
        require(
            has_other_rows or "data.transform" not in self.withheld,
            f"This run's rows go through {self.withheld.get('data.transform')}, which is not imported unasked. {trust}",
        )
        effects = {
            "objective": "the loss here is next_token",
            "datamodule": "ltune's own reads the rows",
            "data.transform": "the rows are taken as they are",
        }
        for key in effects.keys() & self.withheld.keys():
            log.warning(f"This run's {key} is {self.withheld[key]}, which is not imported, so {effects[key]}. {trust}")

    def check_held_out(self, data: DataModule) -> None:
        require(
            not data.config.data.val_size or data.fingerprint == self.record.data_fingerprint,
            "The training data has changed since the run, so its held-out rows cannot be found again. "
            "Restore it, or give --data (to validate: --data.val).",
        )

    def _check_parent(self, config: Config) -> None:
        """A run of the first release has no copy of the adapter that it started from."""
        if not (adapter := config.model.adapter) or self.folder.parent.is_dir():
            return
        require(
            self.record.format_version == 1,
            f"{self.folder.parent} is gone. Restore it, or copy the adapter that this run started from there.",
        )
        if not (last := find_checkpoint("last", self.folder)):
            log.warning(
                f"Without a checkpoint, nothing tells whether {adapter.name_or_path} has changed since this run."
            )
            return
        require(
            identify_adapter(config) == read_checkpoint(last)["ltune"]["run"]["identity"]["model"]["model.adapter"],
            f"{adapter.name_or_path} is gone, or is no longer the adapter that this run started from. "
            f"Point model.adapter in {self.folder.config} at that adapter.",
        )

    def _load_base(self, config: Config, dtype: torch.dtype | None) -> Network:
        def load_on(device: torch.device, model: ModelConfig) -> Network:
            chosen = dtype or (torch.float32 if self.record.dtype == "float32" else fast_dtype(device))
            return Network.load(replace(config, model=model), self.record.vocabulary, device, chosen, bases=self._bases)

        if torch.cuda.is_available():
            try:
                return load_on(torch.device("cuda"), config.model)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            log.warning("The model does not fit on the GPU, so it is loaded on the CPU.")
        needs_cuda = config.model.attention == "flash_attention_2"
        return load_on(torch.device("cpu"), replace(config.model, attention="auto") if needs_cuda else config.model)

    def load_fast(self, tuned: bool = True) -> Network:
        """The same, with the speed-ups that pass the start-up check. That repays itself over many rows."""
        return self._sped_up(self.load(tuned))

    def load_instead(self, model: ModelConfig) -> Network:
        """Another model with the run's tokens, as `load_fast` would load it."""
        return self._sped_up(self._load_base(replace(self.config, model=model), None).eval())

    def _sped_up(self, network: Network) -> Network:
        choose_speed_ups(network, replace(self.config.model, speed=replace(self.config.model.speed, compile=False)))
        return network.eval()
