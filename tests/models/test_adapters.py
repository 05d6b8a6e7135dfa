"""Kinds of adapter, new tokens and stretched positions, each against stock PEFT in a plain loop."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunewright
from tests import oracle, tiny
from tests.models.runs import STEADY, assert_follows, assert_resumes, assert_same_loss, in_steps, logged
from tunewright.models.tuning.adapters import merged

NEW = ["<a>", "<b>", "<c>", "<d>", "<e>", "<f>", "<g>"]  # five fit the tiny model's spare rows


def adapted(model, **options):
    torch.manual_seed(42)
    return get_peft_model(model, LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | options))


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"use_dora": True}, {"use_dora": True}),
        ({"use_rslora": True}, {"use_rslora": True}),
        ({"pissa_init": True, "pissa_iter": -1}, {"init_lora_weights": "pissa"}),
        (
            {"pissa_init": True, "pissa_iter": -1, "use_rslora": True, "use_dora": True},
            {"init_lora_weights": "pissa", "use_rslora": True, "use_dora": True},
        ),
        ({"additional_target": "lm_head,norm"}, {"modules_to_save": ["lm_head", "norm"]}),
    ],
    ids=["dora", "rslora", "pissa", "all three", "additional_target"],
)
def test_variants_learn_as_in_peft_and_load_on_the_untouched_base(settings, options, recipe, model_folder, samples):
    folder = model_folder("qwen2")
    expected = adapted(oracle.load(folder), **options)
    run = assert_follows(recipe, expected, samples, model_name_or_path=folder, **settings)
    assert_same_loss(oracle.load(folder, run), expected, samples)


def test_the_fast_svd_starts_near_the_exact_one(recipe, tmp_path):
    recipe |= {"pissa_init": True, "max_steps": 1}
    runs = [tunewright.train(recipe, pissa_iter=count, output_dir=tmp_path / str(count)) for count in (-1, 64, 0)]
    exact, near, far = (logged(run.output_dir, "grad_norm")[0] for run in runs)
    assert abs(near - exact) < 0.1 * abs(far - exact)


def test_lora_plus_has_the_rates_of_pefts_optimizer(recipe, model_folder, samples):
    expected = adapted(oracle.load(model_folder()), use_dora=True)
    optimizer = create_loraplus_optimizer(
        expected, torch.optim.AdamW, lr=1e-2, loraplus_lr_ratio=4, eps=1e-2, weight_decay=0
    )
    for step in in_steps(samples):
        oracle.mean_loss(expected, step, backward_scale=1)
        optimizer.step()
        optimizer.zero_grad()
    run = tunewright.train(recipe, loraplus_lr_ratio=4, use_dora=True, max_grad_norm=0, **STEADY).output_dir
    assert_same_loss(oracle.load(model_folder(), run), expected, samples)


@pytest.mark.parametrize(
    "settings",
    [
        {"pissa_init": True, "precision": "bf16"},
        {"use_dora": True, "lora_dropout": 0.1, "additional_target": "lm_head"},
        {"add_special_tokens": NEW},
        {"add_special_tokens": NEW, "finetuning_type": "full"},
    ],
    ids=["pissa", "dora", "new tokens", "new tokens, full"],
)
def test_resuming(settings, recipe):
    assert_resumes(recipe, **settings)


def test_a_pissa_adapter_that_was_never_converted_goes_on_learning(recipe, model_folder, samples, tmp_path):
    expected = adapted(oracle.load(model_folder()), init_lora_weights="pissa")
    oracle.train(expected, [samples[:2]], [1e-2])
    expected.save_pretrained(tmp_path / "theirs")
    run = assert_follows(recipe, expected, samples, adapter_name_or_path=tmp_path / "theirs")
    assert_same_loss(oracle.load(model_folder(), run), expected, samples)


@pytest.mark.parametrize("create_new_adapter", [False, True])
def test_earlier_adapters_are_merged(create_new_adapter, recipe, model_folder, samples, tmp_path):
    first = oracle.write_random_adapter(model_folder(), tmp_path / "first", use_dora=True)
    second = oracle.write_random_adapter(model_folder(), tmp_path / "second", r=2, target_modules=["v_proj"])
    expected = oracle.load(model_folder(), first).merge_and_unload()
    expected = PeftModel.from_pretrained(expected, second, is_trainable=True)
    if create_new_adapter:
        expected = adapted(expected.merge_and_unload())
    stack = {"adapter_name_or_path": f"{first},{second}", "create_new_adapter": create_new_adapter}
    assert_follows(recipe, expected, samples, **stack)


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head", "embed_tokens,lm_head"])
def test_tied_embeddings_that_are_trained_stay_one_matrix(target, recipe, model_folder, samples):
    expected = adapted(oracle.load(model_folder()))
    expected.get_input_embeddings().requires_grad_(True)
    run = assert_follows(recipe, expected, samples, additional_target=target)
    assert_same_loss(oracle.load(model_folder(), run), expected, samples)
    whole = merged(oracle.load(model_folder()), run)
    assert whole.lm_head.weight is whole.get_input_embeddings().weight
    assert_same_loss(whole, expected, samples)


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize("options", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens", "q_proj"]}])
def test_merging_an_adapter_that_split_the_tie_unties_the_model(options, model_folder, samples, tmp_path):
    expected = adapted(oracle.load(model_folder()), **options)
    oracle.train(expected, [samples[:2]] * 2, [5e-2] * 2)
    expected.save_pretrained(tmp_path / "adapter")
    merged(oracle.load(model_folder()), tmp_path / "adapter").save_pretrained(tmp_path / "whole")
    assert_same_loss(oracle.load(tmp_path / "whole"), expected, samples)


@pytest.fixture
def tagged(conversations, tmp_path):
    """Conversations whose questions and answers hold new tokens."""
    rows = [
        [message | {"content": message["content"] + NEW[(index + turn) % len(NEW)]} for turn, message in enumerate(row)]
        for index, row in enumerate(conversations)
    ]
    tiny.write_sharegpt(tmp_path / "data", rows)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(NEW)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    return oracle.encode(tmp_path / "tokenizer", rows)


def grown(folder):
    model = oracle.load(folder)
    model.resize_token_embeddings(266, mean_resizing=False)
    for layer in model.get_input_embeddings(), model.lm_head:
        layer.weight.data[264:] = layer.weight[:264].mean(0)
    return model


@pytest.mark.parametrize("family", ["llama", "qwen2"])  # with a tied head, and without
def test_only_the_rows_of_new_tokens_are_trained(family, recipe, model_folder, tagged, tmp_path):
    folder = model_folder(family)
    expected = adapted(grown(folder))
    for weight in {expected.get_input_embeddings().weight, expected.get_output_embeddings().weight}:
        weight.requires_grad_(True).register_hook(lambda grad: grad * (torch.arange(266) >= 259)[:, None])
    recipe |= {"model_name_or_path": folder, "add_tokens": NEW[:3], "add_special_tokens": NEW[3:]}
    run = assert_follows(recipe, expected, tagged)

    tokenizer, served = AutoTokenizer.from_pretrained(run), oracle.load(folder)
    assert tokenizer.decode(tokenizer.encode("x<a><g>"), skip_special_tokens=True) == "x<a>"
    served.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    assert_same_loss(PeftModel.from_pretrained(served, run), expected, tagged)
    assert_same_loss(merged(oracle.load(folder), run), expected, tagged)
    assert_follows(recipe, expected, tagged, adapter_name_or_path=run, output_dir=tmp_path / "more")
    recipe |= {"adapter_name_or_path": run, "output_dir": tmp_path / "other"}
    with pytest.raises(tunewright.RecipeError, match="trained with new tokens: <d>"):
        tunewright.train(recipe, add_special_tokens=None)
    with pytest.raises(tunewright.RecipeError, match="create_new_adapter"):
        tunewright.train(recipe, add_special_tokens=[*NEW[3:], "<h>"])


def test_full_tuning_saves_the_grown_model(recipe, model_folder, tagged):
    run = assert_follows(recipe, expected := grown(model_folder()), tagged, finetuning_type="full", add_tokens=NEW)
    assert_same_loss(oracle.load(run), expected, tagged)
    with pytest.raises(tunewright.RecipeError, match="freeze_extra_modules"):
        tunewright.train(recipe, finetuning_type="freeze", add_tokens=NEW, overwrite_output_dir=True)


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("linear", {}),
        ("dynamic", {}),
        ("yarn", {"original_max_position_embeddings": 64}),
        ("llama3", {"original_max_position_embeddings": 64, "low_freq_factor": 1.0, "high_freq_factor": 4.0}),
    ],
)
def test_rope_scaling_reaches_cutoff_len_and_stays_with_the_adapter(
    kind, extra, recipe, model_folder, samples, tmp_path
):
    folder = model_folder(max_position_embeddings=64)
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 5.0, **extra}
    positions = 64 if kind == "dynamic" else 320
    model = AutoModelForCausalLM.from_pretrained(folder, rope_parameters=rope, max_position_embeddings=positions)

    @model.model.register_forward_pre_hook
    def forget_the_longest_sample(decoder, _):
        decoder.rotary_emb = type(decoder.rotary_emb)(model.config)

    recipe |= {"model_name_or_path": folder, "cutoff_len": 300}
    run = assert_follows(recipe, expected := adapted(model), samples, rope_scaling=kind)
    more = tunewright.train(recipe, adapter_name_or_path=run, output_dir=tmp_path / "more", max_steps=1, **STEADY)
    assert logged(more.output_dir) == pytest.approx([oracle.mean_loss(expected, samples[:4])], rel=1e-5)


@pytest.mark.filterwarnings("ignore:.*tied layer")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pissa_init": True, "lora_target": "embed_tokens"}, "linear layers only"),
        ({"pissa_init": True, "quantization_bit": 4}, "pissa_init"),
        ({"lora_target": "q_proj", "additional_target": "self_attn"}, "frozen or trained whole"),
    ],
)
def test_combinations_that_cannot_work_are_refused(settings, message, recipe):
    with pytest.raises(tunewright.RecipeError, match=message):
        tunewright.train(recipe, **settings)


def test_a_models_own_code_runs_only_if_it_is_trusted_and_needed(recipe, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, mark = shutil.copytree(model_folder(), tmp_path / "own"), tmp_path / "ran"
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(mark)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(config))
    recipe |= {"model_name_or_path": folder, "trust_remote_code": True}
    native = tunewright.train(recipe).output_dir

    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(tunewright.RecipeError, match="trust_remote_code"):
        tunewright.train(recipe, trust_remote_code=False)
    assert not mark.exists()
    remote = tunewright.train(recipe, output_dir=tmp_path / "remote").output_dir
    assert mark.exists()
    oracle.assert_same(*(load_file(run / "adapter_model.safetensors") for run in (remote, native)), tolerance=1e-2)
