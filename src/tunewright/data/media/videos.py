"""Takes evenly spaced frames from a video file, or from a list of images."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import av
import numpy as np
from PIL import Image

from tunewright.data.conversation import UnusableRow
from tunewright.data.media.images import MAX_PIXELS, image_size, read_image, too_large
from tunewright.data.media.references import open_reference, shown
from tunewright.data.media.sizes import Clip, Sampling

logger = logging.getLogger(__name__)

FEWEST_FRAMES = 2  # one patch in time, for Qwen


def clip_of(files: Sequence[str], sampling: Sampling) -> Clip:
    """A list of images is taken to be at `video_fps` already. A file's packets are counted without decoding them."""
    if len(files) > 1:
        taken = _spaced(len(files), sampling.most)
        sizes = [image_size(files[number], sampling.area) for number in taken]
        return Clip(sizes[0], taken, len(files), sampling.fps)
    with _opened(files[0]) as stream:
        packets = Counter(
            "cut" if packet.is_corrupt else "whole"
            for packet in stream.container.demux(stream)
            if packet.size and not packet.is_discard
        )
        if packets["cut"]:
            raise ValueError("the file ends inside a frame")
        total = packets["whole"]
        fps = float(stream.average_rate or stream.guessed_rate or sampling.fps)
    with _opened(files[0]) as stream:  # only a frame says how it is turned
        first = next(stream.container.decode(stream))
        size = (first.height, first.width) if round(first.rotation / 90) % 2 else (first.width, first.height)
    wanted = min(sampling.most, math.floor(total / fps * sampling.fps))
    return Clip(sampling.area.fit(size), _spaced(total, wanted), total, fps)


def read_frames(files: Sequence[str], clip: Clip, sampling: Sampling) -> list[Image.Image]:
    if len(files) > 1:
        return [read_image(files[number], sampling.area, clip.size) for number in clip.taken]
    frames: list[Image.Image] = []
    with _opened(files[0]) as stream:
        for number, frame in enumerate(_frames(stream, files[0])):
            if copies := clip.taken.count(number):
                image = frame.to_image().rotate(90 * round(frame.rotation / 90), expand=True)
                frames += [image.resize(clip.size, Image.Resampling.BICUBIC)] * copies
        if not frames:
            raise ValueError("no frame can be decoded")
    # A packet that is damaged, or comes before the first key frame, was counted and gave no picture.
    return frames + frames[-1:] * (len(clip.taken) - len(frames))


def _frames(stream: Any, file: str) -> Iterator[Any]:
    """Damage inside a stream shows only now, and one lost frame is no reason to end a run."""
    lost = 0
    for packet in stream.container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            lost += 1
    if lost:
        logger.warning("%s has %d damaged frames, which were skipped.", shown(file), lost)


def _spaced(total: int, wanted: int) -> tuple[int, ...]:
    return tuple(np.linspace(0, total - 1, max(FEWEST_FRAMES, min(total, wanted))).astype(int).tolist())


@contextmanager
def _opened(file: str) -> Iterator[Any]:
    try:
        # With no protocol allowed, a playlist cannot send FFmpeg to another file or to a host.
        with open_reference(file) as content, av.open(content, options={"protocol_whitelist": "none"}) as container:
            stream = container.streams.video[0]
            if stream.cctx.width * stream.cctx.height > MAX_PIXELS:
                raise too_large(file)
            yield stream
    except UnusableRow:
        raise
    except Exception as error:
        raise UnusableRow("a video that is damaged, unreadable or of an unknown type", shown(file)) from error
