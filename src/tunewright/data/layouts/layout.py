"""Recognises a row's layout from the names of its fields, and reads it into a conversation or plain text."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from tunewright.data.conversation import Conversation, Message, UnusableRow
from tunewright.data.layouts.media import take_media, unsupported_media
from tunewright.data.layouts.messages import TurnReader, check_order
from tunewright.data.layouts.tools import read_tools
from tunewright.data.layouts.values import UnsupportedRow, as_list, as_text, folded, is_missing

# The keys of `columns` in dataset_info.json, and the field names that each is recognised by, best first.
COLUMNS = {
    "messages": ("conversations", "messages", "conversation"),
    "response": ("output", "response", "completion", "answer", "target", "输出", "回答", "答案"),
    "prompt": ("instruction", "prompt", "question", "query", "指令", "问题", "input", "输入"),
    "query": ("input", "context", "输入"),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "images": ("images", "image"),
    "videos": ("videos", "video"),
    "audios": ("audios", "audio"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "kto_tag": ("kto_tag", "label"),
}
TEXT_NAMES = ("text", "content", "文本")
NO_MEDIA: tuple[object, ...] = (None, "", [], "[]")

LEADING_ANSWER = "opened with an answer, which was left out"
EMPTY_ANSWER = "had an empty answer, which teaches the model to say nothing"


class Reading(NamedTuple):
    content: Conversation | str
    fields: tuple[str, ...]  # those that it was read from
    remarks: tuple[str, ...] = ()


class Layout:
    """`columns` says where some things are, and the rest is still found by name. A null there turns one off."""

    def __init__(
        self,
        columns: Mapping[str, str | None],
        tags: Mapping[str, str | None],
        *,
        formatting: str | None = None,
        plain_text: bool = False,
    ) -> None:
        self.columns, self.formatting, self.plain_text = columns, formatting, plain_text
        self.turns = TurnReader(tags)
        self._locate = lru_cache(maxsize=64)(self._locate_fields)

    def is_header(self, names: list[str]) -> bool:
        found = self._locate(tuple(names))
        if any(
            name and column not in found for column, name in self.columns.items() if column in ("prompt", "messages")
        ):
            return False
        declared_text = self.columns.get("prompt") and "response" not in self.columns
        return (
            "messages" in found
            or {"prompt", "response"} <= found.keys()
            or {"chosen", "rejected"} <= found.keys()
            or bool("prompt" in found and (self.plain_text or declared_text))
            or any(folded(name) in TEXT_NAMES for name in names)
        )

    def read(self, row: Any) -> Reading:
        if not isinstance(row, dict):
            raise row if isinstance(row, UnusableRow) else UnusableRow("not an object with named fields")
        found = self._locate(tuple(row))
        values = {column: row[name] for column, name in found.items() if not is_missing(row[name])}
        if values.get("audios") not in NO_MEDIA:
            raise unsupported_media(f"audio in {found['audios']!r}")
        if self.plain_text:
            return self._text(row, found, values)
        return self._chat(row, found, values)

    def _chat(self, row: dict[str, Any], found: dict[str, str], values: dict[str, Any]) -> Reading:
        try:
            if isinstance(values.get("kto_tag"), bool):
                raise _preference_data(f"a true or false {found['kto_tag']!r}", "kto")
            return self._conversation(row, found, values)
        except UnusableRow:
            if "chosen" in values and "rejected" in values:
                raise _preference_data("chosen and rejected answers", "dpo or rm") from None
            raise

    def _locate_fields(self, names: tuple[str, ...]) -> dict[str, str]:
        """The field that holds each column. No field is used twice, unless it is declared twice."""
        free = {folded(name): name for name in reversed(names)}
        found = {
            column: name if name in names else free[folded(name)]
            for column, name in self.columns.items()
            if name and folded(name) in free
        }
        for name in found.values():
            free.pop(folded(name), None)
        for column, usual in COLUMNS.items():
            if column == "prompt" and self.plain_text:
                usual = TEXT_NAMES + usual
            elif self.columns and column not in ("messages", "prompt", "response"):
                usual = usual[:1]  # whoever wrote `columns` would have named anything less usual
            if column not in self.columns and (match := next((name for name in usual if name in free), None)):
                found[column] = free.pop(match)
        return found

    def _text(self, row: dict[str, Any], found: dict[str, str], values: dict[str, Any]) -> Reading:
        for column in "images", "videos":
            if values.get(column) not in NO_MEDIA:
                raise UnsupportedRow(f"has media in {found[column]!r}, and stage pt is for text", "Set stage: sft.")
        if "prompt" not in found:
            raise UnusableRow(f"no field named {self.columns.get('prompt') or 'text'!r}, only {listed_fields(row)}")
        if not self.columns and "response" in values and folded(found["prompt"]) not in TEXT_NAMES:
            raise UnusableRow("a prompt and an answer, not plain text (to train on answers, set stage: sft)")
        text = _question(values)
        if not text.strip():
            raise UnusableRow("no text")
        return Reading(text, tuple(found[column] for column in ("prompt", "query") if column in found))

    def _conversation(self, row: dict[str, Any], found: dict[str, str], values: dict[str, Any]) -> Reading:
        pair_declared = self.formatting == "alpaca" or (self.columns.get("prompt") and not self.columns.get("messages"))
        if "messages" in values and not (pair_declared and "response" in found):
            messages, used = self.turns.read(values["messages"]), ["messages"]
        elif "prompt" in found and "response" in found:
            messages, used = self._pair(values), ["prompt", "query", "response", "history"]
        else:
            raise self._unrecognised(row, found)
        return self._completed(messages, used, found, values)

    def _completed(
        self, messages: list[Message], used: list[str], found: dict[str, str], values: dict[str, Any]
    ) -> Reading:
        """With the row's media, system text and tools. `used` are the columns that `messages` came from."""
        media = take_media(messages, values)
        system = messages.pop(0)["content"] if messages and messages[0]["role"] == "system" else ""
        remarks = []
        if len(messages) > 1 and messages[0]["role"] == "assistant":  # as FastChat does
            remarks.append(LEADING_ANSWER)
            del messages[0]
        if system := system or as_text(values.get("system")):
            messages.insert(0, {"role": "system", "content": system})
        check_order(messages)
        if messages[bool(system)]["role"] == "assistant":
            raise UnusableRow("an answer with no prompt")
        if not any(m["role"] == "assistant" and (m["content"].strip() or len(m) > 2) for m in messages):
            remarks.append(EMPTY_ANSWER)
        fields = tuple(found[column] for column in (*used, "system", "tools", "images", "videos") if column in found)
        return Reading(Conversation(messages, read_tools(values.get("tools")), media), fields, tuple(remarks))

    def _asked(self, values: dict[str, Any]) -> list[Message]:
        messages = self._history(as_list(values.get("history"), "the history"))
        if self.turns.is_turns(values.get("prompt")):
            messages += self.turns.read(values["prompt"])
        elif (question := _question(values)).strip():
            messages.append({"role": "user", "content": question})
        else:
            raise UnusableRow("no prompt")
        return messages

    def _pair(self, values: dict[str, Any]) -> list[Message]:
        messages = self._asked(values)
        if "response" not in values:
            raise UnusableRow("no answer")
        if self.turns.is_turns(values["response"]):
            return messages + self.turns.read(values["response"])
        return [*messages, {"role": "assistant", "content": as_text(values["response"])}]

    def _history(self, history: list[Any]) -> list[Message]:
        if self.turns.is_turns(history):
            return self.turns.read(history)
        if not all(isinstance(pair, list) and len(pair) == 2 and None not in pair for pair in history):
            raise UnusableRow("a history that is not a list of [prompt, answer] pairs")
        roles = ("user", "assistant")
        return [{"role": r, "content": as_text(text)} for pair in history for r, text in zip(roles, pair, strict=True)]

    def _unrecognised(self, row: dict[str, Any], found: dict[str, str]) -> UnusableRow:
        for column in ("messages", "prompt", "response"):
            if self.columns.get(column) and column not in found:
                return UnusableRow(f"no field named {self.columns[column]!r}, only {listed_fields(row)}")
        if "messages" in found:
            return UnusableRow("an empty conversation")
        if any(folded(name) in TEXT_NAMES for name in row):
            return UnusableRow("only plain text (to train on text, set stage: pt)")
        if "prompt" in found or "response" in found:
            return UnusableRow(f"no {'answer' if 'prompt' in found else 'prompt'} among {listed_fields(row)}")
        return UnusableRow(f"no known layout in {listed_fields(row)}")


def _question(values: dict[str, Any]) -> str:
    return "\n".join(filter(None, (as_text(values.get("prompt")), as_text(values.get("query")))))


def listed_fields(names: Iterable[str]) -> str:
    return f"the fields {', '.join(map(repr, names))[:120] or '(none)'}"


def _preference_data(sign: str, stages: str) -> UnsupportedRow:
    return UnsupportedRow(
        f"has {sign}, so it is preference data, which stage sft cannot train on",
        f"Set stage: {stages}. Or use a data set with one good answer to each prompt, or remove that field.",
    )
