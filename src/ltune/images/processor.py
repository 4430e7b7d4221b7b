"""A model's own processor, for one image at a time: the text that stands for it, and the tower's inputs."""

import inspect
import json
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import PIL.Image
import xxhash
from transformers import PROCESSOR_MAPPING, AutoTokenizer, PreTrainedConfig
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from ltune.config import Config
from ltune.errors import UserError, did_you_mean, first_line, require
from ltune.hub import fetching, find_file, hub_options
from ltune.images.pictures import BadImage, Picture
from ltune.types import Image

OPTIONS_FILE = "image_options.json"
_KEY = "data.image_options"
_NOT_OPTIONS = {"return_tensors", "return_row_col_info", "data_format", "input_data_format", "device"}
TILE_TOKENS = "image_seq_len"
"""The one option that is the processor's own, and not its image processor's. Smaller tiles of SmolVLM need it."""
_OF_THE_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_REMEMBERED = 2**16


class _Expansion(NamedTuple):
    text: str
    tokens: int
    grid: tuple[int, int] | None


def exported_options(name: str, revision: str = "main", cache_dir: str | None = None) -> dict[str, Any]:
    """The `data.image_options` of the run that this model or adapter is an export of."""
    path = find_file(name, OPTIONS_FILE, revision, cache_dir)
    with fetching(_KEY, f"{OPTIONS_FILE} of {name}"):
        return dict(json.loads(path.read_bytes())) if path else {}


def _remembered(known: dict[Any, Any], key: Any, compute: Callable[[], Any]) -> Any:
    if (value := known.get(key)) is None:
        if len(known) >= _REMEMBERED:
            known.clear()
        value = known[key] = compute()
    return value


class Processor:
    """transformers' is loaded when the first image comes."""

    def __init__(self, config: Config, architecture: PreTrainedConfig) -> None:
        self._model, self._options, self._architecture = config.model, config.data.image_options, architecture
        self._sizes: dict[str, tuple[int, int]] = {}
        self._expansions: dict[tuple[int, int], _Expansion] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_library"}

    @cached_property
    def _library(self) -> Any:
        """On Pillow, so that every machine gets the same pixels, and without the part for videos.

        It has a tokenizer of its own, since some processors add to theirs.
        """
        name, arguments = self._model.name_or_path, hub_options(self._model)
        with fetching("model.name_or_path", f"the image processor of {name}"):
            kind = PROCESSOR_MAPPING[type(self._architecture)]
            images = AutoImageProcessor.from_pretrained(name, backend="pil", **arguments)
            own = inspect.signature(kind).parameters.keys()
            known = sorted((images.valid_kwargs.__annotations__.keys() - _NOT_OPTIONS) | (own & {TILE_TOKENS}))
            for option in self._options:
                hint = did_you_mean(option, known) or f" It has: {', '.join(known)}."
                require(option in known, f"{_KEY}: this model's processor has no option {option}.{hint}", _KEY)
            settings = kind.get_processor_dict(name, **arguments)[0] | {
                "image_processor": images,
                "tokenizer": AutoTokenizer.from_pretrained(name, **arguments),
                "video_processor": None,
                **{name: value for name, value in self._options.items() if name == TILE_TOKENS},
            }
            stills = type(
                kind.__name__, (kind,), {"get_attributes": staticmethod(lambda: ["image_processor", "tokenizer"])}
            )
            library = stills(**{key: settings[key] for key in settings.keys() & own})
        try:
            self._process(library, PIL.Image.new("RGB", (64, 64)))
        except Exception as error:  # a wrong value may fail anywhere
            if not self._options:
                raise
            raise UserError(f"{_KEY}: the model's processor refuses them: {first_line(error)}", _KEY) from None
        return library

    def _process(self, library: Any, image: PIL.Image.Image, **arguments: Any) -> Any:
        options = {name: value for name, value in self._options.items() if name != TILE_TOKENS}
        return library(text=[library.image_token], images=[[image]], images_kwargs=options, **arguments)

    @cached_property
    def identity(self) -> str:
        """Of all that decides an image's tokens and pixels."""
        settings = json.dumps([self._library.to_dict(), self._options], sort_keys=True, default=str)
        return xxhash.xxh3_128_hexdigest(settings.encode())

    @property
    def mark(self) -> str:
        """What a chat template writes for an image."""
        return self._library.image_token

    @property
    def placeholder_id(self) -> int:
        """The token in whose place the features go."""
        return self._architecture.image_token_id

    def _expand(self, picture: Picture, size: tuple[int, int]) -> _Expansion:
        library = self._library
        try:
            result = self._process(
                library, PIL.Image.new("RGB", size), return_text_replacement_offsets=True, return_tensors=None
            )
        except ValueError as error:
            detail = f"{picture} has {size[0]} x {size[1]} pixels, and the processor says: {first_line(error)}"
            raise BadImage("an image that the model cannot take", detail) from None
        grid = None
        if "image_grid_thw" in result:
            rows, columns = (
                int(cells) // library.image_processor.merge_size for cells in result["image_grid_thw"][0][1:]
            )
            grid = rows, columns
        tokens = list(result["input_ids"][0]).count(self.placeholder_id)
        return _Expansion(result["text_replacement_offsets"][0][0]["replacement"], tokens, grid)

    def expanded(self, picture: Picture) -> tuple[str, Image]:
        """The text that takes the mark's place, and the image among its tokens. Both follow from the picture's size."""
        size = _remembered(self._sizes, picture.digest, lambda: picture.open().size)
        text, tokens, grid = _remembered(self._expansions, size, lambda: self._expand(picture, size))
        key = xxhash.xxh3_128_hexdigest(json.dumps([picture.digest, self._options], sort_keys=True).encode())
        return text, Image(key, tokens, grid, picture.source, picture.digest, picture.is_data)

    def pixels(self, image: Image) -> dict[str, Any]:
        """The arguments of the model's `get_image_features`."""
        picture = Picture(image.source)
        require(picture.digest == image.digest, f"{picture} has changed since it was read. Run the command again.")
        result = self._process(self._library, picture.open(), return_tensors="pt")
        return {name: value for name, value in result.items() if name not in _OF_THE_TEXT}
