"""How much memory sampling takes beside the weights. It is freed before the training pass."""

from ltune.config import Config
from ltune.engine.backends import cached_bytes
from ltune.engine.generate import BATCH_SIZE
from ltune.model.hardware import Hardware
from ltune.model.kernels.forest import build_forest
from ltune.model.loading.quantizer import quantized_weights
from ltune.model.network import Network
from ltune.types import Example

_SPARE_SLOTS = 1.25
_LOGIT_COPIES = 3


def sampling_bytes(skeleton: Network, config: Config, hardware: Hardware, groups: list[Example], free: int) -> int:
    """For prompts with their answers. Dense weights take at most half of what is `free`, and so does the cache."""
    model = skeleton.language_model
    head = model.get_output_embeddings().weight
    copied = quantized_weights(model, config.model)
    copied += [head] if hardware.gains_from_onednn(skeleton.dtype) else []
    dense = min(skeleton.dtype.itemsize * sum(weight.numel() for weight in copied), max(free, 0) // 2)
    rows = [sequence.ids for group in groups for sequence in group][:BATCH_SIZE]
    cache = int(_SPARE_SLOTS * len(build_forest(rows, True).ids) * cached_bytes(skeleton))
    return dense + min(cache, max(free - dense, 0) // 2) + _LOGIT_COPIES * 4 * len(rows) * len(head)
