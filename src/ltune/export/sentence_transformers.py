"""A retriever as a folder that sentence-transformers loads with its own modules alone.

The tokenizer's post-processor adds a text's frame, so truncation cuts the text and never the frame. It can add only
one, so where queries and passages end differently, a router leads each to its own tokenizer and copy of the model.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForImageTextToText, AutoTokenizer, PreTrainedTokenizerFast

from ltune.atomic import link
from ltune.data.retrieval.frames import EmbeddingEncoder, Frame, TextKind
from ltune.errors import require
from ltune.evaluation.retrieval.embed import embedding_encoder, width_of
from ltune.export.merge import Base, LogitCheck, save_merged
from ltune.loading.networks import auto_class_of
from ltune.run.run import Run

_ROUTES: dict[TextKind, str] = {"query": "query", "passage": "document"}
_PROBES = ('Tides, in "1687".', " Élan\n\n日本語 ", "word " * 2**13)
_CLASSES = {
    "Transformer": "sentence_transformers.base.modules.transformer.Transformer",
    "Router": "sentence_transformers.base.modules.router.Router",
    "WordWeights": "sentence_transformers.sentence_transformer.modules.word_weights.WordWeights",
    "Pooling": "sentence_transformers.sentence_transformer.modules.pooling.Pooling",
    "Normalize": "sentence_transformers.base.modules.normalize.Normalize",
}


def _write(path: Path, values: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def check_exportable(run: Run) -> None:
    library = embedding_encoder(run).tokenizer.library
    for is_fine, reason in (
        (library.is_fast, "its tokenizer has no tokenizer.json"),
        (auto_class_of(run) is not AutoModelForImageTextToText, "its model has a vision tower"),
    ):
        require(is_fine, f"This run has no export for sentence-transformers, since {reason}. Use --format merged.")


def _write_input(folder: Path, encoder: EmbeddingEncoder, frames: Mapping[TextKind, Frame]) -> None:
    """The tokenizer and settings of a Transformer module, for frames that have the same tokens."""
    library, frame = encoder.tokenizer.library, next(iter(frames.values()))
    ends = [(name, ids) for name, ids in (("opening", frame.opening), ("ending", frame.ending)) if ids]
    special = [{"id": name, "ids": ids, "tokens": library.convert_ids_to_tokens(ids)} for name, ids in ends]
    backend = Tokenizer.from_str(library.backend_tokenizer.to_str())
    single = ["opening"] * bool(frame.opening) + ["$A", "ending"]
    backend.post_processor = TemplateProcessing(single=single, special_tokens=special)
    PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=library.pad_token,
        model_max_length=max(own.limit for own in frames.values()),
        truncation_side="left" if frame.cuts_left else "right",
        split_special_tokens=library.split_special_tokens,
    ).save_pretrained(folder)
    saved = AutoTokenizer.from_pretrained(folder, trust_remote_code=encoder.config.model.trust_remote_code)
    for kind, own in frames.items():
        for text in _PROBES:
            ids = saved(own.instruction + text, truncation=True, max_length=own.limit)["input_ids"]
            require(
                ids == encoder.embedded(text, kind).ids.tolist(),
                "transformers would tokenize this export's texts otherwise than in training. Use --format merged.",
            )
    limits = {f"{_ROUTES[kind]}_length": own.limit for kind, own in frames.items()}
    modalities = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    settings = {**limits, "modality_config": modalities, "module_output_name": "token_embeddings"}
    _write(folder / "sentence_bert_config.json", settings)


def _write_routes(run: Run, folder: Path, encoder: EmbeddingEncoder, base: Base) -> LogitCheck:
    """The weights are linked, so that they take the disk once."""
    folder.mkdir()
    check = save_merged(run, folder / "document", base)
    (folder / "query").mkdir()
    for file in (folder / "document").iterdir():
        link(file, folder / "query" / file.name)
    for kind, route in _ROUTES.items():
        _write_input(folder / route, encoder, {kind: encoder.frames[kind]})
    routes = {
        "types": dict.fromkeys(_ROUTES.values(), _CLASSES["Transformer"]),
        "structure": {route: [route] for route in _ROUTES.values()},
        "parameters": {"default_route": "document", "allow_empty_key": True},
    }
    _write(folder / "router_config.json", routes)
    return check


def write_sentence_transformers(run: Run, folder: Path, base: Base) -> LogitCheck:
    encoder = embedding_encoder(run)
    query, passage, library = encoder.frames["query"], encoder.frames["passage"], encoder.tokenizer.library
    modules: dict[str, dict[str, Any]] = {}
    if is_routed := query.ending != passage.ending:
        check = _write_routes(run, folder, encoder, base)
        # Only the pooled tokens have a weight in the mean. Words are named by their ids, since case is ignored.
        weights = {str(token): 1 for frame in (query, passage) for token in frame.ending[-frame.pooled :]}
        words = list(map(str, range(len(library))))
        modules["WordWeights"] = {"vocab": words, "word_weights": weights, "unknown_word_weight": 0}
    else:
        check = save_merged(run, folder, base)
        _write_input(folder, encoder, encoder.frames)
    pooling = {"embedding_dimension": width_of(run, None), "pooling_mode": "mean" if is_routed else "lasttoken"}
    modules |= {"Pooling": pooling, "Normalize": {}}
    paths = {"Router" if is_routed else "Transformer": ""} | {name: f"{n}_{name}" for n, name in enumerate(modules, 1)}
    for name, settings in modules.items():
        _write(folder / paths[name] / "config.json", settings)
    entries = [{"idx": n, "name": str(n), "path": paths[name], "type": _CLASSES[name]} for n, name in enumerate(paths)]
    _write(folder / "modules.json", entries)
    prompts = {route: encoder.frames[kind].instruction for kind, route in _ROUTES.items()}
    settings = {"model_type": "SentenceTransformer", "prompts": prompts, "similarity_fn_name": "cosine"}
    _write(folder / "config_sentence_transformers.json", settings)
    return check
