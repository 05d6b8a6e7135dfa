"""Huawei's Ascend chips, through torch_npu."""

from tunewright.devices.ascend.device import AscendDevice, ascend_available

__all__ = ["AscendDevice", "ascend_available"]
