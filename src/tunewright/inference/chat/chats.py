"""Both ends of a chat: messages become the prompt that training would have made, and tokens become a reply."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from tunewright.data.conversation import Conversation, Message, UnusableRow
from tunewright.data.encoding import Encoder, load_encoder
from tunewright.data.encoding.renderer import PROBE
from tunewright.data.layouts.media import take_media
from tunewright.data.layouts.messages import TurnReader, check_order
from tunewright.data.layouts.tools import read_tools
from tunewright.data.layouts.values import UnsupportedRow
from tunewright.data.sample import TokenSequence
from tunewright.errors import DataError
from tunewright.inference.chat.replies import ReplyReader
from tunewright.inference.chat.tool_calls import CallSyntax, Tool
from tunewright.inference.generation.request import Generation, Request, Sampling
from tunewright.recipe import EncodingSettings, Recipe

logger = logging.getLogger(__name__)


def uncut(settings: EncodingSettings) -> EncodingSettings:
    """The same rendering, with nothing left out and with labels on the answers alone."""
    return settings.model_copy(update={"cutoff_len": 2**28, "train_on_prompt": False, "stage": "sft"})


def read_conversation(messages: Sequence[Mapping[str, Any]], tools: Sequence[Tool] | None = None) -> Conversation:
    """From OpenAI's format, by the reader of training data. No file is opened yet."""
    try:
        if not all(isinstance(message, Mapping) for message in messages):
            raise UnusableRow("it is not a list of messages, each with a role and content")
        turns = TurnReader({}).read([dict(message) for message in messages])
        if not turns or turns[-1]["role"] not in ("user", "tool"):
            raise UnusableRow("no last message from the user or a tool, which is what the model answers")
        media = take_media(turns, {})
        return Conversation(turns, read_tools(list(tools or ())), media)
    except (UnusableRow, UnsupportedRow) as fault:
        raise DataError(f"The conversation cannot be used: {fault.args[0]}.") from None


class Chats:
    def __init__(self, recipe: Recipe) -> None:
        self.encoder: Encoder = load_encoder(recipe.model, uncut(recipe.encoding))
        self._tokenizer = tokenizer = self.encoder.tokenizer
        special = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special = _any_of(special.values())
        self._frame = _any_of(special[id_] for id_ in self.encoder.frame_token_ids if id_ in special)

    def decode(self, tokens: list[int], skip_special: bool) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False))

    def request(self, asked: Conversation | str, sampling: Sampling) -> Request:
        """A string is continued as it is."""
        if isinstance(asked, Conversation):
            asked = replace(asked, messages=[self._as_text(message) for message in asked.messages])
            if asked.tools:  # a call's marks may be special tokens
                sampling = replace(sampling, skip_special_tokens=False)
        try:
            prompt = self.encoder.prompt(asked)
        except UnusableRow as fault:
            raise DataError(f"The conversation cannot be used: {fault}.") from None
        return replace(self.request_for(prompt, sampling), continues_text=isinstance(asked, str))

    def finished(self, messages: Sequence[Mapping[str, Any]]) -> TokenSequence:
        """The tokens of a conversation in text that ends on an answer, as training has them."""
        try:
            check_order(turns := TurnReader({}).read([dict(message) for message in messages]))
            if take_media(turns, {}):
                raise UnusableRow("an image or video, which only `predict` scores")
            [encoded] = self.encoder.encode([Conversation([self._as_text(message) for message in turns])])
            if isinstance(encoded, UnusableRow):
                raise encoded
        except (UnusableRow, UnsupportedRow) as fault:
            raise DataError(f"The conversation cannot be used: {fault.args[0]}.") from None
        return encoded.sample[-1]

    def request_for(self, prompt: TokenSequence, sampling: Sampling) -> Request:
        inputs = self.encoder.generation_inputs([prompt]) if prompt.media else {}
        media = {name: torch.from_numpy(array) for name, array in inputs.items() if name != "input_ids"}
        return Request(prompt.ids.tolist(), sampling, media)

    def reader(self, row: Generation, tools: Sequence[Tool] | None = None) -> ReplyReader:
        gap = "" if row.request.continues_text else self.gap
        return ReplyReader(row, gap, self._syntax if tools else None, tools or (), self._special if tools else None)

    @cached_property
    def gap(self) -> str:
        """The space that some templates teach between the prompt and the answer."""
        lead = self._written(PROBE.answer).partition(PROBE.answer["content"])[0]
        return "" if lead.strip() else lead

    @cached_property
    def _syntax(self) -> CallSyntax | None:
        if (syntax := CallSyntax.learn(self._written)) is None:
            logger.warning("This chat template's tool calls cannot be parsed, so they are returned as text.")
        return syntax

    def _written(self, answer: Message, tools: list[Tool] | None = None) -> str:
        [encoded] = self.encoder.encode([Conversation([PROBE.question, answer], tools)])
        if isinstance(encoded, UnusableRow):
            return ""
        return self.decode(encoded.sample[-1].ids[encoded.sample[-1].labelled][:-1].tolist(), False)

    def _as_text(self, message: Message) -> Message:
        """A zero-width space keeps a message that spells out an end of turn from being tokenized as one."""
        return {**message, "content": self._frame.sub(lambda m: f"{m[0][0]}\u200b{m[0][1:]}", message["content"])}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
