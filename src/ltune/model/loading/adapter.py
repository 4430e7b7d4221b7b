"""What trains: a new LoRA adapter, an existing one, or every weight."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import peft
import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from ltune.config import LoraConfig, ModelConfig
from ltune.errors import UserError, first_line, is_out_of_memory, require
from ltune.hub import fetching, find_file
from ltune.model.loading.experts import expert_stacks, unpack_in_each_call, with_unpacked_shapes
from ltune.model.loading.towers import projector_names, tower_names, tower_parameters, within
from ltune.types import Vocabulary

_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_PEFT_NAMES = {"r": "r", "alpha": "lora_alpha", "bias": "bias", "use_rslora": "use_rslora", "use_dora": "use_dora"}


def _untrained_ids(model: PreTrainedModel, vocabulary: Vocabulary, known: int) -> list[int]:
    """Tokens whose embeddings must be learned: new ones, and markers that pre-training never moved."""
    ids = {*vocabulary.new_ids, *range(known, vocabulary.size)}
    weight = model.get_input_embeddings().weight.detach()
    if vocabulary.template_ids and not weight.is_meta:
        norms = torch.linalg.vector_norm(weight, dim=1)
        markers = torch.tensor(vocabulary.template_ids, device=weight.device)
        ids |= set(markers[norms[markers] < 0.01 * norms.median()].tolist())
    return sorted(ids)


def _excluded_modules(model: PreTrainedModel, options: ModelConfig) -> list[str]:
    """Towers, and what only inherits from a linear layer: routers, and layers that multiply in groups."""
    linear = {name: type(layer).__name__ for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    towers = projector_names(model) if options.tower_adapter else tower_names(model, options)
    return towers + [name for name, kind in linear.items() if re.search("Router|Grouped", kind)]


def _leaf_names(paths: Iterable[str]) -> list[str]:
    return sorted({path.rpartition(".")[2] for path in paths})


def _check_names(modules: dict[str, nn.Module], lora: LoraConfig, targets: list[str] | str | None) -> None:
    """PEFT is content when one name of a list matches. Here every name must."""
    linear = _leaf_names(name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D))
    if isinstance(targets, str) and targets != "all-linear":
        unmatched = [] if any(re.fullmatch(targets, name) for name in modules) else [targets]
    else:
        names = targets if isinstance(targets, list) else []
        # PEFT maps these older names to a mixture's stacked experts.
        aliases = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3") if expert_stacks(modules[""]) else ()
        unmatched = [t for t in names if t not in aliases and not any(f".{n}".endswith(f".{t}") for n in modules)]
    require(
        not unmatched,
        f"model.lora.target_modules: nothing matches {', '.join(unmatched)}. This model's linear layers are: "
        f"{', '.join(linear)}.",
        "model.lora.target_modules",
    )
    for name in lora.modules_to_save:
        owners = _leaf_names(path for path, module in modules.items() if list(module.parameters(recurse=False)))
        require(
            any(module.endswith(name) for module in modules),
            f"model.lora.modules_to_save: nothing matches {name}. This model's layers are: {', '.join(owners)}.",
            "model.lora.modules_to_save",
        )


def _new_adapter(model: PreTrainedModel, options: ModelConfig, token_ids: list[int]) -> peft.PeftModel:
    lora = options.lora
    assert lora
    targets = lora.target_modules
    if isinstance(targets, str) and re.fullmatch(r"\w+(,\s*\w+)*", targets):
        targets = re.split(r",\s*", targets)
    excluded = within(skipped) if (skipped := _excluded_modules(model, options)) else None
    names = {m: name for name, m in model.named_modules() if not (excluded and re.fullmatch(excluded, name))}
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = embeddings.weight is head.weight

    def saved_whole(layer: nn.Module) -> bool:
        return any(names[layer].endswith(name) for name in lora.modules_to_save)

    whole = [layer for layer in (embeddings, head) if saved_whole(layer)]
    rows = [] if tied and whole else [layer for layer in (embeddings, head)[: 1 if tied else 2] if layer not in whole]
    for layer, name in names.items():
        require(
            not (options.quantization and layer is not head and saved_whole(layer))
            or not any(isinstance(inner, nn.Linear | Conv1D) for inner in layer.modules()),
            f"model.lora.modules_to_save: {name} is quantized and cannot be trained whole. Put it in target_modules.",
            "model.lora.modules_to_save",
        )
    # PEFT's exclusions do not reach the modules that it saves whole.
    to_save = [names[layer] for layer in names if saved_whole(layer)] if excluded else list(lora.modules_to_save)
    to_save += projector_names(model) if options.train_projector else []
    trained_tokens = {names[layer]: token_ids for layer in rows} if token_ids and rows else None
    try:
        _check_names({name: module for module, name in names.items()}, lora, targets)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            target_modules=targets,
            lora_dropout=lora.dropout,
            exclude_modules=excluded,
            modules_to_save=to_save or None,
            ensure_weight_tying=tied and bool(whole),
            trainable_token_indices=trained_tokens,
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in names),
            **{theirs: getattr(lora, ours) for ours, theirs in _PEFT_NAMES.items()},
        )
        return peft.get_peft_model(model, config)
    except (ValueError, re.error) as error:
        if "ParamWrapper" in str(error):
            raise UserError(
                "PEFT cannot put LoRA with dropout or DoRA on a mixture's experts. Turn off model.lora.dropout and "
                "model.lora.use_dora, or name only the attention layers in model.lora.target_modules."
            ) from None
        if "Mamba-based" in str(error):
            linear = {name.rpartition(".")[2] for layer, name in names.items() if isinstance(layer, nn.Linear)}
            raise UserError(
                "PEFT cannot put LoRA on a Mamba layer's out_proj. Name the others:\n  model.lora.target_modules: "
                f"[{', '.join(sorted(linear - {'out_proj', names[head].rpartition('.')[2]}))}]"
            ) from None
        if "is not supported" in str(error):
            kind = first_line(error).removeprefix("Target module ").partition("(")[0]
            raise UserError(
                f"model.lora.target_modules names a {kind}, which takes no LoRA. Name linear layers, such as q_proj.",
                "model.lora.target_modules",
            ) from None
        raise UserError(f"model.lora: {first_line(error)}", "model.lora") from None


def adapter_folder(options: ModelConfig) -> str:
    """Given a Hub id, PEFT would ask the Hub again about files that are in the cache, with no retry."""
    assert options.adapter
    name, revision = options.adapter.name_or_path, options.adapter.revision
    with fetching("model.adapter.name_or_path", name):
        config = cached_file(name, "adapter_config.json", revision=revision, cache_dir=options.cache_dir)
    weights = (find_file(name, f"adapter_model.{kind}", revision, options.cache_dir) for kind in ("safetensors", "bin"))
    require(
        config and any(weights),
        f"model.adapter: {name} holds no adapter weights. Give a folder that PEFT saved.",
        "model.adapter",
    )
    return str(Path(config).parent)


def adapter_keys(options: ModelConfig) -> list[str]:
    with fetching("model.adapter.name_or_path", options.adapter.name_or_path if options.adapter else ""):
        return list(peft.load_peft_weights(adapter_folder(options), "cpu"))


def _adapter_config(options: ModelConfig) -> Any:
    assert options.adapter
    name = options.adapter.name_or_path
    with fetching("model.adapter.name_or_path", name):
        config = peft.PeftConfig.from_pretrained(adapter_folder(options))
    require(isinstance(config, peft.LoraConfig), f"model.adapter: {name} is not a LoRA adapter.", "model.adapter")
    require(
        not config.megatron_config,  # PEFT would import whichever module the file names
        f"model.adapter: {name} is for Megatron's layers, which ltune cannot load. Use one that PEFT trained plainly.",
        "model.adapter",
    )
    return config


def changes_the_base(options: ModelConfig) -> bool:
    """Whether loading the trained weights may write to the base model's matrices."""
    if not options.lora or not options.adapter or options.adapter.merge:
        return not options.lora or options.from_scratch
    has_whole_layers = not all("lora_" in key or "trainable_tokens" in key for key in adapter_keys(options))
    return has_whole_layers or str(_adapter_config(options).init_lora_weights).startswith(_CHANGE_THE_BASE)


