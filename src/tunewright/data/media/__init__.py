"""Images and videos: where a row's are, how they are decoded, and what the model's processor makes of them.

Importing this loads neither Pillow nor PyAV. Samples hold only references, and pixels are made when a step needs them.
"""

from tunewright.data.media.processing import Media, load_media
from tunewright.data.media.references import image_uri

__all__ = ["Media", "image_uri", "load_media"]
