"""Brings tool schemas and tool calls, in ShareGPT's or OpenAI's spelling, to the form that chat templates take."""

import re
from typing import Any

from tunewright.data.conversation import Message, UnusableRow
from tunewright.data.layouts.values import as_list, as_structure, as_text

OPEN, CLOSE = "<tool_call>", "</tool_call>"
LEADING_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = [{"type": "function", "function": _function(tool, "a tool")} for tool in as_list(value, "the tools")]
    as_text(tools or None)  # refuses what cannot be tokenized
    return tools or None


def read_calls(value: Any) -> list[dict[str, Any]]:
    calls = []
    for call in as_list(value, "a tool call"):
        function = _function(call, "a tool call")
        arguments = as_structure(function.get("arguments", function.get("parameters")), "a tool call's arguments")
        if not isinstance(arguments, dict | None):
            raise UnusableRow("a tool call whose arguments are not an object")
        identity = {"id": as_text(call["id"])} if call.get("id") else {}
        calls.append(
            {"type": "function", **identity, "function": {"name": function["name"], "arguments": arguments or {}}}
        )
    as_text(calls or None)
    return calls


def read_function_turn(value: Any) -> Message:
    """ShareGPT's function turn: JSON calls, after any reasoning, or in <tool_call> tags amid free text."""
    text = ""
    if isinstance(value, str) and (thought := LEADING_THOUGHT.match(value)):
        text, value = thought[0], value[thought.end() :]
    if isinstance(value, str) and OPEN in value and not value.lstrip().startswith(("{", "[")):
        before, *tagged = value.split(OPEN)
        parts = [part.partition(CLOSE) for part in tagged]
        text += (before + "".join(after for _, _, after in parts)).rstrip()
        calls = [call for inside, _, _ in parts for call in read_calls(inside)]
    else:
        calls = read_calls(value)
    if not calls:
        raise UnusableRow("a function turn with no call in it")
    return {"role": "assistant", "content": as_text(text), "tool_calls": calls}


def _function(item: Any, what: str) -> dict[str, Any]:
    function = item.get("function") or item if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UnusableRow(f"{what} without a name")
    return function
