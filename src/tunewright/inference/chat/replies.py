"""From a generation's pieces of text to a reply: what may be shown at once, and the tool calls at its end."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tunewright.inference.chat.tool_calls import CallSyntax, Tool, ToolCall
from tunewright.inference.generation.request import FinishReason, Generation, Holdback


@dataclass(frozen=True)
class Reply:
    text: str
    tool_calls: list[ToolCall]
    finish_reason: FinishReason


class ReplyReader:
    """Follows one generation, and holds back whatever may turn out to be a tool call."""

    def __init__(
        self,
        row: Generation,
        gap: str,
        syntax: CallSyntax | None,
        tools: Sequence[Tool],
        hidden: re.Pattern[str] | None,
    ) -> None:
        self.row, self._gap, self._syntax, self._tools, self._hidden = row, gap, syntax, tools, hidden
        self._calls = Holdback(syntax.markers(tools) if syntax else ())
        self._pieces, self._passed, self._spaces = 0, "", ""
        self.reply: Reply | None = None

    def read(self) -> str:
        """The text of the row's next token. With its last, `reply` is set."""
        piece = self.row.pieces[self._pieces]
        if self._gap and piece:
            piece, self._gap = piece.removeprefix(self._gap), ""
        self._pieces += 1
        text, calls = self._spaces + self._calls.feed(piece), list[ToolCall]()
        finish_reason = self.row.finish_reason if self._pieces == len(self.row.pieces) else None
        if finish_reason:
            text += self._calls.held
            if self._syntax and self._calls.found and finish_reason == "stop":
                before, calls = self._syntax.parse(self._passed + text, self._tools)
                text = before[len(self._passed) :].rstrip() if calls else text
        elif self._syntax:  # space before a call is not content
            text, self._spaces = text.rstrip(), text[len(text.rstrip()) :]
        self._passed += text
        if finish_reason:
            self.reply = Reply(self._shown(self._passed), calls, finish_reason)
        return self._shown(text)

    def _shown(self, text: str) -> str:
        return self._hidden.sub("", text) if self._hidden else text
