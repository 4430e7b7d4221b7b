"""A prompt's tokens with its images: as the model's processor writes them, and then each image's own ids."""

from transformers import PreTrainedConfig

from ltune.config import Config
from ltune.data.reading.rows import BadRow, counted
from ltune.data.tokens.tokenizer import Tokenizer
from ltune.images.families import blindness, has_tower
from ltune.images.pictures import BadImage, Picture
from ltune.images.processor import Processor
from ltune.types import Image


class ImageTokens:
    def __init__(self, config: Config, architecture: PreTrainedConfig, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.processor = tokenizer, Processor(config, architecture)
        self.blindness, self.has_tower = blindness(config.model, architecture), has_tower(architecture)

    @property
    def identity(self) -> str:
        """Changes whenever the same picture could get other tokens."""
        return self.blindness or self.processor.identity

    def expanded(self, picture: Picture) -> tuple[str, Image]:
        if self.blindness:
            raise BadRow("an image that the model cannot see", self.blindness)
        try:
            return self.processor.expanded(picture)
        except BadImage as fault:
            raise BadRow(fault.reason, fault.detail) from None

    def encode(self, text: str, pictures: list[Picture]) -> list[int]:
        """`text` is the template's. Markers may merge with the text beside them, so it is expanded as text."""
        (texts, images), processor = zip(*map(self.expanded, pictures), strict=True), self.processor
        first, *others = text.split(processor.mark)
        if len(others) < len(pictures):
            raise BadRow(
                "the template drops an image",
                f"it must write {processor.mark} for each. Set tokenizer.chat_template to processor",
            )
        ids = self._tokenizer.encode(first + "".join(map(str.__add__, texts, others)))
        own = [token for image in images for token in image.id_list()]
        if len(others) > len(pictures) or ids.count(processor.placeholder_id) != len(own):
            detail = f"the text holds the model's own marker for one, beside its {counted(len(pictures), 'image')}"
            raise BadRow("images and their places differ in number", detail)
        waiting, placeholder = iter(own), processor.placeholder_id
        return [next(waiting) if token == placeholder else token for token in ids]
