"""Each named template's text and mask, written out. The texts are those that LLaMA-Factory trains on."""

import json
from datetime import date

import pytest
from transformers import AutoTokenizer

from tests.data.encoding import vocabularies
from tests.data.encoding.chats import TOOL_CHAT, TOOLS, WEATHER, call, chat, encode, encoder_for, learned, marked, say
from tunewright.data.conversation import Conversation
from tunewright.data.encoding.catalog import NAMED_TEMPLATES

CHATML = (
    "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n«A<|im_end|>»\n"
    "<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n«B<|im_end|>»\n"
)
GLM = "[gMASK]<sop><|system|>\nS<|user|>\nU<|assistant|>«\nA<|user|>»\nV<|assistant|>«\nB<|user|>»"
LLAMA3 = "<|start_header_id|>{}<|end_header_id|>\n\n".format
TEXTS = {
    **dict.fromkeys(["qwen", "qwen2_vl", "qwen3_nothink", "chatml", "smollm2"], (CHATML,)),
    **dict.fromkeys(["glm4", "chatglm3"], (GLM,)),
    "qwen3": (CHATML.replace("«", "«<think>\n\n</think>\n\n"),),
    "chatglm2": (
        "[gMASK]<sop>S[Round 0]\n\n问：U\n\n答：«A</s>»",
        "[gMASK]<sop>S[Round 0]\n\n问：U\n\n答：A[Round 1]\n\n问：V\n\n答：«B</s>»",
    ),
    "mistral": ("<s>[INST] S\n\nU[/INST]« A</s>»[INST] V[/INST]« B</s>»",),
    "llama2": ("<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST]«A</s>»<s>[INST] V [/INST]«B</s>»",),
    "llama3": (
        f"<s>{LLAMA3('system')}S<|eot_id|>{LLAMA3('user')}U<|eot_id|>{LLAMA3('assistant')}«A<|eot_id|>»"
        f"{LLAMA3('user')}V<|eot_id|>{LLAMA3('assistant')}«B<|eot_id|>»",
    ),
    "vicuna": ("SUSER: U ASSISTANT:«A</s>»USER: V ASSISTANT:«B</s>»",),
    "fastchat": ("S USER: U ASSISTANT:« A</s>»USER: V ASSISTANT:« B</s>»",),
    "alpaca": ("S### Instruction:\nU\n\n### Response:\n«A</s>»\n\n### Instruction:\nV\n\n### Response:\n«B</s>»\n\n",),
    "default": ("System: S</s>\nHuman: U</s>\nAssistant:«A</s>»\nHuman: V</s>\nAssistant:«B</s>»\n",),
    "gemma": (
        "<s><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\n«A<end_of_turn>»\n"
        "<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n«B<end_of_turn>»\n",
    ),
    "deepseek3": ("<s>S<｜User｜>U<｜Assistant｜>«A</s>»<｜User｜>V<｜Assistant｜>«B</s>»",),
}


@pytest.mark.parametrize("name", NAMED_TEMPLATES)
def test_text_and_mask(bare, name):
    assert tuple(marked(encoder_for(bare, template=name), chat("U", "A", "V", "B", system="S"))) == TEXTS[name]


@pytest.mark.parametrize("name", NAMED_TEMPLATES)
def test_mask_history_leaves_loss_on_the_last_answer_alone(bare, name):
    [text] = marked(encoder_for(bare, template=name, mask_history=True), chat("U", "A", "V", "B"))
    assert text.count("«") == 1
    assert text.endswith("«" + TEXTS[name][-1].rpartition("«")[2])


