"""GGUF for llama.cpp and Ollama. The common families are written here; others go through llama.cpp's converter."""

import logging
import tempfile
from pathlib import Path

from ltune.errors import require
from ltune.export.formats import OWN_GGUF_TYPES, GgufOptions
from ltune.export.gguf import programs
from ltune.export.gguf.families import USE_CONVERTER, layout_of, short_context
from ltune.export.gguf.vocabulary import Vocabulary
from ltune.export.gguf.writing import write_model
from ltune.export.gguf_header import adds_space, header_text, overwrite_number
from ltune.hub import load_architecture
from ltune.run.run import Run

log = logging.getLogger(__name__)

_SPACES = (
    "llama.cpp cannot put spaces around special tokens as this tokenizer does, so its prompts would differ from the "
    "trained ones. Use --format merged, and another server; or, if your client sends token ids, add --allow_mismatch."
)


def check_convertible(run: Run, options: GgufOptions) -> None:
    """Before any weights load."""
    config, vocabulary = load_architecture(run.tuned_config.model), Vocabulary(run)
    if options.kind not in OWN_GGUF_TYPES:
        programs.check_quantizer(options.kind)
    if options.checkout:
        programs.check_checkout(options.checkout)
    else:
        layout = layout_of(config)
        require(vocabulary.kind, f"ltune cannot describe this model's tokenizer to llama.cpp. {USE_CONVERTER}")
        if layout.context < layout.config.max_position_embeddings:
            log.info(
                "llama.cpp has no sliding window for this architecture, so the file's context is one window: "
                f"{layout.context:,} tokens."
            )
        if layout.config is not config:
            log.info("The file holds the language model alone, and takes no images.")
    if options.allow_mismatch:
        return
    require(vocabulary.spacing, _SPACES)
    if short := short_context(config):
        cause = (
            f"This model rotates positions otherwise in texts over {short:,} tokens, and llama.cpp does so in all "
            "texts if its context is larger"
        )
        require(
            run.config.data.cutoff_len <= short,
            f"{cause}. The run's data.cutoff_len allowed both kinds. Use --format merged, and another server; or add "
            f"--allow_mismatch, and give llama-server --ctx-size {short} for the shorter ones.",
        )
        log.info(f"{cause}. So the file's context is {short:,} tokens. --allow_mismatch keeps the model's own.")


def write_gguf(merged: Path, output: Path, run: Run, options: GgufOptions) -> None:
    """With a checkout, `merged` must be a scratch copy."""
    kind, vocabulary = options.kind, Vocabulary(run)
    if kind not in OWN_GGUF_TYPES:
        with tempfile.TemporaryDirectory(prefix=".whole-", dir=output.parent) as scratch:
            whole = Path(scratch, "model.gguf")
            write_gguf(merged, whole, run, options._replace(kind="bf16" if run.record.dtype == "bfloat16" else "f16"))
            programs.quantize(whole, output, kind)
        return
    if options.checkout:
        programs.convert(options.checkout, merged, output, kind, run, vocabulary)
    else:
        write_model(merged, output, kind, run, vocabulary)
    if options.allow_mismatch:
        return
    if vocabulary.is_sentencepiece:  # the converter may not heed the setting
        require(vocabulary.spacing and vocabulary.spacing.prefix == adds_space(output), _SPACES)
    if short := short_context(load_architecture(run.tuned_config.model)):
        overwrite_number(output, f"{header_text(output, 'general.architecture')}.context_length", short)
