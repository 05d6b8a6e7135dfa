"""Set-up and kernels of each kind of device. Nothing above this package branches on a vendor."""

import torch

from tunewright.devices.ascend import AscendDevice, ascend_available
from tunewright.devices.base import Device
from tunewright.devices.cpu import CpuDevice
from tunewright.devices.cuda import CudaDevice

__all__ = ["CpuDevice", "Device", "open_device"]


def open_device(use_cpu: bool = False) -> Device:
    if not use_cpu and torch.cuda.is_available():
        return CudaDevice()
    if not use_cpu and ascend_available():
        return AscendDevice()
    return CpuDevice()
