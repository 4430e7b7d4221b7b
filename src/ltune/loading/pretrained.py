"""A model or a PEFT adapter that ltune did not train, opened as a run is. It is a Hub id or a folder."""

import json
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash
from torch import nn
from transformers.pytorch_utils import Conv1D

from ltune.config import AdapterConfig, Config, DataConfig, LoraConfig, ModelConfig, QuantizationConfig
from ltune.data.tokens.encode import Encoder
from ltune.data.tokens.tokenizer import processor_template
from ltune.errors import UserError, first_line, require
from ltune.hub import cache_folder, find_file, identify_adapter, identify_base
from ltune.images.processor import exported_options
from ltune.model.loading.base import load_skeleton
from ltune.model.loading.experts import expert_stacks
from ltune.run.folder import RunRecord
from ltune.run.run import Run
from ltune.run.snapshot import Snapshot
from ltune.types import Vocabulary

_UNKNOWN_DATA = DataConfig("unknown", streaming=True)
"""As of a stream, nothing is known of the rows that it was trained on."""
_LONGEST_ROW = 2**15
_CONFIG_KEY = re.compile(r"^(model|tokenizer)\.[\w.]+: ")


class Pretrained(Run):
    """Its base is the model without the adapter. Its folder, which holds only evaluations, is in ltune's cache."""

    def __init__(self, base: Config, adapter: AdapterConfig | None, record: RunRecord) -> None:
        folder = cache_folder(base) / "models" / record.id
        super().__init__(folder, written=base, record=record, snapshot=Snapshot.pending(folder, 0))
        vars(self)["adapter"] = adapter

    adapter: AdapterConfig | None

    @cached_property
    def config(self) -> Config:
        return self.written

    @cached_property
    def tuned_config(self) -> Config:
        return _with_adapter(self.written, self.adapter)

    @property
    def digest(self) -> str:
        return self.record.id


def has_base(run: Run) -> bool:
    """Whether there is an untuned model beside the tuned one."""
    return not isinstance(run, Pretrained) or run.adapter is not None


def _with_adapter(base: Config, adapter: AdapterConfig | None) -> Config:
    return replace(base, model=replace(base.model, lora=LoraConfig(), adapter=adapter)) if adapter else base


def _base_of(name: str, adapter_config: Path) -> tuple[str, str]:
    try:
        values = json.loads(adapter_config.read_bytes())
        base, revision = values.get("base_model_name_or_path"), values.get("revision")
    except (ValueError, AttributeError) as error:
        raise UserError(f"{adapter_config} is damaged ({first_line(error)}). Copy it again.") from None
    require(base, f"The adapter {name} does not name its base. Set base_model_name_or_path in {adapter_config}.")
    return base, revision or "main"


def _idle_adapter(options: ModelConfig, vocabulary: Vocabulary) -> LoraConfig:
    """The fast path and its start-up check work on LoRA layers. Inference skips one that is zero."""
    model = load_skeleton(options, vocabulary)
    if not (expert_stacks(model) or any(name.endswith("conv1d") for name, _ in model.named_modules())):
        return LoraConfig(r=1)
    # PEFT would add to whole stacks of experts in every pass, and refuses a Mamba layer's out_proj.
    head, linear = model.get_output_embeddings(), (nn.Linear, Conv1D)
    names = [name for name, module in model.named_modules() if type(module) in linear and module is not head]
    return LoraConfig(r=1, target_modules="|".join(re.escape(n) for n in names if not n.endswith("out_proj")))


def _open_pretrained(name: str, quantization: Any, trust_code: bool) -> Pretrained:
    adapter, base, revision = None, name, "main"
    is_adapter = not find_file(name, "config.json", revision, None)
    if is_adapter and (adapter_config := find_file(name, "adapter_config.json", revision, None)):
        adapter, (base, revision) = AdapterConfig(name), _base_of(name, adapter_config)
    stored = QuantizationConfig(quantization) if quantization else None
    config = Config(ModelConfig(base, revision, trust_remote_code=trust_code, quantization=stored), _UNKNOWN_DATA)
    encoder = Encoder(_with_adapter(config, adapter))
    is_for_text = "image" not in str(encoder.tokenizer.library.chat_template)
    if is_for_text and not encoder.images.blindness and processor_template(config.model):
        config = replace(config, tokenizer=replace(config.tokenizer, chat_template="processor"))
        encoder = Encoder(_with_adapter(config, adapter))
    is_chat = encoder.tokenizer.has_own_template
    vocabulary = encoder.vocabulary(is_chat)._replace(new_ids=(), template_ids=())
    image_options = {} if encoder.images.blindness else exported_options(name)
    config = replace(
        config,
        model=replace(config.model, lora=_idle_adapter(config.model, vocabulary)),
        tokenizer=replace(config.tokenizer, chat_template=config.tokenizer.chat_template if is_chat else "none"),
        data=replace(
            config.data,
            cutoff_len=min(encoder.max_positions or _LONGEST_ROW, _LONGEST_ROW),
            image_options=image_options,
        ),
    )
    weights = identify_base(config), identify_adapter(_with_adapter(config, adapter)), quantization
    digest = xxhash.xxh3_64_hexdigest(json.dumps(weights).encode())
    return Pretrained(config, adapter, RunRecord(digest, weights[0], "auto", vocabulary, is_chat, ""))


def open_model(name: str, quantization: str | None = None, trust_code: bool = False, step: int | None = None) -> Run:
    """A run, or else a model or an adapter. It loads no weights."""
    path = Path(name).expanduser()
    holds_a_model = any((path / file).is_file() for file in ("config.json", "adapter_config.json"))
    if path.exists() and ((path / "run.json").exists() or not holds_a_model):
        require(not quantization, f"--quantization is for a model or an adapter. The run {name} loads as it trained.")
        return Run(path, trust_code, step=step)
    require(step is None, f"--checkpoint is for a run, and {name} is none.")
    try:
        return _open_pretrained(str(path.resolve()) if path.exists() else name, quantization, trust_code)
    except UserError as error:  # there is no config here whose keys could be changed
        reason = _CONFIG_KEY.sub("", str(error)).replace("set model.trust_remote_code to true", "add --trust_code")
        lead = "" if path.exists() else f"{name} is not a run folder, and as a model on the Hub: "
        raise UserError(lead + reason) from error
