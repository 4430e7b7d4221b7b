"""The engine's start-up check: on this model and this hardware, it must give the logits of the plain path."""

import logging
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ltune.engine.attention import MIN_SHARED
from ltune.engine.coroutines import Coroutine
from ltune.engine.engine import Engine, Mode, cache_budget
from ltune.engine.reads import Read
from ltune.errors import first_line, is_out_of_memory, require
from ltune.model.network import SINGLE_ROWS, Network
from ltune.model.planning.probes import made_up_image, without_experts
from ltune.model.planning.selfcheck import Rounding
from ltune.types import Sequence

log = logging.getLogger(__name__)

_LENGTHS = (MIN_SHARED + 8, MIN_SHARED + 7, MIN_SHARED + 6, MIN_SHARED)
_ASKED, _STEPS = 3, 2
_REMEDIES = {
    Mode.FLAT: "The engine attends to a shared prefix for each row, since with one matmul for all,",
    Mode.PADDED: "Rows are answered in padded batches, since in one flat row,",
    Mode.SINGLE: "Rows are answered one at a time, since in a padded batch,",
    Mode.UNCACHED: "Each token needs a pass over its whole row, since with the model's own cache,",
}
_modes = WeakKeyDictionary[Network, dict[bool, Mode]]()


def reading(ids: list[int], vocabulary_size: int) -> Coroutine[Tensor]:
    """All log-probabilities at the last positions: at the end of a prompt, and then a token at a time."""
    parts: list[Tensor] = []
    for length in range(len(ids) - _STEPS, len(ids) + 1):
        asked = 1 if parts else _ASKED
        scores = yield Read(ids[:length], asked, np.tile(np.arange(vocabulary_size), (asked, 1)))
        parts.append(torch.tensor(scores.log_probs))
    return torch.cat(parts)


def _rows(network: Network, seed: int) -> list[list[int]]:
    """All but the last share a prefix. With images, the last starts like them, and has another image."""
    rows = np.random.default_rng(seed).integers(network.vocabulary.size, size=(len(_LENGTHS), max(_LENGTHS)))
    rows[1:-1, :MIN_SHARED] = rows[0, :MIN_SHARED]
    if not network.is_checked_on_images:
        return rows.tolist()
    images = [made_up_image("a")] * (len(rows) - 1) + [made_up_image("b")]
    start = rows[0, :2].tolist()
    return [start + image + row[2 + len(image) :] for row, image in zip(rows.tolist(), images, strict=True)]


def _plain_logits(network: Network, rows: list[list[int]]) -> Tensor:
    with network.inference(plain=True) as model, network.padded([Sequence.of(ids, []) for ids in rows]) as (_, inputs):
        unpadded = {name: inputs[name] for name in inputs.keys() - {"attention_mask", "position_ids"}}
        logits = model(**unpadded, use_cache=False).logits
    return logits[..., : network.vocabulary.size].float().cpu()


def _at_the_ends(logits: Tensor) -> Tensor:
    return torch.stack([row[length - _ASKED - _STEPS : length] for row, length in zip(logits, _LENGTHS, strict=True)])


def _error(logits: Tensor, reference: Tensor) -> float:
    """That of the worst token. Adding one number to all its logits changes nothing."""
    return float(((logits - reference).std(-1) / reference.std(-1).clamp(min=1e-6)).max())


def is_plain(network: Network, mode: Mode) -> bool:
    """Whether the model runs without its speed-ups, which may be why a better mode failed."""
    return mode < _best_mode(network) and mode < Mode.FLAT


def _objection(network: Network, mode: Mode) -> str | None:
    rounding, errors = Rounding.of(network), []
    for seed in range(rounding.probes):
        rows = _rows(network, seed)
        with sdpa_kernel(SDPBackend.MATH):
            reference = _at_the_ends(_plain_logits(network, rows))
        if not reference.isfinite().all():  # training has broken down, and no mode is to blame
            return None
        coroutines = (reading(row[:length], reference.shape[-1]) for row, length in zip(rows, _LENGTHS, strict=True))
        try:
            with network.inference(is_plain(network, mode)):
                results = dict(Engine(network, mode, len(rows), cache_budget(network), retries=False).run(coroutines))
        except Exception as error:  # a kernel may refuse this device or these shapes
            if is_out_of_memory(error):
                raise
            return f"it fails with {type(error).__name__}: {first_line(error)}"
        errors.append(_error(torch.stack([results[number] for number in range(len(rows))]), reference))
        if errors[-1] < rounding.tolerance(0):
            return None
        singly = _at_the_ends(torch.cat([_plain_logits(network, [row]) for row in rows]))
        if errors[-1] < rounding.tolerance(_error(singly, reference)):
            return None
    return f"its results differ from the plain path's by {min(errors):.1e}"


def _best_mode(network: Network) -> Mode:
    if "flatten" in network.speed_ups and not network.unsupported_reason("share_prefixes"):
        return Mode.SHARED
    return Mode.SINGLE if SINGLE_ROWS in network.speed_ups else Mode.PADDED


def _examine(network: Network) -> Mode:
    mode, warning = _best_mode(network), None
    while reason := _objection(network, mode):
        require(mode > Mode.UNCACHED, f"ltune cannot generate with this model: {reason}. A newer transformers may.")
        mode = Mode(mode - 1)
        warning = f"{_REMEDIES[mode]} {reason}."
    if warning:
        log.warning(warning)
    return mode


def choose_mode(network: Network) -> Mode:
    """It takes four small passes, once for a network, and again when that has come to keep dense weights."""
    known = _modes.setdefault(network, {})
    if network.keeps_dense not in known:
        with without_experts(network):
            known[network.keeps_dense] = _examine(network)
    return known[network.keeps_dense]
