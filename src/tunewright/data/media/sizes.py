"""How large an image or a frame is made, and which frames are taken."""

import math
from typing import NamedTuple

SHORTEST_SIDE = 32  # one token of Qwen's, whose processors refuse less
MAX_ASPECT, SQUASHED_ASPECT = 200, 180  # likewise

Size = tuple[int, int]  # width and height


class Area(NamedTuple):
    least: int
    most: int

    def fit(self, size: Size) -> Size:
        width, height = size
        scale = math.sqrt(min(max(width * height, self.least), self.most) / (width * height))
        width, height = (max(int(side * scale), SHORTEST_SIDE) for side in size)
        if max(width, height) > MAX_ASPECT * min(width, height):
            return min(width, SQUASHED_ASPECT * height), min(height, SQUASHED_ASPECT * width)
        return width, height


class Sampling(NamedTuple):
    area: Area
    fps: float
    most: int


class Clip(NamedTuple):
    """All that the processor needs to know of a video, but its pixels."""

    size: Size
    taken: tuple[int, ...]  # the frames' numbers
    total: int
    fps: float
