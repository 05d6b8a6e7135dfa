"""Samples that preferences are learned from. Only a row's last answer is labelled."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tunewright.data.conversation import EMPTY_SIDE, SAME_ANSWERS, SAME_WHEN_CUT, Conversation, UnusableRow
from tunewright.data.encoding.encoder import ChatEncoder, Draft, Encoded, Tokens, chain
from tunewright.data.sample import TokenSequence


class PairEncoder(ChatEncoder):
    """(chosen, rejected), after one prompt. A draft's last two messages are the two answers."""

    def _draft(self, row: Conversation) -> Draft:
        assert row.rejected
        draft = super()._draft(row)
        *history, rejected = self._messages(replace(row, messages=[*row.messages[:-1], row.rejected]))
        texts = draft.texts + chain([self._turn(history, rejected, draft.tools)])
        if texts[0] == texts[1]:
            raise UnusableRow(SAME_ANSWERS)
        return draft._replace(texts=texts, messages=[*draft.messages, rejected])

    def _finish(self, draft: Draft, located: list[Tokens]) -> Encoded:
        """The prompt is shortened for the longer answer, and the other follows the same words."""
        limit, history, answers = self._settings.cutoff_len, draft.messages[:-2], draft.messages[-2:]
        ends, cut_tokens, dropped_turns = [spans[0][1] for _, spans in located], 0, 0
        if max(ends) > limit:
            _, cut_tokens, dropped_turns, history = self._truncator.fit(history, answers[np.argmax(ends)], draft.tools)
            turns = [self._turn(history, answer, draft.tools) for answer in answers]
            located = self._vocabulary.locate([text for turn in turns for text in chain([turn])])
            cut_tokens += sum(max(0, spans[0][1] - limit) for _, spans in located)
        chosen, rejected = self._label([(ids[:limit], spans) for ids, spans in located], history)
        if not (chosen.labelled.any() and rejected.labelled.any()):
            raise UnusableRow(EMPTY_SIDE)
        if np.array_equal(chosen.ids[chosen.labelled], rejected.ids[rejected.labelled]):
            raise UnusableRow(SAME_WHEN_CUT if cut_tokens else SAME_ANSWERS)
        return Encoded((chosen, replace(rejected, desirable=False)), cut_tokens, dropped_turns)


class VerdictEncoder(ChatEncoder):
    """(the answer, a mismatched one). KTO measures how far the model has moved on the mismatched ones."""

    def encode(self, rows: Sequence[Conversation | str]) -> list[Encoded | UnusableRow]:
        results = super().encode(rows)
        usable = {number: result for number, result in enumerate(results) if isinstance(result, Encoded)}
        sequences = [result.sample[0] for result in usable.values()]
        for (number, result), donor in zip(usable.items(), _donors(sequences), strict=True):
            row, [own] = rows[number], result.sample
            assert isinstance(row, Conversation)
            answer = donor.ids[donor.labelled]
            mismatched = TokenSequence.joined([_prompt(own), TokenSequence(answer, np.ones(len(answer), np.bool_))])
            sample = replace(own, desirable=row.desirable), mismatched.prefix(self._settings.cutoff_len)
            results[number] = replace(result, sample=sample)
        return results


def _prompt(sequence: TokenSequence) -> TokenSequence:
    return sequence.prefix(int(sequence.labelled.argmax()))


def _donors(sequences: list[TokenSequence]) -> list[TokenSequence]:
    """For each, the nearest before it that has another prompt, as a good and a bad answer often stand together."""
    prompts = [_prompt(sequence).identities().tobytes() for sequence in sequences]
    donors, donor = [], None
    for index in [*range(len(sequences))] * 2:  # the first round finds the first row's, at the end of the list
        if prompts[index] != prompts[index - 1]:
            donor = sequences[index - 1]
        donors.append(donor or sequences[index - 1])
    return donors[len(sequences) :]
