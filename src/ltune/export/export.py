"""The files that leave a run: its adapter or model, a merged model, GGUF. Each appears whole or not at all."""

import gc
import json
import logging
import shlex
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForImageTextToText

from ltune.atomic import claimed, recover, replacing, write_text, writing
from ltune.errors import UserError, require
from ltune.export.contents import is_own_gguf
from ltune.export.formats import GGUF_TYPES, OWN_GGUF_TYPES, Format, GgufOptions
from ltune.export.gguf import check_convertible, write_gguf
from ltune.export.gguf.families import layout_of
from ltune.export.gguf.writing import write_adapter
from ltune.export.merge import Base, LogitCheck, save_merged
from ltune.export.modelfile import modelfile
from ltune.export.places import check_place, replacing_export
from ltune.export.processor import write_processor
from ltune.export.push import push
from ltune.export.sentence_transformers import check_exportable, write_sentence_transformers
from ltune.export.tokenizer import write_tokenizer
from ltune.hub import load_architecture
from ltune.loading.networks import auto_class_of, load_network
from ltune.model.loading.generation import for_export
from ltune.model.network import Network
from ltune.model.weights import gather_weights
from ltune.reports.card import card_text, write_card
from ltune.reports.page import write_report
from ltune.reports.serving import obstacle_to_serving
from ltune.run.locks import turn
from ltune.run.ownership import set_aside
from ltune.run.run import Run
from ltune.run.snapshot import Snapshot
from ltune.run.stamp import MODELFILE, is_current, is_export, is_modelfile_edited, stamped_modelfile
from ltune.run.status import tracking, update_status

log = logging.getLogger(__name__)


def _complete(folder: Path, run: Run, whole_model: bool) -> None:
    if run.record.pictures or (whole_model and auto_class_of(run) is AutoModelForImageTextToText):
        write_processor(run, folder)
    write_tokenizer(run, folder)
    write_card(run, folder, whole_model)


def _write_weights(run: Run, network: Network, weights: Mapping[str, Tensor], output: Path) -> None:
    """The adapter, or the model if all weights train. Only `weights` are read, so the network may be sharded."""
    model: Any = network.model
    names = {parameter: name for name, parameter in network.trainable().items()}
    state = {name: weights[names[p]] for name, p in model.named_parameters(remove_duplicate=False) if p in names}
    saved = model.state_dict().keys()
    state |= {name: buffer.cpu() for name, buffer in model.named_buffers() if name in saved}
    generation = for_export(network.language_model.generation_config, run.record.vocabulary)
    with replacing_export(run, output) as partial:
        if isinstance(model, PeftModel):
            model.save_pretrained(str(partial), state_dict=state, save_embedding_layers=False)
            _name_base(partial / "adapter_config.json", run)
        else:
            towers = {name: p.cpu() for name, p in model.named_parameters() if not p.requires_grad}  # never sharded
            model.save_pretrained(partial, state_dict=state | towers)
        generation.save_pretrained(partial)
        if not run.checkpoint:
            run = run.replaced(snapshot=Snapshot.of_export(partial, run.step))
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


def _write_merged(run: Run, output: Path, base: Base = "dequantized") -> LogitCheck:
    with replacing_export(run, output) as partial:
        check = save_merged(run, partial, base)
        _complete(partial, run, whole_model=True)
    return check


def _write_gguf_files(run: Run, output: Path, options: GgufOptions, base: Base) -> LogitCheck:
    """The GGUF file, and a Modelfile beside it."""
    check_convertible(run, options)
    text = modelfile(run, output.name)
    with replacing(output) as partial, tempfile.TemporaryDirectory(prefix=".merged-", dir=output.parent) as scratch:
        merged = Path(scratch, "model")
        check = _write_merged(run, merged, base)
        write_gguf(merged, partial, run, options)
    if (beside := output.with_name(MODELFILE)).exists() and is_modelfile_edited(beside):
        set_aside(beside)
    write_text(beside, stamped_modelfile(text))
    return check


def _export_weights(run: Run, output: Path) -> None:
    network = load_network(run)
    _write_weights(run, network, gather_weights(network), output)


def _write_gguf_adapter(run: Run, output: Path, kind: str) -> None:
    require(run.written.model.lora, "This run trained every weight, and has no adapter. Use --format gguf.")
    layout = layout_of(load_architecture(run.config.model), "Give RUN/adapter to llama.cpp's convert_lora_to_gguf.py.")
    with replacing(output) as partial, tempfile.TemporaryDirectory(prefix=".adapter-", dir=output.parent) as scratch:
        folder = Path(scratch, "adapter") if run.checkpoint else run.result
        if run.checkpoint:
            _export_weights(run, folder)
        with run.snapshot.unchanged():
            write_adapter(folder, partial, kind, run, layout)


def _check_options(format: Format, base: Base, options: GgufOptions) -> None:
    gguf_type = options.kind
    require(
        format == "gguf" or options == GgufOptions(gguf_type if format == "gguf_adapter" else "f16"),
        "--gguf_type, --llama_cpp and --allow_mismatch are for --format gguf.",
    )
    types = OWN_GGUF_TYPES if format == "gguf_adapter" else GGUF_TYPES
    require(gguf_type in types, f"--gguf_type: --format {format} takes {', '.join(types)}.")
    require(
        format in ("merged", "gguf", "sentence_transformers") or base == "dequantized",
        "--base is for the formats that merge.",
    )


