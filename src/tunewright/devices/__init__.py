"""Set-up and kernels of each kind of device. Nothing above this package branches on a vendor."""

import os

import torch

from tunewright.devices.ascend import AscendDevice, ascend_cards
from tunewright.devices.base import DTYPES, Device
from tunewright.devices.cpu import CpuDevice
from tunewright.devices.cuda import CudaDevice

__all__ = ["DTYPES", "CpuDevice", "Device", "open_device", "visible_cards"]


def visible_cards() -> int:
    """Starts no card, so that a launcher can ask."""
    return torch.cuda.device_count() if torch.cuda.is_available() else ascend_cards()


def open_device(use_cpu: bool = False) -> Device:
    """Under a launcher, the card of this rank."""
    index = int(os.environ.get("LOCAL_RANK", "0")) if "RANK" in os.environ else 0
    if not use_cpu and torch.cuda.is_available():
        return CudaDevice(index)
    if not use_cpu and ascend_cards():
        return AscendDevice(index)
    return CpuDevice()
