"""A base model's generation settings."""

import copy

from transformers import GenerationConfig

_MODES = ("do_sample", "num_beams", "use_cache", "return_dict_in_generate")


def _is_valid(config: GenerationConfig) -> bool:
    try:
        config.validate(strict=True)
    except ValueError:
        return False
    return True


def saveable(config: GenerationConfig) -> GenerationConfig:
    """Without the settings that have no effect, such as a temperature with no sampling.

    transformers loads and ignores those, but refuses to save them.
    """
    if _is_valid(config):
        return config
    values, kept = config.to_diff_dict(), GenerationConfig()
    for name in sorted(values, key=lambda name: name not in _MODES):
        trial = copy.deepcopy(kept)
        setattr(trial, name, getattr(config, name))
        kept = trial if _is_valid(trial) else kept
    return kept
