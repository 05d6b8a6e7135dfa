"""Checkpoints in ChatGLM's own layout, against that layout's arithmetic and the libraries of its tokenizers."""

import json
import random
import shutil

import pytest
import tiktoken
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer

import tunewright
from tests import oracle, tiny
from tests.models.original_chatglm import CORPUS, Original, tiktoken_ranks, write_checkpoint
from tests.models.runs import assert_follows, assert_resumes, assert_same_loss
from tunewright.data.encoding import load_tokenizer
from tunewright.models.weights.loading import load_config, pretrained_model
from tunewright.recipe import ModelSettings

GMASK, SOP, USER, ASSISTANT = 401, 403, 406, 407  # after the 400 pieces
ALL = ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {generation: write_checkpoint(tmp_path_factory.mktemp("glm"), generation) for generation in (2, 3, 4)}


@pytest.fixture
def questions():
    return [row[1:3] for row in tiny.conversations(12)]


@pytest.fixture
def recipe(recipe, checkpoints, questions, tmp_path):
    tiny.write_sharegpt(tmp_path / "data", questions)
    return recipe | {"model_name_or_path": str(checkpoints[2]), "trust_remote_code": True}


@pytest.fixture
def samples(checkpoints, questions):
    """As ChatGLM2's own fine-tuning builds them: the prompt and the answer are tokenized apart."""
    encode, rows = pieces(checkpoints[2]).encode, []
    for question, answer in questions:
        prompt = [GMASK, SOP, *encode(f"[Round 1]\n\n问：{question['content']}\n\n答：")]
        target = [*encode(answer["content"]), 2]
        rows.append((prompt + target, [-100] * len(prompt) + target))
    return rows


def pieces(folder):
    return SentencePieceProcessor(str(folder / "tokenizer.model"))


def settings(folder):
    return ModelSettings(model_name_or_path=str(folder))


def native(folder):
    return pretrained_model(folder, load_config(settings(folder)), torch.float32)


def texts():
    chance, parts = random.Random(0), [*tiny.WORDS, " ", " ", "   ", "\n", "sop", "people", "🙂", "1234", "'s", "问："]
    return CORPUS[-2:] + ["".join(chance.choices(parts, k=chance.randint(1, 12))) for _ in range(300)]


@pytest.mark.parametrize(
    ("generation", "ratio", "rope"),
    [(2, 1, {}), (2, 16, {"position_divisor": 16}), (3, 50, {"base": 5e5}), (4, 500, {"base": 5e6})],
)
def test_logits_are_those_of_the_original_layout(generation, ratio, rope, tmp_path):
    model = native(write_checkpoint(tmp_path, generation, rope_ratio=ratio))
    ids = torch.randint(400, (1, 90), generator=torch.Generator().manual_seed(0))
    assert type(model).__name__ == "GlmForCausalLM"
    assert oracle.error(model(ids).logits, Original(**rope)(ids).logits) < 1e-5


@pytest.mark.parametrize("generation", [2, 3])
def test_tokens_are_those_of_sentencepiece(generation, checkpoints, tmp_path):
    load_tokenizer(settings(checkpoints[generation])).save_pretrained(tmp_path)
    saved, expected = AutoTokenizer.from_pretrained(tmp_path), pieces(checkpoints[generation])
    for text in texts():
        assert saved.encode(text) == [GMASK, SOP, *expected.encode(text)]
        assert saved.decode(expected.encode(text)) == text
    assert (len(saved), saved.eos_token_id, saved.pad_token_id) == (405 if generation == 2 else 409, 2, 0)


def test_chatglm3_writes_each_role_newline_and_text_apart(checkpoints):
    encode = pieces(checkpoints[3]).encode
    ids = load_tokenizer(settings(checkpoints[3])).apply_chat_template(
        [{"role": "user", "content": "red oak"}], add_generation_prompt=True, return_dict=False
    )
    assert ids == [GMASK, SOP, USER, *encode("\n"), *encode("red oak"), ASSISTANT]


