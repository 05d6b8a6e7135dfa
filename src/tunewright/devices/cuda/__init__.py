"""NVIDIA cards."""

from tunewright.devices.cuda.device import CudaDevice

__all__ = ["CudaDevice"]
