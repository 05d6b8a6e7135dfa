"""Reads a list of turns, ShareGPT's or OpenAI's, and checks that it is a conversation to learn from."""

from collections.abc import Mapping
from typing import Any

from tunewright.data.conversation import Message, UnusableRow
from tunewright.data.layouts.media import Slot, part_kind, part_slot, text_slots
from tunewright.data.layouts.tools import read_calls, read_function_turn
from tunewright.data.layouts.values import as_list, as_text, folded, is_missing

# Each role: the tag that renames it in dataset_info.json, and the names that it has without one.
ROLES = {
    "user": ("user_tag", ("user", "human")),
    "assistant": ("assistant_tag", ("assistant", "gpt", "chatgpt", "bot", "model")),
    "system": ("system_tag", ("system", "developer")),
    "tool": ("observation_tag", ("tool", "observation", "function", "function_response", "tool_response", "ipython")),
    "call": ("function_tag", ("function_call", "tool_call")),
}
TAGS = ("role_tag", "content_tag", *(tag for tag, _ in ROLES.values()))


class TurnReader:
    """Declared tags are added to the usual names, so that a partial `tags` block loses nothing."""

    def __init__(self, tags: Mapping[str, str | None]) -> None:
        self.role_keys = tuple(filter(None, (tags.get("role_tag"), "role", "from")))
        self.content_keys = tuple(filter(None, (tags.get("content_tag"), "content", "value")))
        self.roles = {name: role for role, (_, names) in ROLES.items() for name in names}
        # Reversed, so that a name declared for both answers and calls is an answer, which may still hold calls.
        self.roles |= {folded(tags[tag]): role for role, (tag, _) in reversed(ROLES.items()) if tags.get(tag)}

    def read(self, turns: Any) -> list[Message]:
        messages: list[Message] = []
        for turn in as_list(turns, "the conversation"):
            message = self._message(turn)
            if "tool_calls" in message and messages and messages[-1]["role"] == "assistant":
                _join(messages[-1], message)
            else:
                messages.append(message)
        return messages

    def is_turns(self, value: Any) -> bool:
        first = value[0] if isinstance(value, list) and value else None
        return isinstance(first, dict) and any(key in first for key in self.role_keys)

    def _message(self, turn: Any) -> Message:
        if not isinstance(turn, dict):
            raise UnusableRow("a turn that is not an object with a role and content")
        name = _first(turn, self.role_keys)
        if name is None:
            raise UnusableRow(f"a turn with no {' or '.join(map(repr, dict.fromkeys(self.role_keys)))} field")
        role = self.roles.get(folded(name))
        if role is None:
            raise UnusableRow(f"the unknown role {str(name)[:40]!r} (name it under `tags` in dataset_info.json)")
        content = _first(turn, self.content_keys)
        if role == "call" and not turn.get("tool_calls"):
            return read_function_turn(content)
        message = {"role": "assistant" if role == "call" else role, **_content(content)}
        if len(turn) > 2 or content is None:
            message |= _extras(turn, message["role"])
            if content is None and "tool_calls" not in message and role != "system":
                raise UnusableRow("a turn with no content")
        return message


def check_order(messages: list[Message]) -> None:
    previous = "system"
    for index, message in enumerate(messages):
        role = message["role"]
        if role == "system" and index:
            raise UnusableRow("a system message after the start")
        if role == previous and role in ("user", "assistant"):
            raise UnusableRow(f"two {role} turns in a row")
        if {role, previous} == {"user", "tool"}:
            raise UnusableRow("a tool result and a user turn with no answer between them")
        previous = role
    if previous == "system":
        raise UnusableRow("an empty conversation")
    if previous != "assistant":
        raise UnusableRow("no answer after the last turn")


def _first(turn: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if (value := turn.get(key)) is not None:
            return None if is_missing(value) else value
    wanted = set(map(folded, keys))
    return next((value for key, value in turn.items() if folded(key) in wanted and not is_missing(value)), None)


def _content(content: Any) -> Message:
    """A part that is an image or a video becomes a placeholder, and one of the `slots` for `take_media`."""
    if not (isinstance(content, list) and content and all(isinstance(p, dict) and "type" in p for p in content)):
        return {"content": as_text(content)}
    kinds, media = [str(part["type"]) for part in content], [part_kind(part) for part in content]
    if all(medium or kind.endswith("text") for kind, medium in zip(kinds, media, strict=True)):
        text, slots = "", list[Slot]()
        for part, medium in zip(content, media, strict=True):
            piece = f"<{medium}>" if medium else as_text(part.get("text", part.get("value")))
            slots += [part_slot(medium, part)] if medium else text_slots(piece)
            text += piece
        return {"content": text, "slots": slots} if any(media) else {"content": text}
    if any(media) or any(kind in ("text", "thinking", "tool_use", "tool_result", "refusal") for kind in kinds):
        raise UnusableRow("a content part that is not text")
    return {"content": as_text(content)}  # data that happens to have a `type` field, such as a tool's result


def _extras(turn: dict[str, Any], role: str) -> Message:
    if role == "tool":
        return {key: as_text(turn[key]) for key in ("name", "tool_call_id") if turn.get(key)}
    if role != "assistant":
        return {}
    if turn.get("weight") == 0:
        raise UnusableRow("an answer of weight 0 (mask_history trains on last answers only)")
    extras = {
        "reasoning_content": as_text(turn.get("reasoning_content") or turn.get("reasoning") or turn.get("thinking")),
        "tool_calls": read_calls(turn.get("tool_calls") or turn.get("function_call")),
    }
    return {key: value for key, value in extras.items() if value}


def _join(answer: Message, calls: Message) -> None:
    """Some exports give a turn's text, and each of its parallel calls, a message of its own."""
    for key in ("content", "reasoning_content"):
        if calls.get(key):
            answer[key] = "\n".join(filter(None, (answer.get(key), calls[key])))
    answer.setdefault("tool_calls", []).extend(calls["tool_calls"])
