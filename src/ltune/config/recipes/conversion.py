"""From another trainer's flat recipe to an ltune config that trains the same way, that trainer's defaults included."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import PurePath
from typing import Any

from ltune.config.presets import dataset_sources
from ltune.config.recipes.foreign import OPTIONS, SYSTEMS
from ltune.config.recipes.preference import guess_objective, preference_keys
from ltune.config.schema import nest
from ltune.errors import did_you_mean, require

# All four build on transformers' TrainingArguments.
_COMMON_DEFAULTS: dict[str, Any] = {
    "learning_rate": 5e-5,
    "lr_scheduler_type": "linear",
    "warmup_ratio": 0.0,
    "num_train_epochs": 3,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "save_strategy": "steps",
    "save_steps": 500,
}
_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_DEFAULTS: dict[str, dict[str, Any]] = {
    "handbook": {
        "model.lora.r": 16,
        "model.lora.alpha": 32,
        "model.lora.dropout": 0.05,
        "model.lora.target_modules": None,
        "data.train_on": "all",
        "data.packing": True,
    },
    "llara": {
        "objective": "llama2vec",
        "model.lora.r": 64,
        "model.lora.alpha": 16,
        "model.lora.dropout": 0.1,
        "model.lora.target_modules": _PROJECTIONS,
        "data.cutoff_len": 512,
    },
    "flame": {"model.from_scratch": True, "tokenizer.name_or_path": "mistralai/Mistral-7B-v0.1", "data.packing": True},
    "form": {"data.train_on": "all"},
}
_SECTION_ORDER = (
    *("output_dir", "seed_everything", "objective", "model", "tokenizer"),
    *("data", "optimizer", "checkpoint", "export", "trainer"),
)
_LOGGERS = {"tensorboard": "TensorBoardLogger", "wandb": "WandbLogger"}
_OLDER_NAMES = (
    *("overwrite_output_dir", "logging_dir", "group_by_length", "save_safetensors", "no_cuda", "dispatch_batches"),
    *("ddp_timeout", "auto_insert_empty_system_msg", "text_column", "dataset_text_field", "dataset_kwargs", "varlen"),
    *("eos_token", "lora_task_type", "dataset_config", "dataset_train_split", "dataset_test_split", "dataset_configs"),
    *("hub_model_revision", "padding_free", "precompute_ref_log_probs"),
)


_MIXTURE_NAMES, _DATASET_NAMES = ("datasets", "seed", "test_split_size"), ("id", "config", "split", "columns", "weight")
_COLUMNS = {
    frozenset({"messages"}): {"messages": "messages"},
    frozenset({"text"}): {"text": "text"},
    frozenset({"prompt", "completion"}): {"prompt": "prompt", "response": "completion"},
}


def _is_file(path: str) -> bool:
    return bool(re.search(r"(?i)\.(jsonl?|ndjson|[ct]sv|txt|parquet|xlsx)(\.\w+)?$", path))


def _source(path: str, **options: Any) -> dict[str, Any]:
    """A file is its own one split."""
    absent = ("split", "subset") if _is_file(path) else ()
    return {"path": path} | {key: value for key, value in options.items() if value is not None and key not in absent}


def detect_system(recipe: dict[str, Any]) -> str:
    votes = Counter(system for name in recipe if name in OPTIONS and (system := OPTIONS[name].system))
    ranked = votes.most_common(2)
    require(
        ranked and (len(ranked) == 1 or ranked[0][1] > ranked[1][1]),
        f"The recipe's names do not tell which trainer it is for. Add --system with one of {', '.join(SYSTEMS)}.",
    )
    return ranked[0][0]


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return list(value or [])


class Conversion:
    """`config` is the result, and `left_out` says what has no counterpart and why."""

    def __init__(
        self,
        recipe: dict[str, Any],
        system: str,
        devices: int,
        other_names: Collection[str],
        base_of: Callable[[str, str], str | None],
        objective: str | None = None,
    ) -> None:
        """`other_names` are known and have no counterpart. `base_of` gives an adapter's base, or None for a model."""
        known = [*OPTIONS, *other_names, *_OLDER_NAMES]
        for name in recipe:
            require(name in known, f"No such trainer has an option {name}.{did_you_mean(name, known)}")
        self._given = {name: value for name, value in recipe.items() if value is not None}
        self._recipe, self._system = _COMMON_DEFAULTS | self._given, system
        self.left_out = {name: "ltune has no counterpart" for name in self._given if name not in OPTIONS}
        self._keys = dict(_DEFAULTS[system])
        for name, value in self._recipe.items():
            if name in OPTIONS and (convert := OPTIONS[name].convert):
                self._keys[OPTIONS[name].key] = convert(value)
        self._model(base_of)
        self._tuning()
        self._data()
        self._preferences(objective or guess_objective(self._given))
        self._updates(devices)
        self._precision()
        self._outputs()
        ordered = sorted(self._keys, key=lambda key: _SECTION_ORDER.index(key.partition(".")[0]))
        self.config = nest({key: self._keys[key] for key in ordered})

    def _drop(self, prefix: str, reason: str) -> None:
        for key in [key for key in self._keys if key.startswith(prefix)]:
            del self._keys[key]
        self.left_out |= {
            n: reason for n in self._given if n in OPTIONS and OPTIONS[n].convert and OPTIONS[n].key.startswith(prefix)
        }

    def _model(self, base_of: Callable[[str, str], str | None]) -> None:
        recipe, keys = self._recipe, self._keys
        if "model_selection" in recipe:
            name = "-".join(
                str(recipe[part]) for part in ("model_selection", "model_version_selection") if part in recipe
            )
            keys["model.name_or_path"] = f"{name}-hf" if name == "meta-llama/Llama-2-7b" else name
        name = keys.get("model.name_or_path", "")
        require(name, "The recipe names no model. Add model_name_or_path.")
        if self._system == "handbook" and (base := base_of(name, keys.get("model.revision", "main"))):
            keys["model.adapter"] = {
                "name_or_path": name,
                "revision": keys.get("model.revision", "main"),
                "merge": True,
            }
            keys |= {"model.name_or_path": base, "model.revision": str(recipe.get("base_model_revision", "main"))}
        elif "base_model_revision" in recipe:
            self.left_out["base_model_revision"] = f"{name} was not found to be an adapter"
        if "cache_dir" in recipe and self._system != "flame":
            keys["model.cache_dir"] = recipe["cache_dir"]
        for option in recipe.keys() & {"token", "hf_hub_token"}:
            self.left_out[option] = "set HF_TOKEN in the environment instead"

    def _tuning(self) -> None:
        recipe = self._recipe
        require(
            not (recipe.get("load_in_4bit") and recipe.get("load_in_8bit")),
            "load_in_4bit and load_in_8bit are both set. Keep one.",
        )
        if recipe.get("load_in_4bit"):
            self._keys.setdefault("model.quantization.type", "nf4")
        else:
            self._drop("model.quantization.", "load_in_4bit is off")
            self._keys["model.quantization"] = {"type": "int8"} if recipe.get("load_in_8bit") else None
        if not recipe.get("use_peft", recipe.get("use_lora", self._system in ("llara", "form"))):
            self._drop("model.lora.", "LoRA is off")
            self._drop("export.merge", "LoRA is off")
            self._keys["model.lora"] = None
        elif isinstance(saved := self._keys.get("model.lora.modules_to_save"), str):
            self._keys["model.lora.modules_to_save"] = [saved]

    def _data(self) -> None:
        recipe, train, val = self._recipe, [], []
        if self._system == "flame" and "cache_dir" in recipe:
            train = [recipe["cache_dir"]]
            self.left_out |= dict.fromkeys(
                recipe.keys() & {"dataset", "dataset_name", "split"}, "cache_dir holds the data"
            )
        elif "dataset_mixer" in recipe:
            for split in _listed(recipe.get("dataset_splits", "train,test")):
                require(
                    "train" in split or "test" in split,
                    f"dataset_splits: {split} has neither train nor test in its name.",
                )
                for path, fraction in recipe["dataset_mixer"].items():
                    if "train" in split:
                        train.append(_source(path, split=split, fraction=fraction))
                    elif _is_file(path):
                        self.left_out[f"the split {split} of {path}"] = "a file has no splits. Set data.val_size"
                    else:
                        val.append(_source(path, split=split))
        elif "dataset_mixture" in recipe:
            train = self._mixture(recipe["dataset_mixture"])
        elif "dataset" in recipe:
            paths = _listed(recipe["dataset"])
            train = [{"path": path} for path in paths]
            for option, key in (("dataset_name", "subset"), ("split", "split")):
                values = _listed(recipe.get(option))
                require(
                    len(values) in (0, 1, len(paths)), f"{option} has {len(values)} entries for {len(paths)} datasets."
                )
                for source, value in zip(train, values * len(paths), strict=False):
                    source |= _source(source["path"], **{key: value or None})
        elif "dataset_selection" in recipe:
            train, val = dataset_sources(recipe["dataset_selection"])
        elif "train_data" in recipe:
            cap = recipe.get("max_example_num_per_dataset")
            train = [{"path": recipe["train_data"], **({"max_examples": cap} if cap else {})}]
        require(
            train,
            "The recipe names no training data. Add dataset_mixer, dataset, dataset_selection or train_data.",
        )
        self._keys |= {"data.train": train} | ({"data.val": val} if val else {})

    def _mixture(self, mixture: dict[str, Any]) -> list[dict[str, Any]]:
        """With it, the Handbook trains through TRL's own defaults."""
        self._keys |= {"data.packing": self._recipe.get("packing", False), "data.seed": mixture.get("seed", 0)}
        self._keys |= {"data.val_size": mixture["test_split_size"]} if mixture.get("test_split_size") else {}
        self._keys.setdefault("data.cutoff_len", 1024)
        require(mixture.get("datasets"), "dataset_mixture needs a list of datasets.")
        for entry in (mixture, *mixture["datasets"]):
            names = _MIXTURE_NAMES if entry is mixture else _DATASET_NAMES
            for name in entry:
                require(name in names, f"dataset_mixture has no option {name}.{did_you_mean(name, names)}")
        sources = []
        for entry in mixture["datasets"]:
            require(entry.get("id"), "dataset_mixture: each dataset needs an id.")
            listed = entry.get("columns") or []
            columns = _COLUMNS.get(frozenset(listed))
            if listed and not columns and not {"chosen", "rejected"} <= set(listed):
                self.left_out[f"the columns of {entry['id']}"] = "its shape is detected, or named in data.columns"
            if entry.get("weight") not in (None, 1):
                self.left_out[f"the shuffling of {entry['id']}"] = "a fraction takes a source's first rows"
            options = {"subset": entry.get("config"), "split": entry.get("split"), "fraction": entry.get("weight")}
            sources.append(_source(entry["id"], **options, columns=columns))
        return sources

    def _preferences(self, objective: str) -> None:
        if objective == "next_token":
            unused = (name for name in self._given if name in OPTIONS and OPTIONS[name].key == "objective")
            self.left_out |= dict.fromkeys(
                [*unused, *self._given.keys() & {"max_prompt_length"}], "it is for preferences"
            )
            return
        keys, left_out = preference_keys(self._given, objective)
        self._keys |= keys
        self.left_out |= left_out
        if self._keys.get("model.lora.dropout"):
            self._drop("model.lora.dropout", "TRL turns dropout off for preferences")

    def _updates(self, devices: int) -> None:
        recipe, keys = self._recipe, self._keys
        size = recipe["per_device_train_batch_size"]
        keys |= {
            "data.global_batch_size": size * recipe["gradient_accumulation_steps"] * devices,
            "data.micro_batch_size": size,
        }
        keys |= {"trainer.devices": devices} if devices > 1 else {}
        if recipe.keys() & {"adam_beta1", "adam_beta2"}:
            keys["optimizer.betas"] = [recipe.get("adam_beta1", 0.9), recipe.get("adam_beta2", 0.999)]
        if keys.get("optimizer.name") in ("sgd", "adafactor", "lion_8bit"):
            self._drop("optimizer.eps", "the optimizer has none")
            if keys["optimizer.name"] != "lion_8bit" and keys.pop("optimizer.betas", None):
                self.left_out["adam_beta1, adam_beta2"] = "the optimizer has none"
        if warmup := recipe.get("warmup_steps"):
            keys["optimizer.warmup_ratio" if warmup < 1 else "optimizer.warmup_steps"] = warmup
        if keys["optimizer.schedule"] == "constant":  # there, it ignores warm-up
            self._drop("optimizer.warmup", "a constant schedule has no warm-up there")
            keys["optimizer.warmup_ratio"] = 0.0
        steps, epochs = recipe.get("max_steps", recipe.get("max_steps_id", -1)), recipe["num_train_epochs"]
        require(
            steps > 0 or epochs % 1 == 0,
            f"num_train_epochs is {epochs}, and Lightning counts whole epochs. Use max_steps.",
        )
        keys |= {"trainer.max_steps": int(steps)} if steps > 0 else {"trainer.max_epochs": int(epochs)}
        keys["optimizer.warmup_from_zero"] = True

    def _precision(self) -> None:
        recipe, keys = self._recipe, self._keys
        require(not (recipe.get("bf16") and recipe.get("fp16")), "bf16 and fp16 are both set. Keep one.")
        if recipe.get("bf16") or recipe.get("fp16"):
            keys["trainer.precision"] = "bf16-mixed" if recipe.get("bf16") else "16-mixed"
            if keys.get("model.dtype") == ("float16" if recipe.get("bf16") else "bfloat16"):
                self._drop("model.dtype", f"frozen weights are kept as {keys['trainer.precision']} computes")

    def _outputs(self) -> None:
        recipe, keys = self._recipe, self._keys
        for name in ("save_steps", "eval_steps", "logging_steps"):
            require(recipe.get(name, 1) >= 1, f"{name} is a share of the run, and ltune counts steps. Give a count.")
        strategy = recipe["save_strategy"] or "no"  # YAML reads a bare `no` as false
        keys["checkpoint.every"] = {"no": "never", "steps": recipe["save_steps"]}.get(strategy, "epoch")
        if recipe.get("eval_strategy", recipe.get("evaluation_strategy")) == "steps":
            keys["trainer.val_check_interval"] = recipe.get("eval_steps", recipe.get("logging_steps", 500))
            keys["trainer.check_val_every_n_epoch"] = None
        if recipe.get("push_to_hub"):
            name = recipe.get("hub_model_id") or recipe.get("repo_id") or PurePath(recipe.get("output_dir", "")).name
            require(name, "push_to_hub needs hub_model_id, repo_id or output_dir.")
            keys["export.repo_id"] = name
        else:
            self.left_out |= dict.fromkeys(recipe.keys() & {"repo_id", "hub_model_id"}, "push_to_hub is off")
        if "report_to" in recipe:
            names = [name for name in _listed(recipe["report_to"]) if name != "none"]
            arguments = {"tensorboard": {"save_dir": ""}, "wandb": {}}  # empty, it follows output_dir
            keys["trainer.logger"] = [
                {"class_path": _LOGGERS[n], "init_args": arguments[n]} for n in names if n in _LOGGERS
            ] or False
            self.left_out |= {
                f"report_to {n}": "name its Lightning logger in trainer.logger" for n in names if n not in _LOGGERS
            }
