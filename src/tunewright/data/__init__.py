"""Data sets to token samples: sources -> rows -> conversations -> cached tokens -> mixed, split and packed samples."""

from tunewright.data.preparation import prepare_data
from tunewright.data.samples import PreparedData, Samples

__all__ = ["PreparedData", "Samples", "prepare_data"]
