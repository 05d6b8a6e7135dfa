"""Version numbers as vendors write them."""

import re

MINIMUM_TORCH = (2, 11)


def release(version: str) -> tuple[int, ...]:
    """The leading numbers, for comparison: `2.7.0a0+nv25.03` gives (2, 7, 0), and no number gives ()."""
    numbers = re.match(r"\d+(?:\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()