@pytest.mark.parametrize("name", NAMED_TEMPLATES)
def test_the_saved_tokenizer_gives_the_trained_tokens(bare, tmp_path, name):
    system = 'It\'s {{ 7 * 7 }} "%}" \\n\r\n北京 {% raw %}'
    encoder = encoder_for(bare, template=name, default_system=system, enable_thinking=False)
    encoder.tokenizer.save_pretrained(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    for row in (chat("U", "A", "V", "<think>\nhm\n</think>\n\nB"), TOOL_CHAT):
        trained = encode(encoder, row).sample[-1]
        served = saved.apply_chat_template(row.messages, row.tools, return_dict=False)
        taught_stop = [encoder.stop_token_ids[0]] * ("glm" in name)
        assert trained.ids.tolist() == served + taught_stop
        assert system in saved.decode(served)
        prompt = saved.apply_chat_template(row.messages[:-1], row.tools, add_generation_prompt=True, return_dict=False)
        assert trained.ids[: len(prompt)].tolist() == prompt
        assert trained.labelled[len(prompt)] and not trained.labelled[len(prompt) - 1]
        assert trained.ids[trained.labelled][-1] == encoder.stop_token_ids[0]
    assert saved.eos_token_id == encoder.stop_token_ids[0] or "glm" in name
    assert saved.pad_token == "</s>"


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("qwen", "<|im_start|>system\nYou are Qwen, created by Alibaba Cloud. You are a helpful assistant.<|im_end|>"),
        ("qwen2_vl", "<|im_start|>system\nYou are a helpful assistant.<|im_end|>"),
        ("qwen3", "<|im_start|>user\n"),
        ("smollm2", "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face.<|im"),
        ("alpaca", "Below is an instruction that describes a task. Write a response that appropriately completes the"),
    ],
)
def test_default_system_text(bare, name, opening):
    assert marked(encoder_for(bare, template=name), chat("U", "A"))[0].startswith(opening)
    assert marked(encoder_for(bare, template=name, default_system=""), chat("U", "A"))[0].startswith(
        ("<|im_start|>user\nU", "### Instruction:\nU")
    )


@pytest.mark.parametrize("name", NAMED_TEMPLATES)
def test_the_system_text_survives_an_opening_greeting(bare, name):
    row = Conversation([say("system", "Be brief."), say("assistant", "Hello."), *chat("U", "A").messages])
    [text] = marked(encoder_for(bare, template=name), row)
    assert text.count("Be brief.") == text.count("«") == 1


WRAPPED = json.dumps(TOOLS[0], ensure_ascii=False)
TOOL_TEXTS = {
    "qwen3_nothink": (
        "<|im_start|>system\n\n\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
        f"You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n{WRAPPED}\n</tools>\n\n"
        "For each function call, return a json object with function name and arguments within <tool_call></tool_call> "
        'XML tags:\n<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\nRain?<|im_end|>\n<|im_start|>assistant\n"
        '«<tool_call>\n{"name": "weather", "arguments": {"city": "北京"}}\n</tool_call><|im_end|>»\n'
        "<|im_start|>user\n<tool_response>\ndry\n</tool_response><|im_end|>\n<|im_start|>assistant\n«No.<|im_end|>»\n"
    ),
    "glm4": (
        "[gMASK]<sop><|system|>\n你是一个名为 ChatGLM 的人工智能助手。"
        "你是基于智谱 AI 公司训练的语言模型 GLM-4 模型开发的，"
        "你的任务是针对用户的问题和要求提供适当的答复和支持。\n\n# 可用工具\n\n## weather\n\n"
        f"{json.dumps(WEATHER, ensure_ascii=False, indent=4)}\n在调用上述函数时，请使用 Json 格式表示调用的参数。"
        '<|user|>\nRain?<|assistant|>«weather\n{"city": "北京"}<|observation|>»\ndry<|assistant|>«\nNo.<|user|>»'
    ),
    "llama3": (
        f"<s>{LLAMA3('system')}Cutting Knowledge Date: December 2023\nToday Date: TODAY\n\nYou have access to the "
        "following functions. To call a function, please respond with JSON for a function call. Respond in the format "
        '{"name": function name, "parameters": dictionary of argument name and its value}. Do not use variables.\n\n'
        f"{json.dumps(TOOLS[0], ensure_ascii=False, indent=4)}\n\n<|eot_id|>{LLAMA3('user')}Rain?<|eot_id|>"
        f'{LLAMA3("assistant")}«{{"name": "weather", "parameters": {{"city": "北京"}}}}<|eot_id|>»'
        f"{LLAMA3('ipython')}dry<|eot_id|>{LLAMA3('assistant')}«No.<|eot_id|>»"
    ),
    "mistral": (
        f"<s>[INST] [AVAILABLE_TOOLS] [{WRAPPED}][/AVAILABLE_TOOLS]\n\nRain?[/INST]"
        '«[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "北京"}}]</s>»'
        '[TOOL_RESULTS] {"content": dry}[/TOOL_RESULTS]« No.</s>»'
    ),
    "default": (
        "System: You have access to the following tools:\n> Tool Name: weather\nTool Description: Today's weather.\n"
        "Tool Args:\n  - city (string, required): A city, such as 北京.\n"
        "  - unit (string): The scale., should be one of [C, F]\n"
        "  - hours (array): When., where each item should be integer\n\n"
        "Use the following format if using a tool:\n```\nAction: tool name (one of [weather])\n"
        "Action Input: the input to the tool, in a JSON format representing the kwargs "
        '(e.g. ```{"input": "hello world", "num_beams": 5}```)\n```\n</s>\nHuman: Rain?</s>\n'
        'Assistant:«Action: weather\nAction Input: {"city": "北京"}</s>»\nHuman: dry</s>\nAssistant:«No.</s>»\n'
    ),
}


