"""Ids and masks against tokenizers that share no code with ours: tiktoken, SentencePiece and mistral-common."""

import json
import random

import pytest
from transformers import AutoTokenizer

from tests.data.encoding import vocabularies
from tests.data.encoding.chats import TOOLS, call, chat, encode, encoder_for, say
from tunewright.data.conversation import Conversation
from tunewright.data.encoding import decode_pieces
from tunewright.recipe import EncodingSettings, ModelSettings

pytestmark = pytest.mark.slow
WORDS = [
    "The",
    "weather",
    "isn't",
    "007",
    "3.14",
    "naïve",
    "北京今天",
    "🙂",
    "x=1;",
    "a\nb",
    "two  spaces",
    "«да»",
    "-",
]


def random_chats(count):
    generator = random.Random(0)
    for _ in range(count):
        turns = 2 * generator.randint(1, 3)
        yield [" ".join(generator.choices(WORDS, k=generator.randint(1, 12))) for _ in range(turns)]


def assert_tokens(encoder, row, pieces):
    """`pieces` are lists of ids: in turn without loss and with it."""
    [sequence] = encode(encoder, row).sample
    assert sequence.ids.tolist() == [id_ for piece in pieces for id_ in piece]
    assert sequence.labelled.tolist() == [index % 2 == 1 for index, piece in enumerate(pieces) for _ in piece]


def chatml_pieces(system, texts):
    pieces = [f"<|im_start|>system\n{system}<|im_end|>\n"]
    for question, answer in zip(texts[::2], texts[1::2], strict=True):
        pieces[-1] += f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        pieces += [f"{answer}<|im_end|>", "\n"]
    return pieces


def test_smollm2(smollm2_vocabulary):
    stock = AutoTokenizer.from_pretrained(smollm2_vocabulary)
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    own, named = encoder_for(smollm2_vocabulary), encoder_for(smollm2_vocabulary, template="smollm2")
    for texts in random_chats(50):
        row = chat(*texts)
        assert_tokens(own, row, [stock.encode(piece) for piece in chatml_pieces(system, texts)])
        assert_tokens(named, row, [stock.encode(piece) for piece in chatml_pieces(system + ".", texts)])
        assert encode(own, row).sample[0].ids.tolist() == stock.apply_chat_template(row.messages, return_dict=False)
    assert (own.stop_token_ids, own.frame_token_ids, own.notes) == ((2,), (1, 2), ())
    assert "Hugging Face.<|im_end|>" in named.notes[0]


@pytest.mark.parametrize("template", [None, "qwen"])
def test_qwen(qwen_vocabulary, template):
    tiktoken = pytest.importorskip("tiktoken")
    oracle = tiktoken.Encoding(
        "qwen",
        pat_str=vocabularies.QWEN_PATTERN,
        mergeable_ranks=vocabularies.qwen_ranks(),
        special_tokens=vocabularies.QWEN_TOKENS,
    )
    encoder = encoder_for(qwen_vocabulary, template=template)
    system = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
    for texts in random_chats(50):
        assert_tokens(encoder, chat(*texts), oracle.encode_batch(chatml_pieces(system, texts), allowed_special="all"))

    messages = [say("user", "Rain?"), call("北京", "Oslo", content="Looking."), say("tool", "dry"), say("tool", "wet")]
    system += (
        "\n\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\nYou are provided with "
        f"function signatures within <tools></tools> XML tags:\n<tools>\n{json.dumps(TOOLS[0], ensure_ascii=False)}\n"
        "</tools>\n\nFor each function call, return a json object with function name and arguments within "
        '<tool_call></tool_call> XML tags:\n<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n'
        "</tool_call>"
    )
    calls = '\n<tool_call>\n{"name": "weather", "arguments": {"city": "CITY"}}\n</tool_call>'
    calls = "Looking." + calls.replace("CITY", "北京") + calls.replace("CITY", "Oslo")
    results = "<tool_response>\ndry\n</tool_response>\n<tool_response>\nwet\n</tool_response>"
    pieces = oracle.encode_batch(chatml_pieces(system, ["Rain?", calls, results, "No."]), allowed_special="all")
    assert_tokens(encoder, Conversation([*messages, say("assistant", "No.")], TOOLS), pieces)
    assert (encoder.stop_token_ids, encoder.frame_token_ids, encoder.notes) == ((151645, 151643), (151644, 151645), ())
    assert (encoder.tokenizer.eos_token, encoder.tokenizer.pad_token) == ("<|im_end|>", "<|endoftext|>")


