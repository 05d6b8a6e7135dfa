"""Moved to tuned_recipe."""

from tunewright.workflows.tuned_recipe import before_tuning
from tunewright.workflows.tuned_recipe import read_tuned_recipe as open_recipe

__all__ = ["before_tuning", "open_recipe"]
