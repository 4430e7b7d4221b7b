"""A base model's generation settings, as they can be saved and as an export has them."""

import copy

from transformers import GenerationConfig

from ltune.types import Vocabulary

_MODES = ("do_sample", "num_beams", "use_cache", "return_dict_in_generate")
_LIMITS = ("max_new_tokens", "max_length", "min_new_tokens", "min_length", "max_time")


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


def for_export(base: GenerationConfig, vocabulary: Vocabulary) -> GenerationConfig:
    """An answer ends at one of the run's stop tokens, and nowhere else. vLLM would impose a limit on every request."""
    config = copy.deepcopy(base)
    config.eos_token_id, config.pad_token_id = list(vocabulary.stop_ids), vocabulary.pad_id
    for name in _LIMITS:
        setattr(config, name, None)
    config._from_model_config = False
    return config
