"""A student's teacher: a run, a model or an adapter. It is compared with the student before any weights load."""

import json
import logging
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import xxhash

from ltune.data.reading.rows import BadRow
from ltune.data.shapes.records import Conversation
from ltune.data.tokens.encode import Encoder
from ltune.errors import UserError, require
from ltune.hub import cache_folder, identify_adapter
from ltune.loading.data import load_encoder
from ltune.loading.networks import load_fast
from ltune.loading.pretrained import open_model
from ltune.model.network import Network
from ltune.model.planning.dimensions import Dimensions
from ltune.model.planning.footprint import weight_bytes
from ltune.objectives.teacher import Teacher, TeacherOptions, TeacherSize
from ltune.run.run import Run
from ltune.types import Vocabulary
from ltune.version import __version__

log = logging.getLogger(__name__)

KEY = "objective.teacher"


def _open(options: TeacherOptions, trust_code: bool) -> Run:
    require(
        not (options.quantization and (Path(options.name).expanduser() / "run.json").exists()),
        f"objective.teacher_quantization is for a model or an adapter. The run {options.name} loads as it trained.",
        KEY,
    )
    try:
        run = open_model(options.name, options.quantization, trust_code)
        load_encoder(run), run.digest
    except UserError as error:
        reason = str(error).replace("add --trust_code", "set model.trust_remote_code to true")
        raise UserError(f"{KEY}: {reason}", KEY) from None
    return run


def _common_tokens(name: str, teacher: Encoder, student: Encoder) -> int:
    """Their heads may be padded in any way. Only a pad token, which is never predicted, may be one's alone."""
    theirs, ours = ({i: token for token, i in e.tokenizer.library.get_vocab().items()} for e in (teacher, student))
    pads = {encoder.tokenizer.library.pad_token_id for encoder in (teacher, student)} - (theirs.keys() & ours.keys())
    if differing := sorted({token for token, _ in theirs.items() ^ ours.items()} - pads):
        first = differing[0]
        raise UserError(
            f"{KEY}: {name} has another vocabulary than the student, so its predictions would mean other tokens. "
            f"{len(differing):,} differ: token {first:,} is {theirs.get(first)!r} there and {ours.get(first)!r} here. "
            "Use a teacher of the same family and with the same added tokens, or train on what `ltune generate` "
            "gets from this one.",
            KEY,
        )
    return max(theirs.keys() & ours.keys()) + 1


def _check_stops(name: str, theirs: Vocabulary, ours: Vocabulary, student: Encoder) -> None:
    ends = student.tokenizer.library.convert_ids_to_tokens([theirs.stop_ids[0], ours.stop_ids[0]])
    require(
        theirs.stop_ids[0] in ours.stop_ids and ours.stop_ids[0] in theirs.stop_ids,
        f"{KEY}: {name} ends an answer with {ends[0]}, and the student with {ends[1]}, so it would learn never to "
        "stop. Give it the teacher's template, by naming the teacher's tokenizer in tokenizer.name_or_path.",
        KEY,
    )


def _writes_alike(teacher: Encoder, student: Encoder) -> bool:
    chat = Conversation([{"role": "system", "content": "a"}, {"role": "user", "content": "b"}])
    try:
        return teacher.prompt(chat)[1] == student.prompt(chat)[1]
    except BadRow:
        return teacher.tokenizer.library.chat_template == student.tokenizer.library.chat_template


def _size(run: Run, dtype: torch.dtype) -> TeacherSize:
    config, vocabulary = run.tuned_config, run.record.vocabulary
    skeleton = Network.load(config, vocabulary, torch.device("meta"), dtype)
    shape = Dimensions.of(skeleton.language_model.config)
    layer = dtype.itemsize * (4 * shape.hidden + 3 * shape.inner)
    return TeacherSize(weight_bytes(skeleton, config), layer, vocabulary.size, load_encoder(run).max_positions)


def _load(run: Run, dtype: torch.dtype) -> Network:
    log.info("Loading the teacher.")
    # Lightning validates in inference mode, and the start-up check needs gradients.
    with torch.inference_mode(False):
        return load_fast(run, dtype=dtype)


def open_teacher(
    options: TeacherOptions,
    student: Encoder,
    vocabulary: Vocabulary,
    is_chat: bool,
    device: torch.device,
    dtype: torch.dtype,
) -> Teacher:
    """It computes in the student's dtype. Its weights load when it first has to read a row."""
    config = student.config
    run = _open(options, config.model.trust_remote_code)
    encoder, model = load_encoder(run), run.config.model
    tokens = _common_tokens(options.name, encoder, student)
    if is_chat or not run.record.is_chat:  # a chat model ends plain text as its base did
        _check_stops(options.name, run.record.vocabulary, vocabulary, student)
    if is_chat and run.record.is_chat and not _writes_alike(encoder, student):
        log.warning(
            f"The teacher reads the student's prompts, and {options.name} is used to another chat template. "
            "To use that one, name the teacher's tokenizer in tokenizer.name_or_path."
        )
    if is_chat and run.config.data.system_prompt not in (None, "", config.data.system_prompt):
        log.warning(
            f"The teacher reads the student's prompts, and {options.name} was trained with a data.system_prompt that "
            "they lack. Set the same one here."
        )
    key = [
        *(__version__, run.record.base, run.digest, identify_adapter(run.config)),
        *(model.adapter and model.adapter.merge, model.config_name_or_path, model.code_revision, model.load_as),
        *(part and asdict(part) for part in (model.quantization, model.lora)),
        *(str(dtype), tokens),
    ]
    identity = xxhash.xxh3_128_hexdigest(json.dumps(key, sort_keys=True, default=str).encode())
    size, folder = _size(run, dtype), cache_folder(config)
    return Teacher(partial(_load, run, dtype), identity, size, tokens, folder, options.store_bytes, device, dtype)