def load_adapter(model: PreTrainedModel, options: ModelConfig, config: Any = None) -> peft.PeftModel:
    assert options.adapter
    name, folder = options.adapter.name_or_path, adapter_folder(options)
    with fetching("model.adapter.name_or_path", name), warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        try:
            return peft.PeftModel.from_pretrained(
                model, folder, config=config or _adapter_config(options), is_trainable=bool(config), torch_device="cpu"
            )
        except (RuntimeError, IndexError, UserWarning) as error:
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"model.adapter: {name} does not fit {options.name_or_path} ({first_line(error)[:100]}). "
                "Name the base that it was trained on.",
                "model.adapter",
            ) from None


def _continued_adapter(model: PreTrainedModel, options: ModelConfig, token_ids: list[int]) -> peft.PeftModel:
    """The adapter keeps its own shape, so a `model.lora` key that asks for another one is refused."""
    assert options.lora
    config, default = _adapter_config(options), LoraConfig()
    names = _PEFT_NAMES | {"target_modules": "target_modules", "modules_to_save": "modules_to_save"}
    for ours, theirs in names.items():
        requested, actual = getattr(options.lora, ours), getattr(config, theirs)
        if isinstance(requested, list):
            requested, actual = _leaf_names(requested), _leaf_names(actual or ())
        require(
            requested in (actual, getattr(default, ours), None),
            f"model.lora.{ours} is {requested}, but model.adapter has {actual}. Remove the key, "
            "or set model.adapter.merge to true.",
        )
    require(
        not (options.quantization and str(config.init_lora_weights).startswith(_CHANGE_THE_BASE)),
        f"model.adapter was initialized by {config.init_lora_weights}, which changes the base's weights, and so cannot "
        "go on training over quantized ones. Set model.adapter.merge to true.",
        "model.adapter",
    )
    rows = config.trainable_token_indices or []
    trained = {token for ids in (rows.values() if isinstance(rows, dict) else [rows]) for token in ids}
    require(
        set(token_ids) <= trained or config.modules_to_save,
        f"model.adapter does not train the new tokens {sorted(set(token_ids) - trained)[:5]}. "
        "Set model.adapter.merge to true.",
        "model.adapter",
    )
    config.lora_dropout, config.inference_mode, config.base_model_name_or_path = options.lora.dropout, False, None
    if model.device.type == "meta":
        config.init_lora_weights = True
        return peft.get_peft_model(model, config)
    return load_adapter(model, options, config)


