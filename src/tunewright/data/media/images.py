"""Reads an image as people see it, upright and in RGB, at the size that the recipe allows."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tunewright.data.conversation import UnusableRow
from tunewright.data.media.references import open_reference, shown
from tunewright.data.media.sizes import Area, Size

MAX_PIXELS = 80_000_000  # of an image or a frame; decoded, that is a third of a GiB
SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations


def image_size(file: str, area: Area) -> Size:
    """The header has the size. The rest is read too, a JPEG at an eighth of its scale, as a cut file has a good one."""
    with warnings.catch_warnings(), _opened(file) as image:
        warnings.simplefilter("ignore")  # about odd metadata, with no word of the file
        return area.fit(_load(image, (1, 1)))


def read_image(file: str, area: Area, size: Size | None = None) -> Image.Image:
    with _opened(file) as image:
        # A JPEG decodes several times faster at a fraction of its size. Twice what is needed loses nothing visible.
        width, height = area.fit(image.size)
        whole = _load(image, (2 * width, 2 * height))
        return plain(image).resize(size or area.fit(whole), Image.Resampling.BICUBIC)


def plain(image: Image.Image) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def too_large(file: str) -> UnusableRow:
    return UnusableRow(f"an image or frame over the limit of {MAX_PIXELS:,} pixels", shown(file))


def _load(image: Image.Image, enough: Size) -> Size:
    """Returns the upright size that the file states."""
    width, height = image.size
    image.draft(None, enough)
    image.load()
    return (height, width) if image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS else (width, height)


@contextmanager
def _opened(file: str) -> Iterator[Image.Image]:
    Image.init()
    formats = [name for name in Image.ID if name != "EPS"]  # which is a program, for Ghostscript to run
    try:
        with open_reference(file) as content, Image.open(content, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large(file)
            yield image
    except UnusableRow:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large(file) from None
    except Exception as error:  # each decoder fails in its own way
        raise UnusableRow("an image that is damaged, unreadable or of an unknown type", shown(file)) from error
