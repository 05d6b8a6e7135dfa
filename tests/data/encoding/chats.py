"""Conversations written briefly, and samples read back as text."""

from itertools import groupby

from tunewright.data.conversation import Conversation
from tunewright.data.encoding import load_encoder
from tunewright.recipe import EncodingSettings, ModelSettings

WEATHER = {
    "name": "weather",
    "description": "Today's weather.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "A city, such as 北京."},
            "unit": {"type": "string", "description": "The scale.", "enum": ["C", "F"]},
            "hours": {"type": "array", "description": "When.", "items": {"type": "integer"}},
        },
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": WEATHER}]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def chat(*texts, system=None):
    """The user and the assistant in turn."""
    messages = [say("assistant" if index % 2 else "user", text) for index, text in enumerate(texts)]
    return Conversation([say("system", system)] * (system is not None) + messages)


def call(*cities, content=""):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    return say("assistant", content, tool_calls=calls)


TOOL_CHAT = Conversation([say("user", "Rain?"), call("北京"), say("tool", "dry"), say("assistant", "No.")], TOOLS)


def encoder_for(folder, **settings):
    return load_encoder(ModelSettings(model_name_or_path=str(folder)), EncodingSettings(**settings))


def encode(encoder, row):
    [encoded] = encoder.encode([row])
    if isinstance(encoded, Exception):
        raise encoded
    return encoded


def runs(encoder, sequence):
    for labelled, run in groupby(zip(sequence.labelled, sequence.ids, strict=True), key=lambda pair: pair[0]):
        yield labelled, encoder.tokenizer.backend_tokenizer.decode([id_ for _, id_ in run], skip_special_tokens=False)


def marked(encoder, row):
    """Each sequence's text, with «what carries loss» marked."""
    sample = encode(encoder, row).sample
    return ["".join(f"«{text}»" if loss else text for loss, text in runs(encoder, each)) for each in sample]


def learned(encoder, row):
    return [text for each in encode(encoder, row).sample for loss, text in runs(encoder, each) if loss]
