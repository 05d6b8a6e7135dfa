"""Finds, for any chat template, what the model reads and what it must write in each turn.

A turn's prompt is the rendering of the messages before it, with the generation prompt: what the model will be served.
Its answer is what the template adds when given the answer too, up to the token that ends it. Both come from the
lengths of renderings. No header or end token is searched for, so no text can pass for a part of the frame.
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
        self._renderer = renderer
        self._per_turn = per_turn
        exchange = [PROBE.question, PROBE.answer]
        try:
            _, found, closing = renderer.render(exchange).rpartition("ProbeAnswer")
        except UnusableRow as error:
            raise RecipeError(f"template: given a question and an answer, {error}", "Name another.") from error
        if not found:
            raise RecipeError("template: it leaves the assistant's answers out.", "Mend it, or name another.")

        added, tokenizer = vocabulary.added_pattern, vocabulary.tokenizer
        calling = [PROBE.question, PROBE.call]
        call_closing = renderer.attempt(calling, PROBE.tools).rpartition("ProbeCall")[2]

        def next_opening(following: list[Message], tools: Tools, word: str, closing: str) -> str:
            after = renderer.attempt(following, tools).rpartition(word)[2]
            token = added.match(after, len(closing)) if after.startswith(closing) else None
            return token[0] if token and token[0] != tokenizer.bos_token else tokenizer.eos_token

        first = added.search(closing)
        self.writes_end = first is not None
        if first:
            # Of several tokens in a row, such as an end of response and an end of turn, the known stop decides.
            row = added.findall(closing[first.start() :].split()[0])
            self.end = next((token for token in row if token in known_stops), row[0])
            self._trailer = closing.partition(self.end)[2]
            call = call_closing.removesuffix(self._trailer).rstrip()
            self.call_end = next((token for token in added.findall(call)[-1:] if call.endswith(token)), self.end)
        else:
            # As in GLM, a turn is over when the next one opens. Failing a token for that, EOS is taught.
            self.end = next_opening([*exchange, PROBE.question], None, "ProbeAnswer", closing)
            self.call_end = next_opening([*calling, PROBE.result], PROBE.tools, "ProbeCall", call_closing)
            self._trailer = closing if self.end == tokenizer.eos_token else ""

    def split(self, history: list[Message], answer: Message, tools: Tools) -> Turn:
        variables = {"enable_thinking": bool(reasoning.split_reasoning(answer)[0])} if self._per_turn else {}
        prompt = self._renderer.render(history, tools, prompt=True, **variables)
        whole = self._renderer.render([*history, answer], tools, **variables)
        if whole.startswith(prompt):
            text = whole[len(prompt) :]
        else:
            prompt, text = _reconcile(prompt, *self._after_history(history, answer, tools, variables), answer)
        end = self.call_end if answer.get("tool_calls") else self.end
        if not self.writes_end:
            return Turn(prompt, text.removesuffix(self._trailer) + end, "")
        bare = text.removesuffix(self._trailer).rstrip()
        if bare.endswith((end, self.end)):
            return Turn(prompt, bare, text[len(bare) :])
        return Turn(prompt, bare + end, "")

    def _after_history(
        self, history: list[Message], answer: Message, tools: Tools, variables: dict[str, Any]
    ) -> tuple[str, str]:
        """What follows the last message: in the prompt, and in the finished conversation."""
        mark, said = _MARK, repr((history, answer, tools))
        while mark in said:
            mark += mark
        marked = [*history[:-1], {**history[-1], "content": history[-1]["content"] + mark}]
        _, in_prompt, header = self._renderer.render(marked, tools, prompt=True, **variables).rpartition(mark)
        _, in_whole, rest = self._renderer.render([*marked, answer], tools, **variables).rpartition(mark)
        if not (in_prompt and in_whole):
            raise UnusableRow("the chat template leaves out the message before an answer")
        return header, rest


def _reconcile(prompt: str, header: str, rest: str, answer: Message) -> tuple[str, str]:
    """The prompt and the answer's text, where the finished conversation does not start with the prompt.

    Some templates move the system text to the last message. Others write a think block in the prompt alone.
    """
    pairs = zip(_TAG_OR_CHARACTER.findall(header), _TAG_OR_CHARACTER.findall(rest), strict=False)
    shared = sum(len(ours) for ours, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    text, thought = rest[shared:], reasoning.split_reasoning(answer)[0].strip()
    if header.rstrip().endswith(reasoning.OPEN):
        # The prompt opens a block, so the answer must close it, even if the template drops reasoning.
        return prompt, text if reasoning.CLOSE in text else f"{thought}\n{reasoning.CLOSE}\n\n{text.lstrip()}"
    if thought and thought in text:  # the prompt closes the block that this answer fills
        return prompt.removesuffix(header[shared:]), text
    return prompt, text