def mistral_common_tokens(messages, tools=None):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.protocol.instruct.validator import ValidationMode
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    file = vocabularies.package_file("mistral_common", "data/mistral_instruct_tokenizer_240323.model.v3")
    mode = ValidationMode.finetuning if messages[-1]["role"] == "assistant" else ValidationMode.test
    request = ChatCompletionRequest(messages=messages, tools=tools)
    return MistralTokenizer.from_file(str(file), mode=mode).encode_chat_completion(request).tokens


def mistral_pieces(messages, tools=None):
    """For alternating messages: what each adds to those before it."""
    whole = [mistral_common_tokens(messages[:end], tools) for end in range(1, len(messages) + 1)]
    return [tokens[len(before) :] for before, tokens in zip([[], *whole], whole, strict=False)]


@pytest.mark.parametrize("template", [None, "mistral"])
def test_mistral_chat(mistral_v3_vocabulary, template):
    encoder = encoder_for(mistral_v3_vocabulary, template=template)
    for texts in random_chats(8):
        assert_tokens(encoder, chat(*texts), mistral_pieces(chat(*texts).messages))
    # The model's own template loses the system text once the answer is there; the model is still served it.
    row = chat("Rain?", "No.", system="Be brief.")
    prompt = mistral_common_tokens(row.messages[:2])
    assert_tokens(encoder, row, [prompt, mistral_common_tokens(row.messages)[len(prompt) :]])


def test_mistral_tool_calls(mistral_v3_vocabulary):
    calling = call("北京")
    calling["tool_calls"][0]["id"] = "abcDEF123"
    result = say("tool", '{"rain": false}', tool_call_id="abcDEF123")
    messages = [say("user", "Rain?"), calling, result, say("assistant", "No.")]
    assert_tokens(encoder_for(mistral_v3_vocabulary), Conversation(messages, TOOLS), mistral_pieces(messages, TOOLS))


VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)


@pytest.fixture(scope="module")
def sentencepiece():
    file = vocabularies.package_file("mistral_common", "data/tokenizer.model.v1")
    return pytest.importorskip("sentencepiece").SentencePieceProcessor(model_file=str(file))


@pytest.mark.parametrize(
    ("template", "opening", "question"),
    [("vicuna", [VICUNA], ["USER: {} ASSISTANT:"]), ("llama2", [], [1, "[INST] {} [/INST]"])],
)
def test_formats_that_were_tokenized_piece_by_piece(mistral_v1_vocabulary, sentencepiece, template, opening, question):
    def ids(parts, text=""):
        return [id_ for p in parts for id_ in ([p] if isinstance(p, int) else sentencepiece.encode(p.format(text)))]

    encoder = encoder_for(mistral_v1_vocabulary, template=template)
    for texts in random_chats(20):
        pieces = [ids(["{}", 2] if index % 2 else question, text) for index, text in enumerate(texts)]
        assert_tokens(encoder, chat(*texts), [ids(opening) + pieces[0], *pieces[1:]])


def test_fastchat_prompt(mistral_v1_vocabulary, sentencepiece):
    encoder = encoder_for(mistral_v1_vocabulary, template="fastchat")
    for question, answer, *_ in random_chats(20):
        prompt = f"{VICUNA} USER: {question} ASSISTANT:"
        whole, start = [1, *sentencepiece.encode(f"{prompt} {answer}"), 2], 1 + len(sentencepiece.encode(prompt))
        assert_tokens(encoder, chat(question, answer), [whole[:start], whole[start:]])


def test_plain_text_gets_bos_where_the_tokenizer_adds_it(mistral_v1_vocabulary, sentencepiece):
    text = " ".join(WORDS * 3)
    encoder = encoder_for(mistral_v1_vocabulary, stage="pt", cutoff_len=16)
    assert_tokens(encoder, text, [[1], [*sentencepiece.encode(text), 2]])


@pytest.mark.parametrize("vocabulary", ["smollm2_vocabulary", "mistral_v1_vocabulary"])
def test_pieces_for_display_join_to_the_text(request, vocabulary):
    folder = request.getfixturevalue(vocabulary)
    text = "A naïve 龘𠮷🙂🙂 test,  spaced\nout"
    ids = AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=False)
    pieces = decode_pieces(ModelSettings(model_name_or_path=str(folder)), EncodingSettings(), ids)
    assert len(pieces) == len(ids)
    assert "".join(pieces) == text
    assert " test" in pieces and "🙂" in pieces
