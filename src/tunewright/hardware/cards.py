"""The cards that a run can be planned for by name."""

import difflib
import re
from dataclasses import dataclass
from typing import Literal

from tunewright.errors import RecipeError
from tunewright.hardware.ascend import ascend_chip


@dataclass(frozen=True)
class Card:
    name: str
    vendor: Literal["nvidia", "ascend", "cpu"]
    memory_bytes: int  # what torch can allocate on an idle card
    bf16: bool
    fused_attention: bool  # has a flash kernel for packed rows of varying length
    trains: bool
    matmul_flops: float  # the vendor's dense 16-bit peak
    fp8: bool = False  # has FP8 matrix products

    @property
    def is_host(self) -> bool:
        return self.vendor == "cpu"


_GIB = 2**30
# torch's reported capacity still includes the runtime's context and the libraries' work space.
_CUDA_CONTEXT_GIB = 0.6
_CANN_CONTEXT_GIB = 1.0


def _nvidia(name: str, capacity_gib: float, capability: int, teraflops: float) -> Card:
    ampere = capability >= 80
    memory = int((capacity_gib - _CUDA_CONTEXT_GIB) * _GIB)
    return Card(
        name,
        "nvidia",
        memory,
        bf16=ampere,
        fused_attention=ampere,
        trains=True,
        matmul_flops=teraflops * 1e12,
        fp8=capability >= 90,
    )


def _ascend(name: str, capacity_gib: float, soc: int, teraflops: float) -> Card:
    chip = ascend_chip(soc)
    memory = int((capacity_gib - _CANN_CONTEXT_GIB) * _GIB)
    return Card(name, "ascend", memory, chip.bf16, chip.fused_attention, chip.trains, teraflops * 1e12)


# Capacities are those that torch reports, which are below the figure on the box.
CARDS = (
    _nvidia("v100-16g", 15.77, 70, 125),
    _nvidia("v100-32g", 31.73, 70, 125),
    _nvidia("t4", 14.56, 75, 65),
    _nvidia("rtx3090", 23.56, 86, 71),
    _nvidia("rtx4090", 23.52, 89, 165),
    _nvidia("rtx5090", 31.35, 120, 209),
    _nvidia("a10", 21.98, 86, 125),
    _nvidia("l4", 21.95, 89, 121),
    _nvidia("l40s", 44.32, 89, 362),
    _nvidia("a100-40g", 39.38, 80, 312),
    _nvidia("a100-80g", 79.14, 80, 312),
    _nvidia("a800", 79.14, 80, 312),
    _nvidia("h20", 95.0, 90, 148),
    _nvidia("h100", 79.1, 90, 989),
    _nvidia("h800", 79.1, 90, 989),
    _nvidia("h200", 139.7, 90, 989),
    _ascend("ascend-910a", 31.0, 102, 256),
    _ascend("ascend-910b2", 60.97, 221, 376),
    _ascend("ascend-910b3", 60.97, 223, 313),
    _ascend("ascend-910b4", 29.5, 224, 280),
    _ascend("ascend-310p", 43.0, 202, 70),  # one of the two chips on an Atlas 300I Duo
)


def _spelling(name: str) -> str:
    """Drops what varies between spellings of one card: `NVIDIA A100 80GB` and `a100-80g` both give `a10080g`."""
    return re.sub(r"nvidia|geforce|tesla|rtx|huawei|ascend|(?<=\dg)b$|[^a-z0-9]", "", name.strip().lower())


def find_card(name: str) -> Card:
    cards = {_spelling(card.name): card for card in CARDS}
    wanted = _spelling(name)
    if wanted in cards:
        return cards[wanted]
    nearest = [known for known in cards if wanted and known.startswith(wanted)]
    nearest = nearest or difflib.get_close_matches(wanted, cards, n=1)
    guess = f"Did you mean {' or '.join(cards[known].name for known in nearest)}? " if nearest else ""
    raise RecipeError(
        f"--device: there is no card named {name!r}.",
        f"{guess}The known cards are {', '.join(card.name for card in CARDS)}.",
    )
