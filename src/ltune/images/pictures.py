"""An image file as a viewer shows it."""

import base64
import io
import stat
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from ltune.errors import UserError, first_line

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
MAX_PIXELS = 80_000_000
MAX_BYTES = 2**28
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow has others, of which some run another program."""
_THUMBNAIL = 256


class BadImage(UserError):
    """`reason` is what it has in common with others of its kind."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason, self.detail = reason, detail


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which would leave a 16-bit image white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    white = 65535 if image.mode != "F" else max(float(values.max()), 1)
    grey = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    with suppress(ImageCms.PyCMSError, OSError):  # a viewer passes over a profile that is damaged or does not fit
        if profile and image.mode in ("RGB", "CMYK", "L"):
            own, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, own, srgb, outputMode="RGB") or image
    return image.convert("RGB")


def _as_viewed(image: Image.Image) -> Image.Image:
    """Upright, in sRGB, and on white."""
    profile, image = image.info.get("icc_profile"), _in_eight_bits(ImageOps.exif_transpose(image))
    if not image.has_transparency_data:
        return _in_srgb(image.convert("RGB") if image.mode == "P" else image, profile)
    layered, white = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    return Image.composite(_in_srgb(layered.convert("RGB"), profile), white, layered.getchannel("A"))


def _data_url(image: Image.Image, kind: str) -> str:
    image.save(file := io.BytesIO(), kind, icc_profile=None)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


@dataclass(frozen=True)
class Picture:
    """Nothing is read until it is asked for."""

    source: str | bytes
    """A file's path, or its content."""
    is_data: bool = False
    """Whether it is of a row of data, and so will come again. Of no other does anything reach the disk."""

    def __repr__(self) -> str:
        return self.source if isinstance(self.source, str) else f"an image of {len(self.source):,} bytes"

    def content(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        try:
            facts = Path(self.source).stat()
            if not stat.S_ISREG(facts.st_mode):
                raise BadImage("missing image", f"{self} is not a file")
            if facts.st_size > MAX_BYTES:
                raise BadImage("oversized image", f"{self} has more than {MAX_BYTES // 2**20} MiB. Scale it down")
            return Path(self.source).read_bytes()
        except (OSError, ValueError) as error:
            raise BadImage("missing image", f"cannot read {self}: {getattr(error, 'strerror', error)}") from None

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.content())

    def open(self) -> Image.Image:
        """In RGB. Of an animation, the first frame."""
        content = self.content()
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                return _as_viewed(image)
        except Image.DecompressionBombError:
            raise BadImage("oversized image", f"{self} has more than {MAX_PIXELS:,} pixels. Scale it down") from None
        except UnidentifiedImageError:
            raise BadImage("damaged image", f"{self} is none of {', '.join(_FORMATS)}. Convert it") from None
        except Exception as error:  # each decoder has its own ways to fail
            raise BadImage("damaged image", f"{self}: {first_line(error)}") from None

    def data_url(self) -> str:
        """Without loss, for another program that need not turn it or know its colours."""
        return _data_url(self.open(), "png")

    def thumbnail(self) -> str:
        """A data URL for a page."""
        (image := self.open()).thumbnail((_THUMBNAIL, _THUMBNAIL))
        return _data_url(image, "jpeg")
