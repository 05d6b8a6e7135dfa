"""From rows to conversations: which field holds what, and what each layout's values mean."""

from tunewright.data.layouts.layout import COLUMNS, Layout, Reading
from tunewright.data.layouts.messages import TAGS
from tunewright.data.layouts.preference import layout_for

__all__ = ["COLUMNS", "TAGS", "Layout", "Reading", "layout_for"]
