"""An answer's reasoning, which data holds either as `reasoning_content` or between think tags in the text."""

from tunewright.data.conversation import Message

OPEN, CLOSE = "<think>", "</think>"


def split_reasoning(answer: Message) -> tuple[str, Message]:
    """The reasoning, and the answer without it."""
    bare = dict(answer)
    reasoning = bare.pop("reasoning_content", None) or ""
    content = bare.get("content") or ""
    if content.lstrip().startswith(OPEN) and CLOSE in content:
        inline, _, rest = content.partition(CLOSE)
        reasoning, bare["content"] = reasoning or inline.partition(OPEN)[2], rest.lstrip("\n")
    return reasoning.strip("\n"), bare
