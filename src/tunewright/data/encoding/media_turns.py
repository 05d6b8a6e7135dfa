"""Carries a conversation's media through rendering and truncation.

A message's `content` is its text alone, and its `media` say at which character each belongs. So shortening a message
cannot touch them. They reach the template as content parts, and each marker that it writes for one is then replaced,
in the text, by what the processor would write.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from tunewright.data.conversation import PLACEHOLDER, Conversation, Message, UnusableRow
from tunewright.data.media.processing import Expansion, Media
from tunewright.data.sample import KINDS, Medium


class Anchor(NamedTuple):
    at: int  # a character of the message's content
    medium: Medium
    marker: str
    expansion: Expansion


def anchored(row: Conversation, media: Media) -> list[Message]:
    """Opens each file."""
    # For a kind that the model does not take, a placeholder with no file is ordinary text.
    kinds = {*media.token_ids, *(medium.kind for medium in row.media)}
    pattern = PLACEHOLDER if len(kinds) == len(KINDS) else re.compile(f"<({''.join(kinds)})>")
    marked = Counter(kind for message in row.messages for kind in pattern.findall(message["content"]))
    waiting = {kind: [medium for medium in row.media if medium.kind == kind] for kind in KINDS}
    for kind, given in waiting.items():
        if marked[kind] != len(given):
            raise UnusableRow(f"{marked[kind]} <{kind}> in the text and {len(given)} under {kind}s")
    messages = []
    for message in row.messages:
        pieces: list[Any] = pattern.split(message["content"])
        if len(pieces) > 1:
            if message["role"] == "assistant":
                raise UnusableRow("an image or video in an answer, which a model cannot write")
            anchors, at = [], 0
            for text, kind in zip(pieces[::2], pieces[1::2], strict=False):
                medium = waiting[kind].pop(0)
                anchors.append(Anchor(at := at + len(text), medium, media.marker(kind), media.expansion(medium)))
            message = {**message, "content": "".join(pieces[::2]), "media": anchors}
        messages.append(message)
    return messages


def anchors_in(messages: Sequence[Message]) -> list[Anchor]:
    return [anchor for message in messages if "media" in message for anchor in message["media"]]


def with_markers(message: Message) -> Message:
    """Templates take parts from a user. Other roles get text with the markers in it."""
    if "media" not in message:
        return message
    text, start = message["content"], 0
    parts, inline = [], ""
    for anchor in message["media"]:
        before, start = text[start : anchor.at], anchor.at
        parts += [{"type": "text", "text": before}, {"type": anchor.medium.kind}]
        inline += before + anchor.marker
    parts = [part for part in [*parts, {"type": "text", "text": text[start:]}] if part.get("text") != ""]
    return {**message, "content": parts if message["role"] == "user" else inline + text[start:]}


def expanded(text: str, anchors: Sequence[Anchor]) -> str:
    for marker in dict.fromkeys(anchor.marker for anchor in anchors):
        expansions = [anchor.expansion.text for anchor in anchors if anchor.marker == marker]
        first, *rest = text.split(marker)
        if len(rest) != len(expansions):
            raise UnusableRow(f"the chat template and the text do not write {marker} once for each image or video")
        text = first + "".join(expansion + piece for expansion, piece in zip(expansions, rest, strict=True))
    return text


def without_characters(message: Message, start: int, end: int) -> Message:
    """Media that stood among them close up."""
    shorter = {**message, "content": message["content"][:start] + message["content"][end:]}
    if "media" in message:
        shorter["media"] = [a._replace(at=min(a.at, max(start, a.at - (end - start)))) for a in message["media"]]
    return shorter


def with_all_media(kept: list[Message], history: list[Message]) -> list[Message]:
    """The media of turns that were dropped open the first question left, as what follows may be about them."""
    remaining = set(map(id, kept))
    lost = [anchor._replace(at=0) for anchor in anchors_in([m for m in history if id(m) not in remaining])]
    if not lost:
        return kept
    first = next(index for index, message in enumerate(kept) if message["role"] == "user")
    return [*kept[:first], {**kept[first], "media": lost + kept[first].get("media", [])}, *kept[first + 1 :]]
