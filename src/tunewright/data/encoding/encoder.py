"""Turns rows into samples: tokens, and which of them carry loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tunewright.data.conversation import Conversation, Message, UnusableRow
from tunewright.data.encoding.media_turns import anchored, anchors_in
from tunewright.data.encoding.reasoning import split_reasoning
from tunewright.data.encoding.renderer import PROBE, Renderer, Tools
from tunewright.data.encoding.template import choose_template, thinking_switch, with_constant
from tunewright.data.encoding.truncation import Truncator
from tunewright.data.encoding.turns import Turn, TurnSplitter
from tunewright.data.encoding.vocabulary import Ids, Span, Vocabulary
from tunewright.data.media import Media
from tunewright.data.media.processing import Arrays, joined, token_types
from tunewright.data.sample import Placed, Sample, TokenSequence, shared_length
from tunewright.errors import RecipeError
from tunewright.recipe import PREFERENCE_STAGES, EncodingSettings

_Text = tuple[str, list[Span]]  # with the characters of each answer in it
Tokens = tuple[Ids, list[Span]]  # with the tokens of each answer in it


@dataclass(frozen=True, slots=True)
class Encoded:
    sample: Sample
    cut_tokens: int = 0  # taken out of the messages that were kept
    dropped_turns: int = 0  # answers left out whole, each with its question


class Draft(NamedTuple):
    """A conversation that is rendered and waits for the tokenizer."""

    texts: list[_Text]
    messages: list[Message]
    tools: Tools
    answers: list[int]  # where in `messages` the answers to learn are


class Encoder:
    """Encodes plain text. It is saved with the result, and `stop_token_ids` belong in the generation config."""

    def __init__(
        self, vocabulary: Vocabulary, settings: EncodingSettings, stop_ids: list[int], media: Media | None = None
    ) -> None:
        self.media = media  # None for a model that reads only text
        self._vocabulary = vocabulary
        self._settings = settings
        self.tokenizer = vocabulary.tokenizer
        self._text_ends = np.array(vocabulary.leading_ids, np.int32), np.array([self.tokenizer.eos_token_id], np.int32)
        self.notes: tuple[str, ...] = ()
        self.stop_token_ids: tuple[int, ...] = tuple(dict.fromkeys([self.tokenizer.eos_token_id, *stop_ids]))
        self.frame_token_ids: tuple[int, ...] = (*vocabulary.leading_ids, self.tokenizer.eos_token_id)

    def encode(self, rows: Sequence[Conversation | str]) -> list[Encoded | UnusableRow]:
        """One result for each row. Plain text comes back uncut."""
        texts = [row if isinstance(row, str) and row and _is_unicode(row) else "" for row in rows]
        located = self._vocabulary.locate([(text, []) for text in texts])
        return [self._document(row, ids) for row, (ids, _) in zip(rows, located, strict=True)]

    def expect_much_text(self) -> None:
        self._vocabulary.expect_much_text()

    def save(self, folder: Path) -> None:
        """The tokenizer and any processor, with the template that was trained on."""
        self.tokenizer.save_pretrained(folder)
        if self.media:
            self.media.save(folder)

    def prompt(self, row: Conversation | str) -> TokenSequence:
        """The tokens that an answer to the last message would follow in training, with their media, and uncut.

        In a conversation, `<image>` and `<video>` stand for its `media`, in order. A `Medium` names files by path, and
        any path is opened, so a server must vet them. `media.image_uri` makes a name for a Pillow image. Raises
        UnusableRow. The prompt of a prepared sequence is its `prefix`, up to the first label of an answer.
        """
        if not isinstance(row, str):
            raise UnusableRow("stage pt takes plain text, and this is a conversation")
        ids = np.array([*self._vocabulary.leading_ids, *self._vocabulary.ids(row)], np.int32)
        return TokenSequence(ids, np.zeros(len(ids), np.bool_))

    def generation_inputs(self, prompts: Sequence[TokenSequence]) -> Arrays:
        """Keyword arguments for `generate`, padded on the left, with pixels made as in training. Floats are fp32."""
        ids = np.full((len(prompts), max(map(len, prompts))), self.tokenizer.pad_token_id, np.int64)
        by_token = {"input_ids": ids, "attention_mask": np.zeros_like(ids)}
        for row, prompt in enumerate(prompts):
            ids[row, : len(prompt)], by_token["attention_mask"][row, : len(prompt)] = prompt.ids, 1
        media = [placed for prompt in prompts for placed in prompt.media]
        pixels = {placed.medium: self.media.pixels(placed) for placed in media if self.media}
        by_token |= token_types(prompts, pixels)
        shifts = [-len(prompt) for prompt in prompts]
        padded = {name: np.stack([*map(np.roll, rows, shifts)]) for name, rows in by_token.items()}
        return padded | joined([pixels[placed.medium] for placed in media])

    def _document(self, row: Conversation | str, ids: Ids) -> Encoded | UnusableRow:
        if not isinstance(row, str):
            return UnusableRow("stage pt trains on plain text, and this is a conversation")
        if not len(ids):
            return UnusableRow("the text is empty" if _is_unicode(row) else _BROKEN_CHARACTER)
        ids = np.concatenate([self._text_ends[0], ids, self._text_ends[1]])
        return Encoded((TokenSequence(ids, np.arange(len(ids)) > 0),))


class ChatEncoder(Encoder):
    """Encodes conversations too."""

    def __init__(
        self, vocabulary: Vocabulary, settings: EncodingSettings, stop_ids: list[int], media: Media | None = None
    ) -> None:
        super().__init__(vocabulary, settings, stop_ids, media)
        tokenizer = self.tokenizer
        template = choose_template(settings, vocabulary, media)
        self._renderer = Renderer(template.source, tokenizer.special_tokens_map)
        if settings.default_system and "system messages" in self._renderer.omits:
            raise RecipeError(
                "default_system: the chat template has no place for a system message.", "Name a template that has."
            )
        has_switch = "enable_thinking" in template.source
        thinking = thinking_switch(settings)
        self._drops_reasoning = has_switch and thinking is False
        per_turn = has_switch and thinking is None and settings.enable_thinking is None
        known_stops = set(tokenizer.convert_ids_to_tokens(list(self.stop_token_ids)))
        self._splitter = splitter = TurnSplitter(self._renderer, vocabulary, known_stops, per_turn)
        self._truncator = Truncator(splitter, vocabulary, settings.cutoff_len)

        self.notes = template.notes
        ends = tokenizer.convert_tokens_to_ids([splitter.end, splitter.call_end])
        self.stop_token_ids = tuple(dict.fromkeys([*ends, *self.stop_token_ids]))
        self.frame_token_ids = tuple(sorted({*ends, *self._written_tokens()}))
        tokenizer.chat_template = template.source
        if splitter.writes_end and splitter.end != tokenizer.eos_token:
            # Servers stop at EOS. The template must go on writing the old one where it wrote `eos_token`.
            tokenizer.chat_template = with_constant(template.source, "eos_token", tokenizer.eos_token)
            tokenizer.eos_token = splitter.end

    def encode(self, rows: Sequence[Conversation | str]) -> list[Encoded | UnusableRow]:
        drafts: list[Draft | Encoded | UnusableRow] = []
        for row in rows:
            try:
                drafts.append(super().encode([row])[0] if isinstance(row, str) else self._draft(row))
            except UnusableRow as reason:
                drafts.append(reason)
        texts = [text for draft in drafts if isinstance(draft, Draft) for text in draft.texts]
        located = iter(self._vocabulary.locate(texts))
        results: list[Encoded | UnusableRow] = []
        for draft in drafts:
            try:
                if isinstance(draft, Draft):
                    draft = self._finish(draft, list(islice(located, len(draft.texts))))
                results.append(draft)
            except UnusableRow as reason:
                results.append(reason)
        return results

    def prompt(self, row: Conversation | str) -> TokenSequence:
        if isinstance(row, str):
            return super().prompt(row)
        messages = self._messages(row)
        text = self._renderer.render(messages, row.tools or None, prompt=True)
        if not _is_unicode(text):
            raise UnusableRow(_BROKEN_CHARACTER)
        ids = np.array(self._vocabulary.ids(text), np.int32)
        return TokenSequence(ids, np.zeros(len(ids), np.bool_), self._place(ids, messages))

    def _messages(self, row: Conversation) -> list[Message]:
        self._renderer.check(row)
        if row.media and not self.media:
            raise UnusableRow("images or videos, and the model reads only text")
        return [self._prepare(message) for message in (anchored(row, self.media) if self.media else row.messages)]

    def _place(self, ids: Ids, messages: list[Message]) -> tuple[Placed, ...]:
        return self.media.place(ids, [(a.medium, a.expansion) for a in anchors_in(messages)]) if self.media else ()

    def _draft(self, row: Conversation) -> Draft:
        messages, tools = self._messages(row), row.tools or None
        roles = [message["role"] for message in messages]
        # A greeting that opens the conversation answers nothing, and is only context.
        first = roles.index("user") if "user" in roles else len(roles)
        answers = [index for index in range(first, len(roles)) if roles[index] == "assistant"]
        if not answers:
            raise UnusableRow("no answer follows a user's message")
        if self._settings.mask_history or self._settings.stage in PREFERENCE_STAGES:
            answers = answers[-1:]
        limit = self._settings.cutoff_len
        turns: list[Turn] = []
        surely_short = 4 * limit  # characters; counting tokens now and then keeps a huge row from costing its square
        for index in answers:
            turn = self._turn(messages[:index], messages[index], tools)
            if turns and len(turn.prompt) > surely_short:
                if len(self._vocabulary.ids(turn.prompt)) >= limit:
                    break
                surely_short = 2 * len(turn.prompt)
            turns.append(turn)
        return Draft(chain(turns), messages, tools, answers)

    def _turn(self, history: list[Message], answer: Message, tools: Tools) -> Turn:
        turn = self._splitter.split(history, answer, tools)
        if not (_is_unicode(turn.prompt) and _is_unicode(turn.answer)):
            raise UnusableRow(_BROKEN_CHARACTER)
        return turn

    def _prepare(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        if self._drops_reasoning:
            return split_reasoning(message)[1]
        if reasoning := message.get("reasoning_content"):
            return {"thinking": reasoning, **message}  # the name that some templates read
        return message

    def _finish(self, draft: Draft, located: list[Tokens]) -> Encoded:
        """Keeps the turns that fit whole. If none does, the first is made to fit."""
        limit = self._settings.cutoff_len
        kept: list[Tokens] = []
        for ids, spans in located:
            whole = [span for span in spans if span[1] <= limit]
            if whole:
                kept.append((ids if len(ids) <= limit else ids[: whole[-1][1]], whole))
            if len(whole) < len(spans):
                break
        if kept:
            dropped_turns = len(draft.answers) - sum(len(spans) for _, spans in kept)
            return Encoded(self._label(kept, draft.messages), 0, dropped_turns)
        index = draft.answers[0]
        fitted = self._truncator.fit(draft.messages[:index], draft.messages[index], draft.tools)
        [(ids, spans)] = self._vocabulary.locate(chain([fitted.turn]))
        cut_tokens = fitted.cut_tokens + max(0, spans[0][1] - limit)  # a cut answer loses its end token first
        sample = self._label([(ids[:limit], spans)], fitted.history)
        return Encoded(sample, cut_tokens, fitted.dropped_turns + len(draft.answers) - 1)

    def _label(self, sequences: list[Tokens], messages: list[Message]) -> Sample:
        sample: list[TokenSequence] = []
        for ids, spans in sequences:
            labelled = np.zeros(len(ids), np.bool_)
            for start, end in spans:
                labelled[start:end] = True
            if self._settings.train_on_prompt:  # what the sequences share is learned once
                labelled[shared_length(ids, sample[-1].ids) if sample else 0 :] = True
            labelled[0] = False
            media = self._place(ids, messages)
            for _, start, end in media:
                labelled[start:end] = False
            sample.append(TokenSequence(ids, labelled, media))
        return tuple(sample)

    def _written_tokens(self) -> list[int]:
        question, thoughtful = PROBE.question, {**PROBE.answer, "reasoning_content": "ProbeReasoning"}
        renderings = [
            self._renderer.attempt([PROBE.system, question], prompt=True),
            self._renderer.attempt([question, PROBE.answer, question, thoughtful]),
            self._renderer.attempt([question, PROBE.call, PROBE.result, PROBE.answer], PROBE.tools),
        ]
        added = set(self._vocabulary.added.values())
        return [id_ for text in renderings for id_ in self._vocabulary.ids(text) if id_ in added]


def chain(turns: list[Turn]) -> list[_Text]:
    """Turns share a text for as long as each prompt starts with all that came before it."""
    texts: list[_Text] = []
    so_far = ""
    for prompt, answer, trailer in turns:
        spans = texts.pop()[1] if texts and prompt.startswith(so_far) else []
        so_far = prompt + answer
        spans.append((len(prompt), len(so_far)))
        texts.append((so_far + trailer, spans))
    return texts


_BROKEN_CHARACTER = "the text holds half of a surrogate pair, which is not a character"


def _is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
