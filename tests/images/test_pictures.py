"""An image looks as it does in a viewer, and one that cannot be shown says why."""

import io
import os

import numpy as np
import pytest
from PIL import Image, ImageCms

from ltune.images.pictures import BadImage, Picture
from tests.support.vision import photo, png


def viewed(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    shown = Picture(file.getvalue()).open()
    assert shown.mode == "RGB"
    return np.asarray(shown)


@pytest.mark.parametrize(("orientation", "quarters"), [(1, 0), (8, 1), (3, 2), (6, 3)])
def test_a_photo_is_turned_by_its_tag(orientation, quarters):
    (exif := Image.Exif())[0x0112] = orientation
    assert np.array_equal(viewed(photo(0), exif=exif), np.rot90(np.asarray(photo(0)), quarters))


def test_modes_have_the_colours_that_a_viewer_shows():
    palette = Image.new("P", (2, 1))
    palette.putpalette([10, 20, 30, 200, 0, 0])
    palette.putpixel((1, 0), 1)
    assert viewed(palette).tolist() == [[[10, 20, 30], [200, 0, 0]]]
    assert viewed(palette, transparency=0).tolist() == [[[255, 255, 255], [200, 0, 0]]]
    assert viewed(Image.new("RGBA", (1, 1), (0, 0, 0, 0))).tolist() == [[[255, 255, 255]]]
    assert viewed(Image.new("LA", (1, 1), (0, 128))).tolist() == [[[127, 127, 127]]]
    assert viewed(Image.new("1", (1, 1), 1)).tolist() == [[[255, 255, 255]]]
    assert viewed(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")[0, 0].tolist() == pytest.approx(
        [255, 0, 0], abs=2
    )
    deep = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    assert viewed(deep)[0, :, 0].tolist() == viewed(deep, "TIFF")[0, :, 0].tolist() == [0, 100, 255]
    assert viewed(deep, transparency=0)[0, :, 0].tolist() == [255, 100, 255]


def test_a_colour_profile_is_applied_and_a_damaged_one_is_not():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    red = Image.new("RGB", (1, 1), (255, 0, 0))
    assert viewed(red, icc_profile=swapped)[0, 0].tolist() == pytest.approx([0, 0, 255], abs=2)
    assert viewed(red, icc_profile=b"nonsense")[0, 0].tolist() == [255, 0, 0]


def test_what_cannot_be_shown_says_why(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "large.png")
    os.mkfifo(tmp_path / "pipe.png")
    for source, reason in {
        str(tmp_path / "absent.png"): "missing image",
        str(tmp_path / "pipe.png"): "missing image",
        str(tmp_path / "large.png"): "oversized image",
        png(0)[:200]: "damaged image",
        b"%!PS-Adobe-3.0 EPSF-3.0": "damaged image",
        b"": "damaged image",
    }.items():
        with pytest.raises(BadImage, match=reason):
            Picture(source).open()