def test_glm4s_tokens_are_those_of_tiktoken(checkpoints):
    from tiktoken_ext import openai_public

    ranks, tokenizer = tiktoken_ranks(), load_tokenizer(settings(checkpoints[4]))
    with pytest.MonkeyPatch.context() as patch:  # GLM-4 splits words as this encoding does
        patch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: ranks)
        expected = tiktoken.Encoding(**openai_public.cl100k_base() | {"special_tokens": {}})
    for text in texts():
        assert tokenizer.encode(f"<|user|>{text}.") == [len(ranks) + n for n in (2, 4, 7)] + expected.encode(f"{text}.")


def their_adapter(folder, targets, **options):
    """What LLaMA-Factory leaves after training the original class."""
    model = get_peft_model(Original(), LoraConfig(r=4, lora_alpha=12, target_modules=targets, **options))
    for parameter in oracle.trainable(model).values():
        parameter.data += 0.03 * torch.randn_like(parameter)
    model.save_pretrained(folder, safe_serialization=bool(options))
    return model


@pytest.mark.parametrize(
    ("targets", "options"), [(ALL[:1], {}), (ALL, {"use_dora": True, "modules_to_save": ["output_layer"]})]
)
def test_an_adapter_of_the_original_class_goes_on_learning(targets, options, recipe, checkpoints, samples, tmp_path):
    expected = their_adapter(tmp_path / "theirs", targets, **options)
    run = assert_follows(recipe, expected, samples, adapter_name_or_path=tmp_path / "theirs")
    assert_same_loss(PeftModel.from_pretrained(native(checkpoints[2]), run), expected, samples)
    # What we saved has three adapters, and they are tied again.
    assert_follows(recipe, expected, samples, adapter_name_or_path=run, output_dir=tmp_path / "again")


@pytest.mark.parametrize("target", ["query_key_value", "all"])
def test_a_new_adapter_is_one_over_the_joined_projection(target, recipe):
    expected = get_peft_model(Original(), LoraConfig(r=8, target_modules=ALL if target == "all" else [target]))
    plan = tunewright.plan(recipe, lora_target=target).as_dict()
    assert (plan["trainable_parameters"], plan["route"]) == (expected.get_nb_trainable_parameters()[0], "fused")
    run = assert_resumes(recipe, lora_target=target, lora_dropout=0.1)
    saved = load_file(run / "adapter_model.safetensors")
    query, key, value = (saved[f"base_model.model.model.layers.1.self_attn.{x}_proj.lora_A.weight"] for x in "qkv")
    assert torch.equal(query, key)
    assert torch.equal(query, value)
    assert "query_key_value" not in json.loads((run / "adapter_config.json").read_text())["target_modules"]


def test_full_tuning_leaves_a_model_that_stock_transformers_loads(recipe, samples):
    run = assert_follows(recipe, expected := Original(), samples, finetuning_type="full")
    assert_same_loss(oracle.load(run), expected, samples)


@pytest.mark.parametrize(("generation", "template"), [(3, "chatglm3"), (4, "glm4")])
def test_later_generations_learn_and_can_be_quantised(generation, template, recipe, checkpoints):
    recipe |= {"model_name_or_path": str(checkpoints[generation]), "template": template, "quantization_bit": 4}
    result = tunewright.train(recipe, lora_target="query_key_value,dense", eval_dataset="chat", do_eval=True)
    assert result.metrics["eval_loss"] < result.metrics["train_loss"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_bit": 4}, "sets quantization_bit"),
        ({"rmsnorm": False}, "sets rmsnorm"),
        ({"num_layers": 3}, "missing"),
    ],
)
def test_variants_that_the_native_class_would_get_wrong_are_refused(changes, message, recipe, tmp_path):
    with pytest.raises(tunewright.RecipeError, match=message):
        tunewright.train(recipe, model_name_or_path=write_checkpoint(tmp_path / "odd", **changes))


def test_a_shard_that_was_cut_short_is_named_as_such(recipe, checkpoints, tmp_path):
    shard = shutil.copytree(checkpoints[2], tmp_path / "cut") / "pytorch_model-00002-of-00002.bin"
    shard.write_bytes(shard.read_bytes()[:-2000])
    with pytest.raises(tunewright.RecipeError, match="cannot be read"):
        tunewright.train(recipe, model_name_or_path=shard.parent)
