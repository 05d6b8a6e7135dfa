import random

import pytest

from tests.data.encoding.chats import TOOL_CHAT, TOOLS, call, chat, encode, encoder_for, learned, marked, say
from tunewright.data.conversation import Conversation, UnusableRow


def words(count):
    """As many tokens."""
    return " word" * count


def length(folder, row, **settings):
    """Up to the last end token."""
    return int(encode(encoder_for(folder, **settings), row).sample[-1].labelled.nonzero()[0][-1]) + 1


def test_later_turns_are_dropped_whole(chatml):
    row = chat("U", "A", "V", "B", "W", "C")
    two = length(chatml, chat("U", "A", "V", "B"))
    for limit, answers in [(two, "AB"), (two + 5, "AB"), (two - 1, "A")]:
        encoder = encoder_for(chatml, cutoff_len=limit)
        assert marked(encoder, row)[0].rstrip().endswith(f"«{answers[-1]}<|im_end|>»")
        assert (encode(encoder, row).dropped_turns, encode(encoder, row).cut_tokens) == (3 - len(answers), 0)


def test_mask_history_drops_the_oldest_turns_and_keeps_the_system_text(chatml):
    kept = chat("W", "C", "X", "D", system="S")
    encoder = encoder_for(chatml, mask_history=True, cutoff_len=length(chatml, kept) + 1)
    row = chat("U", "A", "V", "B", "W", "C", "X", "D", system="S")
    assert marked(encoder, row) == marked(encoder, kept)
    assert (encode(encoder, row).dropped_turns, encode(encoder, row).cut_tokens) == (2, 0)


def test_mask_history_drops_a_call_with_its_results_and_keeps_the_question(bare):
    question, late = say("user", "U"), [call("Lima"), say("tool", "wet"), say("assistant", "A")]
    kept = Conversation([question, *late], TOOLS)
    encoder = encoder_for(bare, template="qwen", mask_history=True, cutoff_len=length(bare, kept, template="qwen") + 1)
    row = Conversation([question, call("Oslo", "Rome"), say("tool", "dry"), say("tool", "hot"), *late], TOOLS)
    assert marked(encoder, row) == marked(encoder, kept)


def test_a_cut_answer_has_no_end_token(chatml):
    row = chat("U", words(100))
    encoder = encoder_for(chatml, cutoff_len=64)
    frame = length(chatml, row) - 101
    assert learned(encoder, row) == [words(64 - frame)]
    assert encode(encoder, row).cut_tokens == length(chatml, row) - 64
    assert learned(encoder_for(chatml, cutoff_len=frame + 100), row) == [words(100)]


def test_a_cut_prompt_keeps_its_frame_and_both_ends_of_the_longest_message(chatml):
    row = chat(f"one{words(500)} two", "A", system="three four")
    encoder = encoder_for(chatml, cutoff_len=64)
    [text] = marked(encoder, row)
    assert text.startswith("<|im_start|>system\nthree four<|im_end|>\n<|im_start|>user\none word")
    assert text.endswith("word two<|im_end|>\n<|im_start|>assistant\n«A<|im_end|>»")
    assert len(encode(encoder, row).sample[0]) == 64
    assert encode(encoder, row).cut_tokens == length(chatml, row) - 64


def test_a_long_prompt_and_a_long_answer_lose_in_proportion(chatml):
    [sequence] = encode(encoder_for(chatml, cutoff_len=100), chat(words(2980), words(1000))).sample
    assert (len(sequence), sequence.labelled.sum()) == (100, 25)


def test_a_frame_that_cannot_fit_is_refused(bare):
    with pytest.raises(UnusableRow, match="cutoff_len"):
        encode(encoder_for(bare, template="qwen", cutoff_len=64), TOOL_CHAT)


def test_rendering_stops_soon_after_the_limit(chatml, monkeypatch):
    encoder = encoder_for(chatml, cutoff_len=128)
    render, sizes = encoder._renderer.render, []
    monkeypatch.setattr(encoder._renderer, "render", lambda m, *a, **k: sizes.append(len(m)) or render(m, *a, **k))
    row = chat(*["U", "A"] * 5000)
    assert encode(encoder, row).dropped_turns + len(learned(encoder, row)) == 5000
    assert max(sizes) < 64


@pytest.mark.parametrize("mask_history", [False, True])
@pytest.mark.parametrize(
    ("template", "header", "end"),
    [
        ("llama3", "assistant<|end_header_id|>\n\n", "<|eot_id|>"),
        ("chatglm2", "答：", "</s>"),
        ("glm4", "|>", "<|user|>"),
    ],
)
def test_any_row_fits_and_an_end_token_means_a_whole_answer(bare, template, header, end, mask_history):
    encoder = encoder_for(bare, template=template, cutoff_len=120, mask_history=mask_history)
    generator = random.Random(template)
    for _ in range(60):
        sizes = generator.choices([1, 10, 50, 200], k=2 * generator.randint(1, 4))
        row = chat(*(f"[{''.join(generator.choices(['a', ' word', '字'], k=size))}]" for size in sizes))
        answers = [message["content"] for message in row.messages[1::2]]
        encoded, taught = encode(encoder, row), [text.lstrip("\n") for text in learned(encoder, row)]
        assert all(len(sequence) <= 120 for sequence in encoded.sample)
        assert taught and (mask_history or len(taught) + encoded.dropped_turns == len(answers))
        for text, answer in zip(taught, answers[-1:] if mask_history else answers, strict=False):
            assert text == answer + end or (encoded.cut_tokens and answer.startswith(text.rstrip("\ufffd")))
        for text in marked(encoder, row):
            assert all(before.endswith(header) for before in text.split("«")[:-1])
            assert "\ufffd" not in text.rpartition("«")[0]
