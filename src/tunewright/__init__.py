"""Fine-tuning that works on the first try."""

__version__ = "0.1.0"
