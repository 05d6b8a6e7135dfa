"""Facts about cards, their software and the host. Nothing here needs torch or a card."""

from tunewright.hardware.ascend import (
    ASCEND_CHIPS,
    OLDEST_CANN,
    RECOMMENDED_CANN,
    RECOMMENDED_TORCH_NPU,
    AscendChip,
    ascend_chip,
)
from tunewright.hardware.cards import CARDS, Card, find_card
from tunewright.hardware.host import host_memory, usable_cores
from tunewright.hardware.nvidia import CUDA_WHEELS, CudaWheel, cuda_wheel_for, has_kernels_for, minimum_driver
from tunewright.hardware.versions import MINIMUM_TORCH, release

__all__ = [
    "ASCEND_CHIPS",
    "CARDS",
    "CUDA_WHEELS",
    "MINIMUM_TORCH",
    "OLDEST_CANN",
    "RECOMMENDED_CANN",
    "RECOMMENDED_TORCH_NPU",
    "AscendChip",
    "Card",
    "CudaWheel",
    "ascend_chip",
    "cuda_wheel_for",
    "find_card",
    "has_kernels_for",
    "host_memory",
    "minimum_driver",
    "release",
    "usable_cores",
]
