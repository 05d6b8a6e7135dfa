"""Runs a chat template as transformers does, and learns by trial what the template can express."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateSyntaxError

from tunewright.data.conversation import Conversation, Message, UnusableRow
from tunewright.data.encoding.media_turns import anchors_in, expanded, with_markers
from tunewright.errors import RecipeError

Tools = list[dict[str, Any]] | None


@dataclass(frozen=True)
class Probe:
    """Messages whose words no template writes by itself, so that they can be found in a rendering."""

    system: Message
    question: Message
    answer: Message
    call: Message
    result: Message
    tools: list[dict[str, Any]]


_ARGUMENTS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
PROBE = Probe(
    system={"role": "system", "content": "ProbeSystem"},
    question={"role": "user", "content": "ProbeQuestion"},
    answer={"role": "assistant", "content": "ProbeAnswer"},
    call={
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": "find", "arguments": {"key": "ProbeCall"}}}],
    },
    result={"role": "tool", "content": "ProbeResult"},
    tools=[{"type": "function", "function": {"name": "find", "description": "ProbeTool", "parameters": _ARGUMENTS}}],
)


class Renderer:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        # The function behind `apply_chat_template`, whose checks and copies cost more than a rendering does.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        try:
            self._template = _with_quick_sandbox(_compile_jinja_template("").environment).from_string(source)
        except TemplateSyntaxError as error:
            raise RecipeError(f"template: it is not valid Jinja: {error}", "Mend it, or name another.") from error
        self._variables = {**self._template.globals, **special_tokens, "documents": None}
        self._dialect: list[Callable[[list[Message]], list[Message]]] = []
        self.omits = self._find_omissions()
        self._learn_dialect()

    def render(self, messages: list[Message], tools: Tools = None, *, prompt: bool = False, **variables: Any) -> str:
        """The conversation's text. With `prompt`, it ends where the next answer would begin."""
        if anchors := anchors_in(messages):
            messages = [with_markers(message) for message in messages]
        for rewrite in self._dialect:
            messages = rewrite(messages)
        variables.update(self._variables, messages=messages, tools=tools, add_generation_prompt=prompt)
        try:
            text = "".join(self._template.root_render_func(self._template.new_context(variables, shared=True)))
        except Exception as error:  # a template is a program, and fails as any program may
            raise UnusableRow(f"the chat template refuses it: {str(error)[:200]}") from error
        return expanded(text, anchors) if anchors else text

    def attempt(self, messages: list[Message], tools: Tools = None, *, prompt: bool = False) -> str:
        """The rendering, or nothing where the template refuses."""
        try:
            return self.render(messages, tools, prompt=prompt)
        except UnusableRow:
            return ""

    def check(self, row: Conversation) -> None:
        """Refuses a row of which the template would silently leave something out."""
        if row.tools and "tools" in self.omits:
            raise UnusableRow("the chat template has no place for tools; name one that has, such as qwen or default")
        for message in row.messages if self.omits else ():
            kind = "tool calls" if message.get("tool_calls") else f"{message['role']} messages"
            if kind in self.omits:
                raise UnusableRow(f"the chat template has no place for {kind}; name one that has, such as default")

    def _learn_dialect(self) -> None:
        """Keeps each way of restating messages that lets the template show more of them."""
        for rewrite in (_with_call_ids, _with_arguments_as_text, _with_content_parts):
            if self.omits:
                self._dialect.append(rewrite)
                if (omits := self._find_omissions()) < self.omits:
                    self.omits = omits
                else:
                    self._dialect.pop()

    def _find_omissions(self) -> set[str]:
        question, call = PROBE.question, PROBE.call
        trials = {
            "user messages": ("ProbeQuestion", self.attempt([question], prompt=True)),
            "assistant messages": ("ProbeAnswer", self.attempt([question, PROBE.answer])),
            "system messages": ("ProbeSystem", self.attempt([PROBE.system, question], prompt=True)),
            "tools": ("ProbeTool", self.attempt([question], PROBE.tools, prompt=True)),
            "tool calls": ("ProbeCall", self.attempt([question, call], PROBE.tools)),
            "tool messages": ("ProbeResult", self.attempt([question, call, PROBE.result], PROBE.tools, prompt=True)),
        }
        return {kind for kind, (word, text) in trials.items() if word not in text}


def _with_quick_sandbox(theirs: Any) -> Any:
    """A copy of the environment that allows just the same, and judges each attribute of a type only once.

    The judging is otherwise half the cost of a rendering, as templates ask for `loop.first` at every message.
    """
    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
        key = type(owner), name
        if key not in verdicts:
            verdicts[key] = theirs.is_safe_attribute(owner, name, value)
        return verdicts[key]

    ours = theirs.overlay()
    ours.is_safe_attribute = is_safe_attribute
    return ours


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Ties each result to its call by an id of nine letters and digits, the strictest form that templates ask for."""
    restated = []
    waiting: list[tuple[str | None, str]] = []  # of calls with no result yet: the id in the data, and the new one
    for turn, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            waiting = [(call.get("id"), _call_id(call.get("id"), turn, index)) for index, call in enumerate(calls)]
            calls = [{**call, "id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            index = next((i for i, (old, _) in enumerate(waiting) if old == message.get("tool_call_id")), 0)
            message = {**message, "tool_call_id": waiting.pop(index)[1]}
        restated.append(message)
    return restated


def _call_id(given: str | None, turn: int, index: int) -> str:
    return given if given and re.fullmatch("[A-Za-z0-9]{9}", given) else f"c{turn:05}{index:03}"


def _with_arguments_as_text(messages: list[Message]) -> list[Message]:
    def restate(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    return [{**m, "tool_calls": [*map(restate, m["tool_calls"])]} if m.get("tool_calls") else m for m in messages]


def _with_content_parts(messages: list[Message]) -> list[Message]:
    return [
        {**m, "content": [{"type": "text", "text": m["content"]}]} if isinstance(m["content"], str) else m
        for m in messages
    ]