def load_adapter_weights(model: peft.PeftModel, weights: dict[str, torch.Tensor]) -> list[str]:
    """Load an adapter's saved weights. Returns the keys that found no place, and the places that found no key."""
    loaded = peft.set_peft_model_state_dict(model, weights)
    return [*loaded.unexpected_keys, *(key for key in loaded.missing_keys if "lora_" in key)]


def check_readable(skeleton: nn.Module) -> None:
    """PEFT renames keys as it loads them, and for a few architectures it gets its own wrong."""
    if isinstance(skeleton, peft.PeftModel):
        lost = load_adapter_weights(skeleton, peft.get_peft_model_state_dict(skeleton, save_embedding_layers=False))
        require(
            not lost,
            f"model.lora.target_modules: PEFT could not load this adapter again, because of {lost[:1]}. "
            "Name other layers, such as [q_proj, k_proj, v_proj, o_proj].",
            "model.lora.target_modules",
        )


def make_trainable(
    model: PreTrainedModel, options: ModelConfig, vocabulary: Vocabulary, known_tokens: int
) -> nn.Module:
    """Add the adapter, if any. Whatever trains is float32. `known_tokens` is the base's own vocabulary size."""
    towers, projectors = tower_parameters(model, options), projector_names(model)
    if options.train_projector and not options.lora:
        towers -= {parameter for name in projectors for parameter in model.get_submodule(name).parameters()}
    with with_unpacked_shapes(model):
        if options.lora is None:
            model.requires_grad_(True)
        elif options.adapter and not options.adapter.merge:
            model = _continued_adapter(model, options, list(range(known_tokens, vocabulary.size)))
        else:
            if options.adapter:
                _adapter_config(options)  # a skeleton has not loaded it, so it is checked here
            model = _new_adapter(model, options, _untrained_ids(model, vocabulary, known_tokens))
    unpack_in_each_call(model)
    for parameter in model.parameters():
        if parameter in towers:
            parameter.requires_grad_(False)
        elif parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model
