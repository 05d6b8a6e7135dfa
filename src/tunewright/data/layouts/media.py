"""Finds a row's images and videos, in its columns and in OpenAI's content parts."""

import re
from collections.abc import Mapping
from typing import Any

from tunewright.data.conversation import PLACEHOLDER, Message, UnusableRow
from tunewright.data.layouts.values import UnsupportedRow, as_list, is_missing
from tunewright.data.media.references import reference
from tunewright.data.sample import KINDS, Kind, Medium

# In a message, for each placeholder: its kind, and the medium unless that is to come from a column.
Slot = tuple[Kind, Medium | None]
PART_FIELDS = ("{}_url", "{}", "url", "path", "value")


def unsupported_media(what: str) -> UnsupportedRow:
    return UnsupportedRow(f"has {what}, and only text, images and videos can be trained on", "Remove it.")


def part_kind(part: Mapping[str, Any]) -> Kind | None:
    words = str(part["type"]).split("_")
    if "audio" in words or "file" in words:
        raise unsupported_media(f"a content part of type {part['type']!r}")
    return next((kind for kind in KINDS if kind in words), None)


def part_slot(kind: Kind, part: Mapping[str, Any]) -> Slot:
    value = next(filter(None, (part.get(field.format(kind)) for field in PART_FIELDS)), None)
    return kind, None if value is None else _medium(kind, value)


def text_slots(text: str) -> list[Slot]:
    return [(kind, None) for kind in PLACEHOLDER.findall(text)]


def take_media(messages: list[Message], columns: Mapping[str, Any]) -> tuple[Medium, ...]:
    """Empties the messages' slots. Whether there is a medium for each placeholder is left to the encoder."""
    if "images" not in columns and "videos" not in columns and not any("slots" in message for message in messages):
        return ()
    waiting = {kind: [_medium(kind, item) for item in _items(columns.get(f"{kind}s"))] for kind in KINDS}
    media = []
    for message in messages:
        for kind, medium in message.pop("slots", None) or text_slots(message["content"]):
            if medium or waiting[kind]:
                media.append(medium or waiting[kind].pop(0))
    return (*media, *waiting["image"], *waiting["video"])


def _items(value: Any) -> list[Any]:
    """One file or a list of them. A table holds the list as JSON, or with single quotes if pandas wrote it."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*["'\[\]]""", value):
        value = as_list(value if '"' in value else value.replace("'", '"'), "the list of media")
    items = value if isinstance(value, list) else [value]
    return [item for item in items if not is_missing(item) and not (isinstance(item, str) and not item.strip())]


def _medium(kind: Kind, value: Any) -> Medium:
    files = value if kind == "video" and isinstance(value, list) else [value]
    if not files:
        raise UnusableRow("a video with no frames")
    return Medium(kind, tuple(map(reference, files)))
