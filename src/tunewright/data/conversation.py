"""What every data layout is read into, and what templates render."""

import re
from dataclasses import dataclass
from typing import Any

from tunewright.data.sample import Medium

# As chat templates take it: `role` (system, user, assistant, tool) and text `content`. An assistant message may add
# `reasoning_content` and `tool_calls`: [{"type": "function", "id"?, "function": {"name", "arguments": mapping}}].
Message = dict[str, Any]
PLACEHOLDER = re.compile("<(image|video)>")

# Why a well-formed pair is dropped. Real data has such pairs, so they are no sign of a file that was misread.
SAME_ANSWERS = "the two answers are the same"
SAME_WHEN_CUT = "the two answers are the same as far as cutoff_len"
EMPTY_SIDE = "one of the two answers is empty"
NO_PREFERENCE = (SAME_ANSWERS, SAME_WHEN_CUT, EMPTY_SIDE)


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None  # each {"type": "function", "function": schema}
    media: tuple[Medium, ...] = ()  # the nth image stands where the nth <image> does, and likewise for <video>
    rejected: Message | None = None  # a worse answer than the last message
    desirable: bool = True  # of the last message


class UnusableRow(Exception):
    """A row that cannot be trained on. Its message is the reason that rows are counted by."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.detail = detail  # what is particular to this row, such as a file's name
