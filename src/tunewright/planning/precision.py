from typing import Literal

from tunewright.hardware import Card
from tunewright.recipe.settings import ComputeSettings

Precision = Literal["fp32", "bf16", "fp16"]


def choose_precision(settings: ComputeSettings, card: Card) -> tuple[Precision, str | None]:
    """The number format, and a line for the user when it is not the one that the recipe asks for."""
    native: list[Precision] = ["bf16"] if card.bf16 else []
    native += ["fp32"] if card.is_host else ["fp16", "fp32"]
    flag: Precision | None = "bf16" if settings.bf16 else "fp16" if settings.fp16 else None
    wanted = (flag or native[0]) if settings.precision == "auto" else settings.precision
    if wanted in native:
        return wanted, None
    if card.is_host and settings.precision != "auto":
        return wanted, f"This CPU emulates {wanted}, which is slow; precision: auto would use {native[0]}."
    scaled = " with loss scaling" if native[0] == "fp16" else ""
    return native[0], f"{card.name} has no {wanted} arithmetic, so this run uses {native[0]}{scaled}."
