"""A run folder, opened: finished or interrupted, wherever it has been moved. `ltune.loading` loads what it holds."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ltune.config import Config
from ltune.errors import UserError, require
from ltune.run.config_file import read_config
from ltune.run.folder import RunFolder, RunRecord
from ltune.run.parent import from_copy
from ltune.run.snapshot import Snapshot

TRUST = "If you trust that code, add --trust_code (in Python: trust_code=True)."


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Run:
    """An immutable view of a `fit`'s result, with the template, system prompt and columns that it was trained with."""

    folder: RunFolder
    record: RunRecord
    written: Config
    """The config as it stands in the folder."""
    trust_code: bool
    chosen_step: int | None
    _is_own_config: bool

    def __init__(
        self,
        path: str | Path,
        trust_code: bool = False,
        *,
        step: int | None = None,
        written: Config | None = None,
        record: RunRecord | None = None,
        snapshot: Snapshot | None = None,
    ) -> None:
        """Without `trust_code`, nothing that the folder names is run: neither a dotted path nor the model's own code.

        With a `step`, the tuned weights are those of that checkpoint. The other arguments stand for what the folder
        does not hold yet. A `written` config is the caller's own, so its `trust_remote_code` holds.
        """
        folder = RunFolder(Path(path).expanduser().resolve())
        vars(self).update(
            folder=folder,
            record=record or folder.read_record(),
            written=written or read_config(folder.config),
            trust_code=trust_code,
            chosen_step=step,
            _is_own_config=written is not None,
        )
        if snapshot:
            vars(self)["snapshot"] = snapshot

    def __repr__(self) -> str:
        return f"Run({str(self.folder.path)!r})"

    def replaced(self, **changes: Any) -> "Run":
        """A view of the same folder with another `written`, `record` or `snapshot`."""
        kept: dict[str, Any] = {
            "written": self.written,
            "record": self.record,
            "snapshot": vars(self).get("snapshot"),
        }
        other = Run(self.folder.path, self.trust_code, step=self.chosen_step, **kept | changes)
        vars(other)["_is_own_config"] = self._is_own_config
        return other

    @property
    def result(self) -> Path:
        """Where the trained weights are exported."""
        return self.folder.adapter if self.written.model.lora else self.folder.model

    @property
    def is_retriever(self) -> bool:
        return self.written.is_retriever

    @property
    def commit(self) -> str | None:
        """The base model's commit, if it is on the Hub."""
        return None if self.record.base.startswith("local-") else self.record.base

    @property
    def withheld(self) -> dict[str, str]:
        """The dotted paths that are not imported, by their keys."""
        return {} if self.trust_code else self.written.without_own_code()[1]

    @cached_property
    def config(self) -> Config:
        """The config, pinned to the base model's commit and pointing at the folder's own copies.

        Whatever loads a model or a tokenizer starts from it, so this is where the model's own code is refused.
        """
        require(
            self.trust_code or self._is_own_config or not self.written.model.trust_remote_code,
            f"{self.folder.config} has model.trust_remote_code, which runs Python code from "
            f"{self.written.model.name_or_path} and from the run's folder. {TRUST}",
        )
        config = from_copy(self.written if self.trust_code else self.written.without_own_code()[0], self.folder)
        template = "none" if config.tokenizer.chat_template == "none" else None
        return replace(
            config,
            output_dir=str(self.folder.path),
            model=replace(config.model, revision=self.commit or config.model.revision),
            tokenizer=replace(config.tokenizer, name_or_path=str(self.folder.tokenizer), chat_template=template),
        )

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
    def snapshot(self) -> Snapshot:
        """The tuned weights as they are when first asked for. Training on does not change them."""
        return Snapshot.take(self.folder, self.result, self.chosen_step)

    @property
    def checkpoint(self) -> Path | None:
        """Where the weights are if the run has not exported them, or if a step was chosen."""
        return self.snapshot.checkpoint

    @property
    def step(self) -> int:
        """The update that the tuned weights come from."""
        return self.snapshot.step

    @property
    def digest(self) -> str:
        """Of the tuned weights. Scores and exports carry it, and so belong to those weights alone."""
        return self.snapshot.digest

    def is_scored_by(self, results: dict[str, Any]) -> bool:
        """Whether an evaluation is of the present weights."""
        return (results["step"], results["weights"]) == (self.step, self.digest)

    @property
    def loss_name(self) -> str:
        """Next-token loss stands in for an objective that is withheld, and then goes by its own name."""
        return "next_token" if "objective" in self.withheld else "loss"

    def require_transform(self) -> None:
        """Rows that skip it are not the kind that the model was trained on."""
        if path := self.withheld.get("data.transform"):
            raise UserError(f"This run's rows go through {path}, which is not imported unasked. {TRUST}")
