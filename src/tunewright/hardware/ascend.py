"""Ascend chips by SoC number, and which torch_npu goes with which CANN."""

from dataclasses import dataclass

from tunewright.errors import DeviceError


@dataclass(frozen=True)
class AscendChip:
    family: str
    socs: range
    bf16: bool
    saturates: bool  # an overflow gives the largest finite value, so `isfinite` never sees it
    fused_attention: bool
    trains: bool
    kernels: str  # the chip's name in CANN's kernels package


# Names mislead: `Ascend910B` with no digit after it is first-generation hardware (SoC 104), not an A2.
# torch_npu reports bf16 for every SoC from 220 up; nothing documents it on the 310B.
ASCEND_CHIPS = (
    AscendChip("910", range(100, 200), bf16=False, saturates=True, fused_attention=False, trains=True, kernels="910"),
    AscendChip(
        "310P", range(200, 220), bf16=False, saturates=True, fused_attention=False, trains=False, kernels="310p"
    ),
    AscendChip("A2", range(220, 240), bf16=True, saturates=False, fused_attention=True, trains=True, kernels="910b"),
    AscendChip(
        "310B", range(240, 250), bf16=False, saturates=True, fused_attention=False, trains=False, kernels="310b"
    ),
    AscendChip("A3", range(250, 260), bf16=True, saturates=False, fused_attention=True, trains=True, kernels="910_93"),
    AscendChip("950", range(260, 1000), bf16=True, saturates=False, fused_attention=True, trains=True, kernels="950"),
)

# From the release notes of TorchNPU 26.2, the first with builds for Python 3.14. Each torch_npu needs the torch of the
# same number, without `.postN`.
RECOMMENDED_TORCH_NPU, RECOMMENDED_CANN, OLDEST_CANN = "2.14.0", "9.2.0", "8.5.0"


def ascend_chip(soc: int) -> AscendChip:
    """The chip behind `get_soc_version()`. One newer than this table counts as the newest in it."""
    for chip in ASCEND_CHIPS:
        if soc in chip.socs:
            return chip
    raise DeviceError(
        f"torch_npu does not recognise this Ascend chip (SoC number {soc}).",
        "Install a newer torch_npu with its CANN; `tunewright doctor` shows what is installed.",
    )
