"""From rows to conversations: which field holds what, and what each layout's values mean."""

from tunewright.data.layouts.layout import COLUMNS, Layout, Reading
from tunewright.data.layouts.messages import TAGS

__all__ = ["COLUMNS", "TAGS", "Layout", "Reading"]
