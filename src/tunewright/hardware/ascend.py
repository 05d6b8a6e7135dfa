"""Ascend chips by SoC number, and which torch_npu goes with which CANN."""

from dataclasses import dataclass
from types import MappingProxyType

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

# From the compatibility table of torch_npu. Each release needs the torch of the same number, without `.postN`.
CANN_PAIRINGS = MappingProxyType(
    {
        "9.1.0": ("2.12.0", "2.11.0", "2.10.0.post4", "2.9.0.post6", "2.7.1.post8"),
        "9.0.0": ("2.9.0.post2", "2.8.0.post4", "2.7.1.post4"),
        "8.5.0": ("2.9.0", "2.8.0.post2", "2.7.1.post2", "2.6.0.post5"),
        "8.3.RC1": ("2.8.0", "2.7.1", "2.6.0.post3", "2.1.0.post17"),
        "8.2.RC1": ("2.6.0", "2.5.1.post1", "2.1.0.post13"),
        "8.1.RC1": ("2.5.1", "2.4.0.post4", "2.3.1.post6", "2.1.0.post12"),
        "8.0.0": ("2.4.0.post2", "2.3.1.post4", "2.1.0.post10"),
        "8.0.RC3": ("2.4.0", "2.3.1.post2", "2.1.0.post8"),
        "8.0.RC2": ("2.3.1", "2.2.0.post2", "2.1.0.post6"),
        "8.0.RC1": ("2.2.0", "2.1.0.post4"),
        "7.0.0": ("2.1.0",),
        "7.0.RC1": ("2.1.0.rc1",),
    }
)


def ascend_chip(soc: int) -> AscendChip:
    """The chip behind `get_soc_version()`. One newer than this table counts as the newest in it."""
    for chip in ASCEND_CHIPS:
        if soc in chip.socs:
            return chip
    raise DeviceError(
        f"torch_npu does not recognise this Ascend chip (SoC number {soc}).",
        "Install a newer torch_npu with its CANN; `tunewright doctor` shows what is installed.",
    )


def torch_npu_releases_for(cann: str) -> tuple[str, ...]:
    """Newest first. Empty for a CANN that the table lacks, which is unknown rather than wrong."""
    line = cann.upper().split(".")[:3]  # 8.0.RC3.alpha003 belongs to 8.0.RC3
    return CANN_PAIRINGS.get(".".join(line), ())


def cann_releases_for(torch_npu: str) -> tuple[str, ...]:
    """The CANN that this exact torch_npu was released with; empty if the table lacks it."""
    public = torch_npu.partition("+")[0]
    return tuple(cann for cann, releases in CANN_PAIRINGS.items() if public in releases)
