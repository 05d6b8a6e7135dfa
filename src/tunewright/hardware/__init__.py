"""Facts about cards, their software and the host. Nothing here needs torch or a card."""

from tunewright.hardware.ascend import (
    ASCEND_CHIPS,
    CANN_PAIRINGS,
    AscendChip,
    ascend_chip,
    cann_releases_for,
    torch_npu_releases_for,
)
from tunewright.hardware.cards import CARDS, Card, find_card
from tunewright.hardware.host import host_memory, usable_cores
from tunewright.hardware.nvidia import CUDA_WHEELS, CudaWheel, cuda_wheel_for, has_kernels_for, minimum_driver
from tunewright.hardware.versions import MINIMUM_TORCH, release

__all__ = [
    "ASCEND_CHIPS",
    "CANN_PAIRINGS",
    "CARDS",
    "CUDA_WHEELS",
    "MINIMUM_TORCH",
    "AscendChip",
    "Card",
    "CudaWheel",
    "ascend_chip",
    "cann_releases_for",
    "cuda_wheel_for",
    "find_card",
    "has_kernels_for",
    "host_memory",
    "minimum_driver",
    "release",
    "torch_npu_releases_for",
    "usable_cores",
]
