"""Finds, for any chat template, what the model reads and what it must write in each turn.

A turn's prompt is the rendering of the messages before it, with the generation prompt: what the model will be served.
Its answer is what the template adds when given the answer too, up to the token that ends it. Both come from the
lengths of renderings. Nothing is searched for in the users' text, so no text can pass for a part of the frame.
"""

import re
from itertools import takewhile
from typing import Any, NamedTuple

from tunewright.data.conversation import Message, UnusableRow
from tunewright.data.encoding import reasoning
from tunewright.data.encoding.renderer import PROBE, Renderer, Tools
from tunewright.data.encoding.vocabulary import Vocabulary
from tunewright.errors import RecipeError

_MARK = "EndOfTheLastMessage"
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]+>|.", re.DOTALL)


class Turn(NamedTuple):
    prompt: str
    answer: str  # with its end token
    trailer: str  # what the template writes after that


class TurnSplitter:
    def __init__(self, renderer: Renderer, vocabulary: Vocabulary, known_stops: set[str], per_turn: bool) -> None:
        """With `per_turn`, thinking is switched on for just those answers that have reasoning."""
        self.renderer = renderer
        self._per_turn = per_turn
        exchange = [PROBE.question, PROBE.answer]
        try:
            _, found, closing = renderer.render(exchange).rpartition(PROBE.answer["content"])
        except UnusableRow as error:
            raise RecipeError(f"template: given a question and an answer, {error}", "Name another.") from error
        if not found:
            raise RecipeError("template: it leaves the assistant's answers out.", "Mend it, or name another.")

        added = vocabulary.added_pattern
        tokens = added.search(closing)
        self.writes_end = tokens is not None
        if tokens:
            # Of several tokens in a row, such as an end of response and an end of turn, the known stop decides.
            row = added.findall(closing[tokens.start() :].split()[0])
            self.end = next((token for token in row if token in known_stops), row[0])
            self._trailer = closing.partition(self.end)[2]
            call = renderer.attempt([PROBE.question, PROBE.call], PROBE.tools).removesuffix(self._trailer).rstrip()
            self.call_end = next((token for token in added.findall(call)[-1:] if call.endswith(token)), self.end)
        else:
            # As in GLM, a turn is over when the next one opens. Failing a token for that, EOS is taught.
            def next_opening(messages: list[Message], following: Message, tools: Tools) -> str:
                before, after = renderer.attempt(messages, tools), renderer.attempt([*messages, following], tools)
                token = added.match(after, len(before)) if after.startswith(before) else None
                return token[0] if token and token[0] != vocabulary.tokenizer.bos_token else eos

            eos = vocabulary.tokenizer.eos_token
            self.end = next_opening(exchange, PROBE.question, None)
            self.call_end = next_opening([PROBE.question, PROBE.call], PROBE.result, PROBE.tools)
            self._trailer = closing if self.end == eos else ""

    def split(self, history: list[Message], answer: Message, tools: Tools) -> Turn:
        variables = {"enable_thinking": bool(reasoning.split_reasoning(answer)[0])} if self._per_turn else {}
        prompt = self.renderer.render(history, tools, prompt=True, **variables)
        whole = self.renderer.render([*history, answer], tools, **variables)
        text = whole[len(prompt) :] if whole.startswith(prompt) else self._realign(history, answer, tools, variables)
        end = self.call_end if answer.get("tool_calls") else self.end
        if not self.writes_end:
            return Turn(prompt, text.removesuffix(self._trailer) + end, "")
        bare = text.removesuffix(self._trailer).rstrip()
        if bare.endswith((end, self.end)):
            return Turn(prompt, bare, text[len(bare) :])
        return Turn(prompt, bare + end, "")

    def _realign(self, history: list[Message], answer: Message, tools: Tools, variables: dict[str, Any]) -> str:
        """The answer's text, where the finished conversation does not start with the prompt.

        Some templates move the system text to the last message. Others open a think block in the prompt alone.
        Either way the two renderings can be compared from the end of the last message, which is marked for that.
        """
        mark = _MARK
        while mark in repr((history, answer, tools)):
            mark += mark
        marked = [*history[:-1], {**history[-1], "content": history[-1]["content"] + mark}]
        _, in_prompt, header = self.renderer.render(marked, tools, prompt=True, **variables).rpartition(mark)
        _, in_whole, rest = self.renderer.render([*marked, answer], tools, **variables).rpartition(mark)
        if not (in_prompt and in_whole):
            raise UnusableRow("the chat template leaves out the message before an answer")
        pairs = zip(_TAG_OR_CHARACTER.findall(header), _TAG_OR_CHARACTER.findall(rest), strict=False)
        text = rest[sum(len(ours) for ours, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)) :]
        if header.rstrip().endswith(reasoning.OPEN):
            thought = reasoning.split_reasoning(answer)[0]
            if reasoning.CLOSE not in text:  # the template dropped the reasoning that its prompt asks for
                return f"{thought}\n{reasoning.CLOSE}\n\n{text.lstrip()}"
        return text
