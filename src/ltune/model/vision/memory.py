"""What images add to a pass's memory, from the model's config."""

from transformers import PreTrainedConfig

from ltune.model.network import Network


def _patches_per_token(config: PreTrainedConfig) -> int:
    vision = config.vision_config
    if tokens := getattr(config, "mm_tokens_per_image", None):
        return (vision.image_size // vision.patch_size) ** 2 // tokens
    sides = (getattr(part, name, None) for part in (config, vision) for name in ("scale_factor", "spatial_merge_size"))
    return next(filter(None, sides), 1) ** 2


def image_bytes(skeleton: Network, largest_image: int) -> tuple[int, int]:
    """For the one image that is in the tower at a time, and for each token of the pass."""
    if not (largest_image and (tower := skeleton.tower)):
        return 0, 0
    config, size = skeleton.language_model.config, skeleton.dtype.itemsize
    vision, patches = config.vision_config, _patches_per_token(config)
    layer = size * (8 * vision.hidden_size + 3 * vision.intermediate_size)
    layers = (getattr(vision, "depth", None) or vision.num_hidden_layers) if tower.has_adapter else 1
    pixels = 4 * 4 * 3 * vision.patch_size**2  # a few copies in float32
    levels = 1 + len(getattr(vision, "deepstack_visual_indexes", None) or ())
    features = 3 * size * config.get_text_config().hidden_size
    projector = 4 * size * patches * vision.hidden_size if tower.trains_projectors else 0
    kept_pixels = patches * pixels // 4 if tower.has_adapter else 0
    return largest_image * patches * (layers * layer + pixels), levels * (features + projector) + kept_pixels