def _check_replaceable(run: Run, path: Path, is_file: bool, overwrite: bool) -> None:
    if not path.exists() or (path.is_dir() and not is_file and not any(path.iterdir())):
        return
    if path.name == MODELFILE and is_file:
        is_ours = path.is_file()  # an edited one is set aside
    else:
        is_ours = is_own_gguf(run, path) if is_file else path == run.result or is_export(path)
    require(is_ours, f"{path} is not an earlier export, so it is not replaced. Choose another --output.")
    require(overwrite, f"{path} exists. Add --overwrite to replace it, or choose another --output.")


def _check_run_for_gguf(run: Run) -> None:
    require(
        not run.is_retriever,
        "GGUF cannot say how this run frames and pools a text, so llama.cpp would give other vectors. Export it with "
        "--format sentence_transformers.",
    )
    require(
        not run.record.pictures,
        "This run was trained on images, and ltune's GGUF holds the language model alone. Export it with --format "
        "merged. llama.cpp's convert_hf_to_gguf.py takes that folder, and with --mmproj writes the tower.",
    )


def export(
    run: Run,
    format: Format,
    output: Path | None = None,
    overwrite: bool = False,
    base: Base = "dequantized",
    gguf_type: str = "f16",
    llama_cpp: Path | None = None,
    allow_mismatch: bool = False,
) -> tuple[Path, LogitCheck | None]:
    """Write the run's model in one format. Returns where, and how the merged model compares with the trained one."""
    _check_options(format, base, options := GgufOptions(gguf_type, llama_cpp, allow_mismatch))
    if is_file := format in ("gguf", "gguf_adapter"):
        _check_run_for_gguf(run)
        output, name = output or run.folder.path / "gguf", "model" if format == "gguf" else "adapter"
        output = output if output.suffix == ".gguf" else output / f"{name}-{gguf_type}.gguf"
    if format == "sentence_transformers":
        check_exportable(run)
        output = output or run.folder.path / format
    output = (output or (run.folder.merged if format == "merged" else run.result)).resolve()
    check_place(run, output, is_result=format == "adapter")
    with turn(run.folder), writing(output), claimed(output):
        run.snapshot.check()
        _check_replaceable(run, output, is_file, overwrite)
        if format == "gguf":
            _check_replaceable(run, output.with_name(MODELFILE), is_file, overwrite)
        update_status(run.folder, step=run.step)
        if format == "gguf":
            return output, _write_gguf_files(run, output, options, base)
        if format == "merged":
            return output, _write_merged(run, output, base)
        if format == "sentence_transformers":
            with replacing_export(run, output) as partial:
                check = write_sentence_transformers(run, partial, base)
                write_card(run, partial, whole_model=True)
            return output, check
        if format == "gguf_adapter":
            _write_gguf_adapter(run, output, gguf_type)
        else:
            _export_weights(run, output)
        return output, None


def dry_run(run: Run, network: Network) -> None:
    """Try before the first update what the end of the run will need."""
    folder, model = run.folder, network.language_model
    run = run.replaced(snapshot=Snapshot.pending(run.result, 0))
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(prefix="ltune-") as scratch:
        try:
            for_export(model.generation_config, run.record.vocabulary).save_pretrained(scratch)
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
    _write_weights(run.replaced(snapshot=Snapshot.pending(run.result, step)), network, weights, run.result)
    run.folder.write_record(record := replace(run.record, exported_step=step))
    run = run.replaced(record=record, snapshot=Snapshot.take(run.folder, run.result))
    write_report(run)
    return run


def _push(run: Run, path: Path) -> None:
    retry = shlex.join(["ltune", "export", str(run.folder.path), "--push", "--output", str(path)])
    log.info(f"Pushed {path.name}/ to {push(run, path, retry)}")


def deliver(run: Run) -> None:
    """What the `export` section asks for beyond that. A failure here loses nothing."""
    has_work = run.written.export.merge or run.written.export.repo_id
    with turn(run.folder), tracking(run.folder, "export") if has_work else nullcontext():
        run.snapshot.check()
        update_status(run.folder, step=run.step)
        _deliver(run)


def _deliver(run: Run) -> None:
    recover(run.folder.merged)
    options = run.written.export
    if options.merge and options.repo_id and run.written.model.lora:
        try:
            _push(run, run.result)  # the machine may not outlast the merge
        except UserError as error:
            log.warning(error)
    if options.merge:
        gc.collect()  # the trainer's model, which is about to be loaded again
        log.info(_write_merged(run, run.folder.merged))
    elif run.folder.merged.exists() and not is_current(run, run.folder.merged):
        log.warning(f"{run.folder.merged} holds earlier weights. `ltune export --format merged --overwrite` renews it.")
    if not (options.merge or run.record.frames) and (obstacle := obstacle_to_serving(run, run.result)):
        command = shlex.join(["ltune", "export", str(run.folder.path), "--format", "merged"])
        log.info(f"vLLM and llama.cpp cannot serve this adapter alone, since {obstacle}. Merge it first: {command}")
    if options.repo_id:
        _push(run, run.folder.merged if options.merge else run.result)
