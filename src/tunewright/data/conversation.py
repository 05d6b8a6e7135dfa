"""What every data layout is read into, and what templates render."""

from dataclasses import dataclass
from typing import Any

# As chat templates take it: `role` (system, user, assistant, tool) and text `content`. An assistant message may add
# `reasoning_content` and `tool_calls`: [{"type": "function", "id"?, "function": {"name", "arguments": mapping}}].
Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None  # each {"type": "function", "function": schema}


class UnusableRow(Exception):
    """A row that cannot be trained on. Its message is the reason that rows are counted by."""
