"""Chooses the number format from what the recipe asks for and what the card has."""

from typing import Literal

from tunewright.hardware import Card
from tunewright.recipe import ComputeSettings

Precision = Literal["fp32", "bf16", "fp16", "fp8"]  # fp8 is bf16, but for the products with frozen weights


def choose_precision(settings: ComputeSettings, card: Card) -> tuple[Precision, str | None]:
    """The number format, and a line for the user when the card lacks the one that the recipe asks for."""
    has: dict[Precision, bool] = {"bf16": card.bf16, "fp16": not card.is_host, "fp32": True, "fp8": card.fp8}
    best = next(precision for precision, native in has.items() if native)
    flag: Precision | None = "bf16" if settings.bf16 else "fp16" if settings.fp16 else None
    wanted = (flag or best) if settings.precision == "auto" else settings.precision
    if has[wanted]:
        return wanted, None
    if card.is_host and settings.precision != "auto":
        return wanted, f"This CPU emulates {wanted}, which is slow; precision: auto would use {best}."
    scaled = " with loss scaling" if best == "fp16" else ""
    return best, f"{card.name} has no {wanted} arithmetic, so this run uses {best}{scaled}."
