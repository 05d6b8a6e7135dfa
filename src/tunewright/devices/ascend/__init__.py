"""Huawei's Ascend chips, through torch_npu."""

from tunewright.devices.ascend.device import AscendDevice, ascend_cards

__all__ = ["AscendDevice", "ascend_cards"]
