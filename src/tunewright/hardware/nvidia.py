"""Which build of torch runs on which NVIDIA card and driver."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from tunewright.hardware.versions import release

# CUDA's minor versions are compatible, so only the major one sets the oldest Linux driver.
_OLDEST_DRIVERS = ((13, 580), (12, 525), (11, 450))


@dataclass(frozen=True)
class CudaWheel:
    cuda: str
    capabilities: range  # as in `sm_70`

    @property
    def index_url(self) -> str:
        return f"https://download.pytorch.org/whl/cu{self.cuda.replace('.', '')}"


# Official builds of torch 2.11 and later, best first.
CUDA_WHEELS = (
    CudaWheel("13.0", range(75, 130)),
    CudaWheel("12.6", range(50, 100)),
    CudaWheel("12.8", range(75, 130)),
)


def minimum_driver(cuda: str) -> int:
    """The oldest driver branch, such as 525, that runs a torch built for this CUDA."""
    return next((driver for major, driver in _OLDEST_DRIVERS if release(cuda) >= (major,)), 0)


def cuda_wheel_for(driver: str | None, capability: int | None) -> CudaWheel | None:
    """The build to install, or None if no supported torch fits. An unknown fact rules nothing out."""
    for wheel in CUDA_WHEELS:
        driver_fits = not driver or release(driver) >= (minimum_driver(wheel.cuda),)
        if driver_fits and (capability is None or capability in wheel.capabilities):
            return wheel
    return None


def has_kernels_for(architectures: Iterable[str], capability: int) -> bool:
    """Whether a build with this `torch.cuda.get_arch_list()` runs on the card.

    Machine code (`sm_80`) serves later cards of its generation, PTX (`compute_80`) serves every later card, and
    code with an `a` after its number serves that one card.
    """
    for kind, number, suffix in re.findall(r"(sm|compute)_(\d+)([a-z]?)", " ".join(architectures)):
        built = int(number)
        if suffix == "a":
            fits = built == capability
        else:
            fits = built <= capability and (kind == "compute" or built // 10 == capability // 10)
        if fits:
            return True
    return False