@pytest.mark.parametrize("name", TOOL_TEXTS)
def test_tool_syntax(bare, name):
    days = [date.today()]
    [text] = marked(encoder_for(bare, template=name), TOOL_CHAT)
    assert text in [TOOL_TEXTS[name].replace("TODAY", f"{day:%d %b %Y}") for day in [*days, date.today()]]


@pytest.mark.parametrize("name", NAMED_TEMPLATES)
def test_text_beside_parallel_calls_and_several_results_are_all_kept(bare, name):
    messages = [say("user", "U"), call("Oslo", "Lima", content="Looking."), say("tool", "dry"), say("tool", "wet")]
    tools = [*TOOLS, {"type": "function", "function": {"name": "now"}}]
    row = Conversation([*messages, say("assistant", "Both.")], tools)
    encoder = encoder_for(bare, template=name)
    calls, answer = learned(encoder, row)
    assert calls.index("Looking.") < calls.index("Oslo") < calls.index("Lima")
    assert "Both." in answer and not any(result in calls + answer for result in ("dry", "wet"))
    text = marked(encoder, row)[-1]
    assert text.index("Lima") < text.index("dry") < text.index("wet") < text.index("Both.")


EMPTY, THOUGHT = "<think>\n\n</think>\n\n", "<think>\nhm\n</think>\n\n"


@pytest.mark.parametrize(
    ("settings", "first", "second"),
    [
        ({}, f"«{THOUGHT}A", f"«{EMPTY}B"),
        ({"enable_thinking": False}, f"{EMPTY}«A", f"{EMPTY}«B"),
        ({"enable_thinking": None}, f"«{THOUGHT}A", f"{EMPTY}«B"),
        ({"mask_history": True}, "A", f"«{EMPTY}B"),
        ({"mask_history": True, "preserve_thinking": True}, f"{THOUGHT}A", f"«{EMPTY}B"),
    ],
)
@pytest.mark.parametrize("answer", [say("assistant", THOUGHT + "A"), say("assistant", "A", reasoning_content="hm")])
def test_qwen3_reasoning(bare, settings, first, second, answer):
    row = Conversation([say("user", "U"), answer, say("user", "V"), say("assistant", "B")])
    [text] = marked(encoder_for(bare, template="qwen3", **settings), row)
    assert [piece.partition("<|im_end|>")[0] for piece in text.split("assistant\n")[1:]] == [first, second]


def test_chatglm_sop_keeps_its_id_and_is_not_found_inside_words(tmp_path):
    tokens = ["</s>", "[gMASK]", "sop", "eop"]
    ids = [vocabularies.small_backend(tokens).token_to_id(token) for token in tokens]
    encoder = encoder_for(vocabularies.small(tmp_path / "glm", tokens=tokens, bos_token=None), template="chatglm2")
    row = chat("philosophy", "people")
    [trained] = encode(encoder, row).sample
    assert trained.ids[:2].tolist() == ids[1:3]
    assert not set(trained.ids[2:]) & set(ids[1:])
    encoder.tokenizer.save_pretrained(tmp_path / "saved")
    served = AutoTokenizer.from_pretrained(tmp_path / "saved").apply_chat_template(row.messages, return_dict=False)
    assert [*served, ids[0]] == trained.ids.tolist()


def test_a_missing_end_token_is_replaced_by_eos(tmp_path):
    encoder = encoder_for(vocabularies.small(tmp_path, tokens=["<s>", "</s>"]), template="chatml")
    assert learned(encoder, chat("U", "A", "V", "B")) == ["A</s>", "B</s>"]
    assert "no <|im_end|> token" in encoder.notes[0]


def test_qwen2_vl_can_still_be_served_pictures(bare):
    question = say("user", [{"type": "image"}, {"type": "text", "text": "U"}])
    text = encoder_for(bare, template="qwen2_vl").tokenizer.apply_chat_template([question], tokenize=False)
    assert text.endswith("user\n<|vision_start|><|image_pad|><|vision_end|>U<|im_end|>\n")
