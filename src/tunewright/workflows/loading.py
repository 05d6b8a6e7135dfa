"""Moved to tuned_model."""

from tunewright.workflows.tuned_model import load, load_to_chat

__all__ = ["load", "load_to_chat"]
