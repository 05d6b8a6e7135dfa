"""Quantised weights, small optimizers and pure bf16."""

from functools import partial

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.optimization import Adafactor

import tunewright
from tests import oracle
from tests.models.runs import STEADY, assert_follows, assert_resumes, in_steps, logged

bitsandbytes = pytest.importorskip("bitsandbytes")


def quantised(folder, adapter, **options):
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True} | options
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=BitsAndBytesConfig(**options), device_map="cpu", attn_implementation="eager"
    )
    return PeftModel.from_pretrained(model, adapter, is_trainable=True)


@pytest.mark.parametrize(
    ("family", "settings", "options", "lora"),
    [
        ("qwen2", {"quantization_bit": 4}, {}, {}),
        ("qwen2", {"quantization_bit": 8}, {"load_in_4bit": False, "load_in_8bit": True}, {}),
        (
            "gemma2",
            {"q_lora": True, "quantization_type": "fp4", "double_quantization": False},
            {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False},
            {},
        ),
        ("llama", {"quantization_bit": 4}, {}, {"use_dora": True}),
        (
            "llama",
            {"quantization_bit": 4},
            {"llm_int8_skip_modules": ["lm_head", "o_proj"]},
            {"target_modules": ["q_proj"], "modules_to_save": ["o_proj"]},
        ),
    ],
    ids=["nf4", "int8", "fp4 on the library's layers", "dora", "a layer trained whole"],
)
def test_qlora_learns_as_stock_bitsandbytes(family, settings, options, lora, recipe, model_folder, samples, tmp_path):
    folder = model_folder(family)
    adapter = oracle.write_random_adapter(folder, tmp_path / "start", **lora)
    recipe |= {"model_name_or_path": folder, "adapter_name_or_path": adapter}
    # The evaluation first: on some CPUs it spoils the stock model's later gradients.
    recipe |= {"eval_dataset": "chat", "eval_on_start": True}
    run = assert_follows(recipe, quantised(folder, adapter, **options), samples, **settings)
    assert logged(run)[0] != pytest.approx(oracle.mean_loss(oracle.load(folder, adapter), samples[:4]), rel=1e-5)


def test_earlier_adapters_are_merged_before_the_weights_are_quantised(recipe, model_folder, samples, tmp_path):
    first = oracle.write_random_adapter(model_folder(), tmp_path / "first")
    second = oracle.write_random_adapter(model_folder(), tmp_path / "second", r=2)
    oracle.load(model_folder(), first).merge_and_unload().save_pretrained(tmp_path / "merged")
    expected = quantised(tmp_path / "merged", second)
    assert_follows(recipe, expected, samples, adapter_name_or_path=f"{first},{second}", quantization_bit=4)


def test_biases_that_bitsandbytes_would_round_are_not_trained(recipe, model_folder):
    recipe |= {"model_name_or_path": model_folder("gemma2", attention_bias=True), "quantization_bit": 4}
    with pytest.raises(tunewright.RecipeError, match="lora_bias"):
        tunewright.train(recipe, lora_bias="all")


def muon(layers, others):
    matrices = [parameter for parameter in layers if parameter.ndim == 2]
    vectors = [parameter for parameter in layers if parameter.ndim == 1]
    return [
        torch.optim.Muon(matrices, 1e-2, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(vectors + others, 1e-2, eps=1e-2, weight_decay=0),
    ]


def adafactor(layers, others):
    return [Adafactor(layers + others, 1e-2, scale_parameter=False, relative_step=False)]


def adamw_8bit(layers, others):
    adamw = partial(bitsandbytes.optim.AdamW, lr=1e-2, eps=1e-2, weight_decay=0)
    return [adamw(layers, optim_bits=8), adamw(others, optim_bits=32)]


@pytest.mark.parametrize("rule", [muon, adafactor, adamw_8bit])
def test_update_rules_are_their_libraries(rule, recipe, model_folder, samples):
    expected, start = oracle.load(model_folder()), oracle.load(model_folder()).state_dict()
    optimizers = rule(list(expected.model.layers.parameters()), [expected.lm_head.weight, expected.model.norm.weight])
    for step in in_steps(samples):
        expected.zero_grad()
        oracle.mean_loss(expected, step, backward_scale=1)
        for optimizer in optimizers:
            optimizer.step()
    run = tunewright.train(recipe, optim=rule.__name__, finetuning_type="full", max_grad_norm=0, **STEADY).output_dir
    updates = [
        {name: model.state_dict()[name] - start[name] for name in start} for model in (oracle.load(run), expected)
    ]
    oracle.assert_same(*updates, tolerance=0.15 if rule is muon else 5e-3)  # Muon works in bf16


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization_bit": 4, "precision": "bf16", "lora_dropout": 0.05, "add_tokens": "<a>"},
        {"quantization_bit": 8, "precision": "fp16", "optim": "muon"},
        {"optim": "muon", "finetuning_type": "full"},
        {"optim": "adamw_8bit", "finetuning_type": "full"},
        {"optim": "adafactor", "pure_bf16": True, "precision": "bf16"},
    ],
    ids=str,
)
def test_resuming(settings, recipe):
    assert_resumes(recipe, **settings)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_pure_bf16_keeps_no_fp32_copy_and_stays_near_the_fp32_curve(method, recipe):
    recipe |= {"finetuning_type": method, "learning_rate": 3e-3}
    exact = tunewright.train(recipe, max_steps=4).output_dir
    run = assert_resumes(recipe, pure_bf16=True, precision="bf16")
    assert logged(run) == pytest.approx(logged(exact), rel=0.02)
    tensors = [tensor for file in run.glob("checkpoint-4/**/*.safetensors") for tensor in load_file(file).values()]
    assert {tensor.dtype for tensor in tensors if tensor.ndim} == {torch.bfloat16}
