"""Reads tool calls in whatever syntax the chat template writes them, which is learnt by having it write one.

A call is some opening, the tool's name, a joint, and the arguments: a JSON object, or keys and values in markup.
"""

import ast
import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any, NamedTuple, Self

from tunewright.data.conversation import Message
from tunewright.data.encoding.reasoning import CLOSE

Tool = dict[str, Any]
Write = Callable[[Message, list[Tool]], str]  # the text that training would teach for an answer

_NAME, _KEYS, _TEXTS, _NUMBER = "ProbeName", ("probea", "probeb"), ("ProbeOne", "ProbeTwo"), 73191
# A value with no closing mark: a word, a number, or brackets up to three deep.
_UNQUOTED = r"[\w.+-]+|" + r"[\[{](?:[^\[\]{}]|" * 2 + r"[\[{][^\[\]{}]*[\]}]" + r")*[\]}]" * 2


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class _Markup(NamedTuple):
    pair: re.Pattern[str]  # a key and its value, as `text` or `bare`
    between: re.Pattern[str]  # two pairs


class CallSyntax:
    def __init__(self, opening: str, joint: str, markup: _Markup | None) -> None:
        self._opening, self._joint, self._markup = opening, joint, markup

    @classmethod
    def learn(cls, write: Write) -> Self | None:
        """None for a syntax that does not read back as it was written."""
        plain = write({"role": "assistant", "content": _TEXTS[0]}, [_tool(_TEXTS)]).partition(_TEXTS[0])[0]
        texts, numbers = (write(_call(values), [_tool(values)]) for values in (_TEXTS, (_NUMBER, _NUMBER)))
        opening, _, rest = texts.removeprefix(plain).partition(_NAME)
        joint = rest.partition(_KEYS[0])[0]
        with suppress(ValueError, IndexError):
            if is_json := re.fullmatch(r'(.*)\{\s*"', joint, re.DOTALL):
                syntax = cls(opening, is_json[1], None)
            else:
                syntax = cls(opening, joint, _learn_markup(texts, numbers))
            mixed = "a, b", 2
            found = syntax.parse(write(_call(mixed), [_tool(mixed)]), [_tool(mixed)])[1]
            return syntax if found == [ToolCall(_NAME, dict(zip(_KEYS, mixed, strict=True)))] else None
        return None

    def markers(self, tools: Sequence[Tool]) -> list[str]:
        """A call can begin only where one of these does."""
        return re.findall(r"[{\[]|\S+", self._opening)[:1] or [tool["function"]["name"] for tool in tools]

    def parse(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[ToolCall]]:
        """The text before the first call, and the calls. If one is malformed there are none, and all is text."""
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        name = f"({'|'.join(map(re.escape, sorted(schemas, key=len, reverse=True)))})"
        # With no argument, markup ends the name in some other way than the joint does.
        call = re.compile(name + (r"(?![\w.-])" if self._markup else _loose(self._joint) + r"(?=\{)"))
        start = text.rfind(CLOSE) + 1  # what the model considers in its reasoning is no call yet
        opening = _loose(self._opening, before=False) if self._opening.strip() else r"(?m:^)"
        first = re.compile(opening + call.pattern).search(text, start)
        if first is None:
            return text, []
        # A later call follows the opening's last word, such as `"name": "`, or in a list a comma.
        last_word = _loose("".join(re.findall(r"\w+\W*$|^\W*$", self._opening)[:1]), before=False)
        later = re.compile(rf"(?:{last_word}|(?<=\)),\s*){call.pattern}")
        calls, found = [], first
        while found:
            read = self._read_markup if self._markup else _read_json
            try:
                arguments, end = read(text, found.end(), schemas[found[1]])
            except (ValueError, RecursionError):
                return text, []
            calls.append(ToolCall(found[1], arguments))
            found = later.search(text, end)  # type: ignore[assignment]
        return text[: first.start()], calls

    def _read_markup(self, text: str, at: int, schema: Any) -> tuple[dict[str, Any], int]:
        assert self._markup
        arguments, lead = {}, re.compile(_loose(self._joint)).match(text, at)
        while lead and (pair := self._markup.pair.match(text, lead.end())):
            value = pair["bare"] if pair["text"] is None else pair["text"]
            arguments[pair["key"]], at = _typed(value, schema, pair["key"]), pair.end()
            lead = self._markup.between.match(text, at)
        if lead and self._joint.strip() and re.compile(r"\w").match(text, lead.end()):
            raise ValueError("an argument is cut short")
        return arguments, at


def _learn_markup(texts: str, numbers: str) -> _Markup:
    """Some syntaxes quote text and not numbers, so each is learnt."""
    values, betweens = [], []
    for group, written, (first, second) in ("text", texts, _TEXTS), ("bare", numbers, (str(_NUMBER),) * 2):
        opens, _, rest = written.partition(_KEYS[0])[2].partition(first)
        between, _, rest = rest.partition(_KEYS[1])
        end = rest.partition(second)[2]
        closes = commonprefix([between, end])  # noqa: RUF071
        closes = closes[: closes.rfind(">") + 1] if ">" in closes else closes
        value = ".*?" if closes.strip() else _UNQUOTED
        values.append(rf"{re.escape(opens)}(?P<{group}>{value}){re.escape(closes)}")
        betweens.append(between.removeprefix(closes))
    return _Markup(re.compile(rf"(?P<key>[\w.-]+)(?:{'|'.join(values)})", re.DOTALL), re.compile(_loose(betweens[0])))


def _read_json(text: str, at: int, _: Any) -> tuple[dict[str, Any], int]:
    return json.JSONDecoder(strict=False).raw_decode(text, at)


def _typed(value: str, schema: Any, key: str) -> Any:
    """Markup does not say whether 7 is a number, so the tool's schema does."""
    with suppress(TypeError, KeyError):
        if "string" in schema["properties"][key]["type"]:
            return value
    for read in json.loads, ast.literal_eval:
        with suppress(ValueError, SyntaxError, TypeError):
            return json.loads(json.dumps(read(value), allow_nan=False))
    if value.startswith(("[", "{")):
        raise ValueError("a list or an object in an unknown syntax")
    return value


def _loose(text: str, before: bool = True) -> str:
    """A pattern for `text` with any spacing between its words and marks."""
    pattern = "".join(rf"{re.escape(part)}\s*" for part in re.findall(r"\w+|\S", text))
    return rf"\s*{pattern}" if before else pattern


def _tool(values: Iterable[Any]) -> Tool:
    kinds = ["string" if isinstance(value, str) else "integer" for value in values]
    properties = {key: {"type": kind, "description": "A key."} for key, kind in zip(_KEYS, kinds, strict=True)}
    parameters = {"type": "object", "properties": properties, "required": list(_KEYS)}
    return {"type": "function", "function": {"name": _NAME, "description": "A tool.", "parameters": parameters}}


def _call(values: Iterable[Any]) -> Message:
    function = {"name": _NAME, "arguments": dict(zip(_KEYS, values, strict=True))}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
