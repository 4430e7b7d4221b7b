"""Whether a config still describes the run that wrote a checkpoint."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ltune.config import Config
from ltune.config.schema import flatten
from ltune.errors import UserError
from ltune.hub import identify_base
from ltune.run.folder import RunFolder

log = logging.getLogger(__name__)

_SHAPE = tuple(
    f"model.lora.{key}" for key in ("r", "alpha", "target_modules", "modules_to_save", "bias", "use_rslora", "use_dora")
)
_MODEL_KEYS = (
    *_SHAPE,
    "model.from_scratch",
    "model.quantization.type",
    "model.quantization.double_quant",
    "model.quantization.experts",
    "model.load_as",
    "model.adapter.merge",
    "objective",
)
_TOWER_KEYS = ("model.train_projector", "model.tower_adapter")
_ORDER_KEYS = (
    "data.global_batch_size",
    "trainer.accumulate_grad_batches",
    "data.shuffle",
    "data.packing",
    "data.streaming",
)
_HARMLESS_DATA_KEYS = (
    *("data.micro_batch", "data.cache_dir", "data.image_store_gib", "data.preprocessing_workers"),
    *("data.max_val", "data.val.", "data.val_score"),
)


def settings_of(config: Config, trainer_options: dict[str, Any]) -> dict[str, Any]:
    """By their dotted keys."""
    name, arguments = config.objective_part
    return flatten(asdict(config) | {"objective": arguments, "trainer": trainer_options}) | {"objective": name}


def describe(
    config: Config, trainer_options: dict[str, Any], data_fingerprint: str | None, adapter: str | None
) -> dict[str, Any]:
    """`settings` are for telling what changed. `identity` holds what must not, by content rather than by path."""
    settings = settings_of(config, trainer_options)
    order = {key: settings[key] for key in (*_ORDER_KEYS, "optimizer.name") if key in settings}
    if settings.get("objective.updates", 1) != 1:
        order["objective.updates"] = settings["objective.updates"]
    if config.data.packing:
        order["data.cutoff_len"] = config.data.cutoff_len
    identity = {
        "model": {"model.name_or_path": identify_base(config), "model.adapter": adapter}
        | {key: settings.get(key) for key in _MODEL_KEYS}
        | {key: True for key in _TOWER_KEYS if settings[key]},
        "order": order | {"seed_everything" if config.data.seed is None else "data.seed": config.data_seed},
        "data": data_fingerprint,
    }
    return {"settings": settings, "identity": identity}


def _changes(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    def short(value: Any) -> str:
        text = "null" if value is None else str(value)
        return text if len(text) <= 80 else f"{text[:30]}...{text[-45:]}"

    keys = [key for key in before | now if before.get(key) != now.get(key)]
    keys = [key for key in keys if {} not in (before.get(key), now.get(key))]  # its entries are listed on their own
    return {key: f"{key}: {short(before.get(key))} -> {short(now.get(key))}" for key in keys}


def check_resume(
    saved: dict[str, Any], current: dict[str, Any], path: Path, training: bool, misread: bool = False
) -> None:
    """Refuse what would make it another run, by name. Report the other changes, which are applied.

    `misread` says that a corrected reading of the same files explains other tokens.
    """
    before, now = saved["identity"], current["identity"]
    settings, refused = _changes(saved["settings"], current["settings"]), _changes(before["model"], now["model"])
    if base := refused.get("model.name_or_path"):
        named = [settings[key] for key in ("model.name_or_path", "model.revision") if key in settings]
        refused["model.name_or_path"] = (
            "; ".join(named) or f"{base} (its files changed; model.revision can pin a commit)"
        )
    if training:
        refused |= _changes(before["order"], now["order"])
        if before["data"] != now["data"]:
            causes = {
                key: change
                for key, change in settings.items()
                if key.startswith(("data.", "tokenizer."))
                and key != "data.val"
                and not key.startswith(_HARMLESS_DATA_KEYS)
                and not (
                    misread and key in ("data.on_error", "data.ignore_keys")
                )  # the ways past rows that are now bad
            }
            refused |= causes or (
                {} if refused or misread else {"data.train": "data.train: its contents, or their tokens, changed"}
            )
    if refused:
        run = RunFolder.of_checkpoint(path).path
        start = (
            "--model.adapter.name_or_path {}/adapter"
            if saved["settings"].get("model.lora.r")
            else "--model.name_or_path {}/model"
        )
        raise UserError(
            "\n  ".join([f"{path} belongs to a run with other settings:", *refused.values()])
            + f"\nUndo that, or start a new run from its weights, with a new --output_dir and\n  {start.format(run)}"
            + f"\n(`ltune export {run} --format adapter` writes them if that run did not finish.)"
        )
    if misread:
        log.info(
            "The release that wrote this checkpoint misread some rows of data.train. "
            "Training goes on from the stored state, with the right tokens."
        )
    for key, change in settings.items():
        if training and key != "output_dir":
            log.info(f"Changed since the checkpoint, and applied: {change}")
