"""GGUF for llama.cpp and Ollama. The common families are written here; others go through llama.cpp's converter."""

import logging
import tempfile
from pathlib import Path

from transformers import PreTrainedConfig

from ltune.data.tokens.tokenizer import Tokenizer
from ltune.errors import require
from ltune.exporting.formats import OWN_GGUF_TYPES
from ltune.exporting.gguf import programs
from ltune.exporting.gguf.families import USE_CONVERTER, layout_of, short_context
from ltune.exporting.gguf.header import adds_space
from ltune.exporting.gguf.vocabulary import Vocabulary, tokenizer_kind, tokenizer_state
from ltune.exporting.gguf.writing import write_model
from ltune.run.loader import Run

log = logging.getLogger(__name__)


def check_convertible(config: PreTrainedConfig, tokenizer: Tokenizer, checkout: Path | None, kind: str = "f16") -> None:
    """Before any weights load."""
    if kind not in OWN_GGUF_TYPES:
        programs.check_quantizer(kind)
    if short := short_context(config):
        log.warning(
            f"This model rotates positions differently in texts over {short:,} tokens, and llama.cpp does so in all "
            f"texts if its context is larger. For shorter ones, give llama-server --ctx-size {short}."
        )
    if checkout:
        programs.check_checkout(checkout)
        return
    layout = layout_of(config)
    require(
        tokenizer.library.is_fast and tokenizer_kind(tokenizer_state(tokenizer)),
        f"ltune cannot describe this model's tokenizer to llama.cpp. {USE_CONVERTER}",
    )
    if layout.context < layout.config.max_position_embeddings:
        log.warning(
            "llama.cpp has no sliding window for this architecture, so the file's context is one window: "
            f"{layout.context:,} tokens."
        )
    if layout.config is not config:
        log.warning("The file holds the language model alone, and takes no images.")


def write_gguf(merged: Path, output: Path, kind: str, run: Run, checkout: Path | None) -> None:
    """With a `checkout`, `merged` must be a scratch copy."""
    if kind not in OWN_GGUF_TYPES:
        with tempfile.TemporaryDirectory(prefix=".whole-", dir=output.parent) as scratch:
            whole = Path(scratch, "model.gguf")
            write_gguf(merged, whole, "bf16" if run.record.dtype == "bfloat16" else "f16", run, checkout)
            programs.quantize(whole, output, kind)
        return
    vocabulary = Vocabulary(run)
    if checkout:
        programs.convert(checkout, merged, output, kind, run, vocabulary)
    else:
        write_model(merged, output, kind, run, vocabulary)
    if vocabulary.is_sentencepiece and not (vocabulary.spacing and vocabulary.spacing.prefix == adds_space(output)):
        log.warning(
            "llama.cpp cannot put spaces around special tokens as this tokenizer does, so prompts will differ a little "
            "from the trained ones. A client that sends token ids avoids that."
        )
