"""Rows that say which answers are better: two answers to one prompt, or one answer with a verdict."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tunewright.data.conversation import EMPTY_SIDE, Conversation, Message, UnusableRow
from tunewright.data.layouts.layout import EMPTY_ANSWER, Layout, Reading, listed_fields
from tunewright.data.layouts.values import as_text
from tunewright.recipe.section import as_switch

Names = Mapping[str, str | None]


def layout_for(stage: str, columns: Names, tags: Names, formatting: str | None) -> Layout:
    kind = {"dpo": PairLayout, "rm": PairLayout, "kto": VerdictLayout}.get(stage, Layout)
    return kind(columns, tags, formatting=formatting, plain_text=stage == "pt")


class PairLayout(Layout):
    def _chat(self, row: dict[str, Any], found: dict[str, str], values: dict[str, Any]) -> Reading:
        both = values.get("response")
        if "chosen" in found and "rejected" in found:
            answers, used = [values.get("chosen"), values.get("rejected")], ["chosen", "rejected"]
        elif isinstance(both, list) and len(both) == 2 and all(isinstance(answer, str) for answer in both):
            answers, used = both, ["response"]  # as early releases of LLaMA-Factory had it
        else:
            stage = "kto" if "kto_tag" in found else "sft"
            raise UnusableRow(f"no chosen and rejected among {listed_fields(row)} (for one answer, set stage: {stage})")
        reading, other = (self._answered(answer, used, found, values) for answer in answers)
        chosen, rejected = reading.content, other.content
        assert isinstance(chosen, Conversation) and isinstance(rejected, Conversation)
        if chosen.messages[:-1] != rejected.messages[:-1] or chosen.media != rejected.media:
            raise UnusableRow("chosen and rejected differ before their last answer")
        if not all(side.messages[-1]["content"].strip() or len(side.messages[-1]) > 2 for side in (chosen, rejected)):
            raise UnusableRow(EMPTY_SIDE)
        return reading._replace(content=replace(chosen, rejected=rejected.messages[-1]))

    def _answered(self, answer: Any, used: list[str], found: dict[str, str], values: dict[str, Any]) -> Reading:
        """`answer` is text, a message, a list of messages that follows the prompt, or a whole conversation."""
        listed = [answer] if isinstance(answer, dict) else answer
        turns: list[Message] = [{"role": "assistant", "content": as_text(answer)}]
        if self.turns.is_turns(listed):
            turns = self.turns.read(listed)
        if turns[0]["role"] != "assistant":
            return self._completed(turns, used, found, values)
        if "messages" in values:
            return self._completed(self.turns.read(values["messages"]) + turns, [*used, "messages"], found, values)
        return self._completed(self._asked(values) + turns, [*used, "prompt", "query", "history"], found, values)


class VerdictLayout(Layout):
    def _chat(self, row: dict[str, Any], found: dict[str, str], values: dict[str, Any]) -> Reading:
        if "kto_tag" not in found:
            name = self.columns.get("kto_tag") or "kto_tag or label"
            hint = " (for pairs, set stage: dpo)" if "chosen" in found else ""
            raise UnusableRow(f"no {name} among {listed_fields(row)}{hint}")
        tag = values.get("kto_tag")
        desirable = bool(tag) if tag in (0, 1) else as_switch(str(tag).strip())
        if desirable is None:
            raise UnusableRow(f"a {found['kto_tag']!r} that is neither true nor false")
        content, fields, remarks = self._conversation(row, found, values)
        assert isinstance(content, Conversation)
        remarks = tuple(remark for remark in remarks if desirable or remark != EMPTY_ANSWER)
        return Reading(replace(content, desirable=desirable), (*fields, found["kto_tag"]), remarks)
