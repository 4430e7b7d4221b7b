"""llama.cpp's own programs: its converter, for what ltune does not write itself, and llama-quantize."""

import json
import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path

from ltune.errors import UserError, require
from ltune.export.gguf.vocabulary import USER_DEFINED, Vocabulary, adds_bos
from ltune.export.gguf_header import overwrite_items
from ltune.hub import find_file
from ltune.loading.data import load_encoder
from ltune.run.run import Run

log = logging.getLogger(__name__)

_CONVERTER, _SENTENCEPIECE_MODEL = "convert_hf_to_gguf.py", "tokenizer.model"


def check_quantizer(kind: str) -> None:
    require(
        shutil.which("llama-quantize"),
        f"--gguf_type {kind} needs llama-quantize, which is not on the PATH. Install llama.cpp, as with "
        "`brew install llama.cpp` or `conda install -c conda-forge llama.cpp`, or use q8_0.",
    )


def _call(name: str, command: list[str | Path], output: Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode or not output.exists():
        raise UserError("\n  ".join([f"{name} failed:", *done.stderr.strip().splitlines()[-4:]]))
    return done.stderr


def check_checkout(checkout: Path) -> None:
    require(
        (checkout / _CONVERTER).is_file(), f"--llama_cpp: {checkout} has no {_CONVERTER}. Give a checkout of llama.cpp."
    )


def _describe_tokenizer(merged: Path, run: Run, vocabulary: Vocabulary) -> None:
    """The converter reads SentencePiece's own file, and the added tokens beside it. transformers 5 saves neither."""
    base, own = run.config.model, run.written.tokenizer.name_or_path
    name, revision = (own, "main") if own and own != base.name_or_path else (base.name_or_path, base.revision)
    if found := find_file(name, _SENTENCEPIECE_MODEL, revision, base.cache_dir):
        shutil.copyfile(found, merged / _SENTENCEPIECE_MODEL)
    added = load_encoder(run).tokenizer.library.added_tokens_decoder
    changes = {"add_bos_token": adds_bos(run), "added_tokens_decoder": {n: t.__getstate__() for n, t in added.items()}}
    if vocabulary.is_sentencepiece and (spacing := vocabulary.spacing):
        changes["add_prefix_space"] = spacing.prefix
    if template := vocabulary.templates().get("default"):
        (merged / "chat_template.jinja").write_text(template, encoding="utf-8")
    settings = merged / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_bytes()) | changes), encoding="utf-8")


def convert(checkout: Path, merged: Path, output: Path, kind: str, run: Run, vocabulary: Vocabulary) -> None:
    """`merged` is a scratch copy."""
    _describe_tokenizer(merged, run, vocabulary)
    command: list[str | Path] = [sys.executable, checkout / _CONVERTER, merged, "--outfile", output, "--outtype", kind]
    _call("llama.cpp's converter", [*command, "--model-name", vocabulary.model_name()], output)
    # It takes any token of the form <|...|> for a control token, and goes by SentencePiece's scores, not by the merges.
    overwrite_items(output, "tokenizer.ggml.token_type", dict.fromkeys(vocabulary.answer_tokens, USER_DEFINED))
    if vocabulary.is_sentencepiece:
        overwrite_items(output, "tokenizer.ggml.scores", vocabulary.scores())


def quantize(source: Path, output: Path, kind: str) -> None:
    said = _call("llama-quantize", ["llama-quantize", source, output, kind], output)
    if fallback := re.search(r"(\d+) of \d+ tensor\(s\) required fallback", said):
        log.info(f"The rows of {fallback[1]} tensors do not divide into {kind}'s blocks, so they have a larger type.")
