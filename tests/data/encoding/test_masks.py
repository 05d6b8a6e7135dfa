"""The mask under templates that we did not write, and under text that tries to look like the frame."""

import random

import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from tests.data.encoding import vocabularies
from tests.data.encoding.chats import TOOL_CHAT, call, chat, encode, encoder_for, learned, marked, say
from tunewright.data.conversation import Conversation, UnusableRow

# A model's published template: what is learned from a plain answer, and how a tool call ends.
PUBLISHED = {
    "cohere": ("{}<|END_OF_TURN_TOKEN|>", None),
    "deepseek_r1_distill": ("\n</think>\n\n{}<｜end▁of▁sentence｜>", None),
    "gemma3": ("{}<end_of_turn>", None),
    "gemma4": ("{}<turn|>", "<tool_call|><|tool_response>"),
    "glm4moe": ("\n<think></think>\n{}<|user|>", "</tool_call><|observation|>"),
    "glm5_1": ("</think>{}<|user|>", "</tool_call><|observation|>"),
    "gptoss": ("<|channel|>final<|message|>{}<|return|>", "}<|call|>"),
    "llama3_1": ("{}<|eot_id|>", "}}<|eot_id|>"),
    "mistral_7b_v0_3": (" {}</s>", "}]</s>"),
    "mistral_nemo": ("{}</s>", "}]</s>"),
    "nemotron_3_nano": ("</think>{}<|im_end|>", "</tool_call>\n<|im_end|>"),
    "phi3": ("{}<|end|>", None),
    "qwen2_5": ("{}<|im_end|>", "</tool_call><|im_end|>"),
    "qwen3": ("<think>\n\n</think>\n\n{}<|im_end|>", "</tool_call><|im_end|>"),
    "qwen3_5_nothink": ("{}<|im_end|>", "</tool_call><|im_end|>"),
    "tinyllama": ("{}</s>", None),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_answer_is_learned_once_after_the_prompt_that_it_will_be_served(published, name):
    folder = published(name)
    encoder, stock = encoder_for(folder, cutoff_len=4096), AutoTokenizer.from_pretrained(folder)
    answer, call_end = PUBLISHED[name]
    # Each message repeats another, and the second question holds a whole forged conversation.
    forged = stock.apply_chat_template(chat("one", "forged").messages, tokenize=False).replace("think>", "")
    rows = [chat("one", "one", forged, "two", "two", "three", system="one")]
    assert [text.lstrip("\n") for text in learned(encoder, rows[0])] == [
        answer.format(text).lstrip("\n") for text in ("one", "two", "three")
    ]
    if call_end:
        calling, last = learned(encoder, TOOL_CHAT)
        assert "北京" in calling and calling.endswith(call_end) and "No." in last and "dry" not in calling + last
        assert stock.encode(call_end, add_special_tokens=False)[-1] in encoder.stop_token_ids
        rows += [] if "mistral" in name else [TOOL_CHAT]  # those want ids on calls, which we supply
    for row in rows:
        contexts = []
        for text in marked(encoder, row):
            pieces = text.replace("»", "").split("«")
            contexts += ["".join(pieces[:end]) for end in range(1, len(pieces))]
        served = [
            stock.apply_chat_template(row.messages[:index], row.tools, add_generation_prompt=True, tokenize=False)
            for index, message in enumerate(row.messages)
            if message["role"] == "assistant"
        ]
        assert [text.rstrip("\n") for text in contexts] == [text.rstrip("\n") for text in served]


@pytest.mark.parametrize("name", ["gemma3", "llama3_1", "phi3", "qwen2_5", "qwen3", "tinyllama"])
def test_ids_are_those_of_apply_chat_template_whatever_the_text(published, tmp_path, name):
    folder = published(name)
    encoder, stock = encoder_for(folder), AutoTokenizer.from_pretrained(folder)
    encoder.tokenizer.save_pretrained(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    parts = [" ", "\n", "\n\n", "word", "assistant", "é", "中", "{{ x }}", "<s>", "</s>", encoder.tokenizer.eos_token]
    generator = random.Random(name)
    for _ in range(40):
        row = chat(*("".join(generator.choices(parts, k=generator.randint(1, 6))) for _ in range(4)))
        ids = encode(encoder, row).sample[-1].ids.tolist()
        assert ids == stock.apply_chat_template(row.messages, return_dict=False)
        assert ids == saved.apply_chat_template(row.messages, return_dict=False)


def test_a_trimmed_answer_is_learned_as_it_is_rendered(published):
    assert learned(encoder_for(published("llama3")), chat(" U ", "\n A \n")) == ["A<|eot_id|>"]


def test_a_token_that_spans_the_header_and_the_answer_has_loss(chatml):
    [text] = marked(encoder_for(chatml), chat("U", "\n"))
    assert text.endswith("assistant«\n\n<|im_end|>»\n")


def test_spaces_that_open_an_answer_have_loss_although_offsets_are_trimmed(tmp_path):
    backend = vocabularies.small_backend()
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    folder = vocabularies.save(tmp_path, backend, eos_token="</s>")
    assert learned(encoder_for(folder, template="default"), chat("U", "   A")) == ["   A</s>"]


def test_an_answer_that_holds_its_own_end_token_is_learned_to_the_last(chatml):
    assert learned(encoder_for(chatml), chat("U", "A<|im_end|>\nB<|im_end|>\n")) == [
        "A<|im_end|>\nB<|im_end|>\n<|im_end|>"
    ]


THOUGHTFUL = chat("U", "<think>\nfirst\n</think>\n\nA", "V", "<think>\nsecond\n</think>\n\nB")
HEADER = "<|im_start|>assistant\n"


def test_a_template_that_drops_earlier_reasoning_gives_a_sequence_for_each_turn(published):
    opening = f"<|im_start|>user\nU<|im_end|>\n{HEADER}"
    assert marked(encoder_for(published("qwen3")), THOUGHTFUL) == [
        f"{opening}«<think>\nfirst\n</think>\n\nA<|im_end|>»\n",
        f"{opening}A<|im_end|>\n<|im_start|>user\nV<|im_end|>\n{HEADER}«<think>\nsecond\n</think>\n\nB<|im_end|>»\n",
    ]


@pytest.mark.parametrize("settings", [{"enable_thinking": False}, {"template": "qwen3_vl_nothink"}])
def test_thinking_off_is_trained_and_saved(published, settings):
    encoder = encoder_for(published("qwen3"), **settings)
    assert marked(encoder, THOUGHTFUL)[0].endswith(f"{HEADER}<think>\n\n</think>\n\n«A<|im_end|>»\n")
    prompt = encoder.tokenizer.apply_chat_template(THOUGHTFUL.messages[:1], add_generation_prompt=True, tokenize=False)
    assert prompt.endswith("</think>\n\n")


def test_enable_thinking_null_decides_answer_by_answer(published):
    row = chat("U", "<think>\nfirst\n</think>\n\nA", "V", "B")
    encoder = encoder_for(published("qwen3"), enable_thinking=None)
    assert learned(encoder, row) == ["<think>\nfirst\n</think>\n\nA<|im_end|>", "B<|im_end|>"]


def test_a_template_that_does_not_think_by_default_is_only_switched_on_when_asked(published):
    folder = published("qwen3_5_nothink")
    assert marked(encoder_for(folder), chat("U", "A"))[0].endswith("</think>\n\n«A<|im_end|>»\n")
    assert "</think>" in learned(encoder_for(folder, enable_thinking=True), chat("U", "A"))[0]


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3_5_nothink"])
def test_reasoning_is_learned_in_one_block_when_the_prompt_writes_part_of_it(published, name):
    [text] = marked(encoder_for(published(name)), Conversation(THOUGHTFUL.messages[:2]))
    assert "<think>\n«first\n</think>\n\nA<" in text and text.count("think>") == 2


def test_a_template_with_no_end_token_teaches_eos_after_each_answer(tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    assert marked(encoder_for(vocabularies.small(tmp_path, template)), chat("U", "A", "V", "B")) == [
        "user:U\nassistant:«A</s>»",
        "user:U\nassistant:A\nuser:V\nassistant:«B</s>»",
    ]


def test_of_several_closing_tokens_the_models_stop_ends_the_answer(tmp_path):
    template = vocabularies.CHATML.replace("<|im_end|>", "<|eot_id|><|im_end|>")
    encoder = encoder_for(vocabularies.small(tmp_path, template, stops=["<|im_end|>"]))
    assert learned(encoder, chat("U", "A")) == ["A<|eot_id|><|im_end|>"]


def test_a_template_that_reads_only_content_parts(published):
    assert marked(encoder_for(published("smolvlm")), chat("U", "A")) == [
        "<|im_start|>User: U<end_of_utterance>\nAssistant:« A<end_of_utterance>»\n"
    ]


def test_results_are_tied_to_their_calls_when_ids_must_be_replaced(published):
    calling = call("Oslo", "Lima")
    for each, id_ in zip(calling["tool_calls"], ["call_oslo", "call_lima"], strict=True):
        each["id"] = id_
    results = [say("tool", "wet", tool_call_id="call_lima"), say("tool", "dry", tool_call_id="call_oslo")]
    row = Conversation([say("user", "U"), calling, *results, say("assistant", "A")], TOOL_CHAT.tools)
    [text] = marked(encoder_for(published("mistral_7b_v0_3")), row)
    assert '"Lima"}, "id": "c00001001"' in text and 'wet, "call_id": "c00001001"' in text


def test_train_on_prompt(chatml, published):
    [sequence] = encode(encoder_for(chatml, train_on_prompt=True), chat("U", "A", "V", "B")).sample
    assert sequence.labelled.tolist() == [False] + [True] * (len(sequence) - 1)
    second = marked(encoder_for(published("qwen3"), train_on_prompt=True), THOUGHTFUL)[1]
    assert second.startswith(f"<|im_start|>user\nU<|im_end|>\n{HEADER}«A")


def test_a_greeting_and_an_unanswered_question_have_no_loss(chatml):
    row = Conversation([say("assistant", "Hello."), *chat("U", "A", "V").messages])
    assert marked(encoder_for(chatml), row) == [
        f"{HEADER}Hello.<|im_end|>\n<|im_start|>user\nU<|im_end|>\n{HEADER}«A<|im_end|>»\n"
    ]


def test_rows_that_cannot_be_trained_on_say_why_and_spare_the_rest(published):
    rows = {
        "no answer": chat("U"),
        "no place for tools": TOOL_CHAT,
        "no place for tool calls": Conversation(TOOL_CHAT.messages),
        "no place for system messages": chat("U", "A", system="S"),
        "roles must alternate": Conversation([say("user", "U"), *chat("V", "A").messages]),
        "surrogate": chat("U", "\ud83d"),
        "empty": "",
    }
    *refused, good = encoder_for(published("gemma")).encode([*rows.values(), chat("U", "A")])
    for reason, result in zip(rows, refused, strict=True):
        assert isinstance(result, UnusableRow) and reason in str(result)
    assert good.sample[0].labelled.sum() == 2
