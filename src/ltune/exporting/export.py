"""The files that leave a run: its adapter or model, a merged model, GGUF. Each appears whole or not at all."""

import copy
import gc
import json
import logging
import shlex
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForImageTextToText, GenerationConfig

from ltune.atomic import replacing, write_text, writing
from ltune.compat import save_adapter
from ltune.errors import UserError, require
from ltune.exporting import merge
from ltune.exporting.formats import GGUF_TYPES, OWN_GGUF_TYPES, Format
from ltune.exporting.gguf import check_convertible, write_gguf
from ltune.exporting.gguf.families import layout_of
from ltune.exporting.gguf.header import WEIGHTS_KEY, header_text
from ltune.exporting.gguf.writing import write_adapter
from ltune.exporting.modelfile import modelfile
from ltune.exporting.push import push
from ltune.hub import find_file, load_architecture
from ltune.model.memory import returning_large_blocks
from ltune.model.network import Network
from ltune.model.weights import digest_of, gather_weights, stored_tensors
from ltune.reports.card import card_text
from ltune.reports.page import write_report
from ltune.reports.serving import obstacle_to_serving
from ltune.reports.stamp import check_place, is_current, is_export, replacing_export, write_card
from ltune.run.loader import Run
from ltune.run.ownership import set_aside

log = logging.getLogger(__name__)

Base = Literal["dequantized", "original"]
_MAX_NEW_TOKENS = 512
"""transformers' default of 20 would cut most answers short."""
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
"""Servers need these to load a model that has a tower."""


def _generation_config(base: GenerationConfig, run: Run) -> GenerationConfig:
    config, vocabulary = copy.deepcopy(base), run.record.vocabulary
    config.eos_token_id, config.pad_token_id = list(vocabulary.stop_ids), vocabulary.pad_id
    config.max_length, config.max_new_tokens, config._from_model_config = None, _MAX_NEW_TOKENS, False
    return config


def _complete(folder: Path, run: Run, whole_model: bool) -> None:
    if whole_model and run.auto_class is AutoModelForImageTextToText:
        base = run.config.model
        for name in _PROCESSOR_FILES:
            if found := find_file(base.name_or_path, name, base.revision, base.cache_dir):
                shutil.copyfile(found, folder / name)
    shutil.copytree(run.folder.tokenizer, folder, dirs_exist_ok=True)
    write_card(run, folder, whole_model)


def write_weights(run: Run, network: Network, weights: Mapping[str, Tensor], output: Path) -> None:
    """The adapter, or the model if all weights train. Only `weights` are read, so the network may be sharded."""
    model: Any = network.model
    names = {parameter: name for name, parameter in network.trainable().items()}
    state = {name: weights[names[p]] for name, p in model.named_parameters(remove_duplicate=False) if p in names}
    saved = model.state_dict().keys()
    state |= {name: buffer.cpu() for name, buffer in model.named_buffers() if name in saved}
    generation = _generation_config(network.language_model.generation_config, run)
    with replacing_export(run, output) as partial:
        if isinstance(model, PeftModel):
            save_adapter(model, str(partial), state)
            _name_base(partial / "adapter_config.json", run)
        else:
            towers = {name: p.cpu() for name, p in model.named_parameters() if not p.requires_grad}  # never sharded
            model.save_pretrained(partial, state_dict=state | towers)
        generation.save_pretrained(partial)
        if not run.checkpoint:
            run.digest = digest_of(stored_tensors(partial))
        _complete(partial, run, whole_model=not isinstance(model, PeftModel))


