"""Makes one turn fit `cutoff_len`. Messages are shortened and rendered again, so the frame is never cut."""

from bisect import bisect_left
from typing import NamedTuple

from tunewright.data.conversation import Message, UnusableRow
from tunewright.data.encoding.media_turns import anchors_in, with_all_media, without_characters
from tunewright.data.encoding.renderer import Tools
from tunewright.data.encoding.turns import Turn, TurnSplitter
from tunewright.data.encoding.vocabulary import Vocabulary

_SHORTEST_MESSAGE = 8  # tokens


class Fitted(NamedTuple):
    turn: Turn  # its answer may still run past the limit
    cut_tokens: int
    dropped_turns: int
    history: list[Message]  # what is left of it


class Truncator:
    def __init__(self, splitter: TurnSplitter, vocabulary: Vocabulary, limit: int) -> None:
        self._splitter = splitter
        self._vocabulary = vocabulary
        self._limit = limit

    def fit(self, history: list[Message], answer: Message, tools: Tools) -> Fitted:
        """Drops the oldest turns, and only when none is left shortens what remains."""
        answers = [index for index, message in enumerate(history) if message["role"] == "assistant"]

        def without(count: int) -> list[Message]:
            return with_all_media(_history_after(history, answers[count - 1]), history) if count else history

        def fits(count: int) -> bool:
            turn = self._splitter.split(without(count), answer, tools)
            return self._length(turn.prompt + turn.answer) <= self._limit

        dropped = bisect_left(range(len(answers)), True, key=fits)
        turn, cut_tokens, left = self._shorten(without(dropped), answer, tools)
        return Fitted(turn, cut_tokens, dropped, left)

    def _shorten(self, history: list[Message], answer: Message, tools: Tools) -> tuple[Turn, int, list[Message]]:
        turn = self._splitter.split(history, answer, tools)
        length = full_length = self._length(turn.prompt)
        media = sum(len(anchor.expansion.ids) for anchor in anchors_in(history))  # which are never cut
        if media >= self._limit:
            raise _media_too_long(media)
        answer_length = self._length(turn.prompt + turn.answer) - length
        room = media + _prompt_room(length - media, answer_length, self._limit - media)
        if length <= room:
            return turn, 0, history
        starts = [self._vocabulary.token_starts(message["content"]) for message in history]
        cap, shortened = max(map(len, starts)), history
        while length > room and cap > _SHORTEST_MESSAGE:
            cap = _lower_cap([min(len(each), cap) for each in starts], length - room)
            shortened = [_without_middle(message, each, cap) for message, each in zip(history, starts, strict=True)]
            turn = self._splitter.split(shortened, answer, tools)
            length = self._length(turn.prompt)
        if length >= self._limit:
            raise (
                _media_too_long(media) if media else UnusableRow("the template's frame and tools alone fill cutoff_len")
            )
        return turn, full_length - length, shortened

    def _length(self, text: str) -> int:
        return len(self._vocabulary.ids(text))


def _media_too_long(tokens: int) -> UnusableRow:
    remedy = "raise it, or lower image_max_pixels, video_max_pixels or video_maxlen"
    return UnusableRow(f"images or videos that do not fit cutoff_len ({remedy})", f"{tokens:,} tokens")


def _history_after(history: list[Message], answer: int) -> list[Message]:
    """What follows an answer and its tool results. The system text stays, as does a question still being answered."""
    start = answer + 1
    while start < len(history) and history[start]["role"] == "tool":
        start += 1
    kept = history[start:]
    if not kept or kept[0]["role"] == "assistant":
        kept = [message for message in history[:start] if message["role"] == "user"][-1:] + kept
    return [message for message in history[:1] if message["role"] == "system"] + kept


def _prompt_room(prompt: int, answer: int, limit: int) -> int:
    """A side that needs under half of the limit is kept whole. Otherwise the two lose in proportion."""
    if prompt + answer <= limit or 2 * prompt < limit:
        return prompt
    return limit - (answer if 2 * answer < limit else max(1, limit * answer // (prompt + answer)))


def _lower_cap(lengths: list[int], excess: int) -> int:
    """The largest cap on each message's length that saves `excess` tokens, so that the longest lose first."""
    too_large = bisect_left(range(max(lengths)), True, key=lambda cap: sum(max(0, n - cap) for n in lengths) < excess)
    return max(too_large - 1, _SHORTEST_MESSAGE)


def _without_middle(message: Message, starts: list[int], cap: int) -> Message:
    """Keeps both ends: a long input has its instruction before it or its question after it."""
    if len(starts) <= cap:
        return message
    return without_characters(message, starts[cap - cap // 2], starts[-(cap // 2)])