def _name_base(path: Path, run: Run) -> None:
    """With a first adapter folded in, the base exists under no name.

    Naming the plain one would load wrongly and silently.
    """
    model = run.written.model
    folded = model.adapter and model.adapter.merge
    values = json.loads(path.read_text(encoding="utf-8"))
    values["base_model_name_or_path"] = None if folded else model.name_or_path
    values["revision"] = None if folded or model.revision == "main" else run.commit
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def write_merged(run: Run, output: Path, base: Base = "dequantized") -> merge.Check:
    dtype: torch.dtype = getattr(torch, run.record.dtype)
    network = run.load(dtype=dtype)
    reference = merge.probe_logits(network, run)
    if base == "original":
        del network
        gc.collect()
        network = run.load(dtype=dtype, quantized=False)
    with returning_large_blocks():  # so that this copy is really gone when the check loads the next
        model = merge.merge(network, run, dtype)
    model.generation_config = _generation_config(model.generation_config, run)
    with replacing_export(run, output) as partial:
        model.save_pretrained(partial, max_shard_size="2GB")
        del model, network
        gc.collect()
        _complete(partial, run, whole_model=True)
        check = merge.check_export(partial, reference, run)
        quantization = run.config.model.quantization
        exact = dtype == torch.float32 and (not quantization or quantization.compute_dtype in ("auto", "float32"))
        if not (base == "original" or check.relative_error < (1e-3 if exact else 0.1)):
            raise RuntimeError(f"The merged model is not the trained one, and was not kept. {check}")
    if check.stopped_after:
        log.info(f"The export answered a training prompt and stopped by itself after {check.stopped_after} tokens.")
    elif run.record.is_chat:
        log.warning("The export did not stop on a training prompt. It may need more training.")
    return check


def write_gguf_files(run: Run, output: Path, kind: str, base: Base, checkout: Path | None) -> merge.Check:
    """The GGUF file, and a Modelfile beside it."""
    check_convertible(load_architecture(run.tuned_config.model), run.encoder.tokenizer, checkout, kind)
    text = modelfile(run, output.name)
    with replacing(output) as partial, tempfile.TemporaryDirectory(prefix=".merged-", dir=output.parent) as scratch:
        merged = Path(scratch, "model")
        check = write_merged(run, merged, base)
        write_gguf(merged, partial, kind, run, checkout)
    beside = output.with_name("Modelfile")
    if beside.exists() and beside.read_bytes().splitlines()[1:] != text.encode().splitlines()[1:]:
        set_aside(beside)
    write_text(beside, text)
    return check


def _export_weights(run: Run, output: Path) -> None:
    network = run.load()
    write_weights(run, network, gather_weights(network), output)


def write_gguf_adapter(run: Run, output: Path, kind: str) -> None:
    require(run.written.model.lora, "This run trained every weight, and has no adapter. Use --format gguf.")
    layout = layout_of(load_architecture(run.config.model), "Give RUN/adapter to llama.cpp's convert_lora_to_gguf.py.")
    with replacing(output) as partial, tempfile.TemporaryDirectory(prefix=".adapter-", dir=output.parent) as scratch:
        folder = Path(scratch, "adapter") if run.checkpoint else run.result
        if run.checkpoint:
            _export_weights(run, folder)
        write_adapter(folder, partial, kind, run, layout)


def _is_own_gguf(run: Run, path: Path) -> bool:
    """Files of llama.cpp's converter, and of the first release, have the run's name or a Modelfile that names them."""
    beside = path.with_name("Modelfile")
    return (
        bool(header_text(path, WEIGHTS_KEY))
        or header_text(path, "general.name") == run.folder.path.name
        or (beside.is_file() and beside.read_bytes().startswith(f'FROM ./{path.name}\nTEMPLATE """'.encode()))
    )


def _check_options(format: Format, base: Base, gguf_type: str, llama_cpp: Path | None) -> None:
    require(
        format == "gguf" or (not llama_cpp and (format == "gguf_adapter" or gguf_type == "f16")),
        "--gguf_type and --llama_cpp are for --format gguf.",
    )
    types = OWN_GGUF_TYPES if format == "gguf_adapter" else GGUF_TYPES
    require(gguf_type in types, f"--gguf_type: --format {format} takes {', '.join(types)}.")
    require(format in ("merged", "gguf") or base == "dequantized", "--base is for the formats that merge.")


def export(
    run: Run,
    format: Format,
    output: Path | None = None,
    overwrite: bool = False,
    base: Base = "dequantized",
    gguf_type: str = "f16",
    llama_cpp: Path | None = None,
) -> tuple[Path, merge.Check | None]:
    """Write the run's model in one format. Returns where, and how the merged model compares with the trained one."""
    _check_options(format, base, gguf_type, llama_cpp)
    if is_file := format in ("gguf", "gguf_adapter"):
        output, name = output or run.folder.path / "gguf", "model" if format == "gguf" else "adapter"
        output = output if output.suffix == ".gguf" else output / f"{name}-{gguf_type}.gguf"
    output = (output or (run.folder.merged if format == "merged" else run.result)).resolve()
    check_place(run, output, is_result=format == "adapter")
    with writing(output):
        for path in (output, output.with_name("Modelfile")) if format == "gguf" else (output,):
            if not path.exists() or (path.is_dir() and not is_file and not any(path.iterdir())):
                continue
            if is_file:
                is_ours = path.is_file() and (path != output or _is_own_gguf(run, path))
            else:
                is_ours = path == run.result or is_export(path)
            require(is_ours, f"{path} is not an earlier export, so it is not replaced. Choose another --output.")
            require(overwrite, f"{path} exists. Add --overwrite to replace it, or choose another --output.")
        if format == "gguf":
            return output, write_gguf_files(run, output, gguf_type, base, llama_cpp)
        if format == "merged":
            return output, write_merged(run, output, base)
        if format == "gguf_adapter":
            write_gguf_adapter(run, output, gguf_type)
        else:
            _export_weights(run, output)
        return output, None


def rehearse(run: Run, network: Network) -> None:
    """Try before the first update what the end of the run will need."""
    folder, model = run.folder, network.language_model
    run.step, run.digest, run.checkpoint = 0, "", None
    with tempfile.TemporaryDirectory(prefix="ltune-") as scratch:
        try:
            _generation_config(model.generation_config, run).save_pretrained(scratch)
            if run.written.export.merge or not run.written.model.lora:
                load_architecture(run.config.model).save_pretrained(scratch)
        except ValueError as error:
            raise UserError(
                f"model.name_or_path: transformers could not save this model's settings: {' '.join(str(error).split())}"
            ) from None
    card_text(run, whole_model=False)
    needed, free = sum(4 * p.numel() for p in network.trainable().values()), shutil.disk_usage(folder.path).free
    require(
        needed < free,
        f"The trained weights need {needed / 2**30:.1f} GiB, and {folder.path} has {free / 2**30:.1f} free. "
        "Free some space, or choose another --output_dir.",
    )
    require(
        not (run.written.export.merge and folder.merged.exists()) or is_export(folder.merged),
        f"{folder.merged} is not an earlier export, so export.merge could not replace it. Move it.",
    )


def finish(run: Run, network: Network, weights: Mapping[str, Tensor], step: int) -> Run:
    """Export the trained weights and write the report."""
    run.step = run.record.exported_step = step
    run.checkpoint = None
    write_weights(run, network, weights, run.result)
    run.folder.write_record(run.record)
    write_report(run)
    return run


def deliver(run: Run) -> None:
    """What the `export` section asks for beyond that. A failure here loses nothing."""
    options = run.written.export
    if options.merge:
        log.info(write_merged(run, run.folder.merged))
    elif run.folder.merged.exists() and not is_current(run, run.folder.merged):
        log.warning(f"{run.folder.merged} holds earlier weights. `ltune export --format merged --overwrite` renews it.")
    if not options.merge and (obstacle := obstacle_to_serving(run, run.result)):
        command = shlex.join(["ltune", "export", str(run.folder.path), "--format", "merged"])
        log.info(f"vLLM and llama.cpp cannot serve this adapter alone, since {obstacle}. Merge it first: {command}")
    if options.repo_id:
        retry = f"ltune export {shlex.quote(str(run.folder.path))} --push"
        log.info(f"Pushed to {push(run.folder.merged if options.merge else run.result, run.written, retry)}")
