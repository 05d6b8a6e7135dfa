"""Five jobs that failed for users of other trainers, as they wrote them, on tiny models. See docs/reports.md."""

import json
import math
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoProcessor

from tests import oracle, tiny
from tests.ascend.chip import Chip, Profile
from tests.models import original_chatglm
from tests.models.runs import logged
from tests.ranks import run_on_ranks
from tests.vision import seeing
from tunewright.devices import CpuDevice
from tunewright.recipe import read_arguments
from tunewright.workflows.train import train

LACKING = frozenset({"convolution_backward", "nll_loss_backward", torch.float64, torch.bfloat16})

QWEN2_VL_TOWER = """
    --model_name_or_path {model} --image_max_pixels 262144 --video_max_pixels 16384 --trust_remote_code true
    --stage sft --do_train true --finetuning_type full
    --freeze_vision_tower false --freeze_multi_modal_projector true --freeze_language_model true
    --deepspeed examples/deepspeed/ds_z0_config.json
    --dataset mllm_med --dataset_dir {data} --template qwen2_vl --cutoff_len 2048 --max_samples 40000
    --overwrite_cache true --preprocessing_num_workers 16 --dataloader_num_workers 8
    --output_dir {run} --logging_steps 10 --save_steps 100 --plot_loss true --overwrite_output_dir true
    --save_only_model false --per_device_train_batch_size 2 --gradient_accumulation_steps 16 --learning_rate 1.0e-5
    --num_train_epochs 1.0 --lr_scheduler_type cosine --warmup_ratio 0.1 --bf16 true --ddp_timeout 180000000
    --resume_from_checkpoint null
"""
QWEN2_OFFLOADED = """
    --cutoff_len 2048 --dataset identity,tool_identify,glaive_toolcall_zh_demo --dataset_dir {data}
    --ddp_timeout 180000000 --deepspeed {data}/ds_z3_offload_config_copy.json --do_train true --eval_steps 100
    --eval_strategy steps --finetuning_type full --flash_attn auto --fp16 true --gradient_accumulation_steps 2
    --include_num_input_tokens_seen true --learning_rate 1.0e-5 --logging_steps 1 --lr_scheduler_type cosine
    --max_grad_norm 1.0 --max_samples 100000 --model_name_or_path {model} --num_train_epochs 2.0 --optim adamw_torch
    --output_dir {run} --overwrite_output_dir true --packing false --per_device_eval_batch_size 8
    --per_device_train_batch_size 8 --plot_loss true --preprocessing_num_workers 8 --report_to none --save_steps 100
    --stage sft --template qwen --trust_remote_code true --val_size 0.03 --warmup_steps 100
"""
ZERO3_OFFLOAD = {
    **dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"], "auto"),
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "initial_scale_power": 16},
    "zero_optimization": {
        "stage": 3,
        **{f"offload_{part}": {"device": "cpu", "pin_memory": True} for part in ("optimizer", "param")},
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}
GLM4_FROM_THE_WEB_UI = """
    --stage sft --do_train True --model_name_or_path {model} --preprocessing_num_workers 16 --finetuning_type lora
    --template glm4 --flash_attn auto --dataset_dir {data} --dataset identity --cutoff_len 2048 --learning_rate 5e-05
    --num_train_epochs 3.0 --max_samples 100000 --per_device_train_batch_size 2 --gradient_accumulation_steps 8
    --lr_scheduler_type cosine --max_grad_norm 1.0 --logging_steps 5 --save_steps 100 --warmup_steps 0 --packing False
    --report_to none --output_dir {run} --bf16 True --plot_loss True --trust_remote_code True --ddp_timeout 180000000
    --include_num_input_tokens_seen True --optim adamw_torch --lora_rank 8 --lora_alpha 16 --lora_dropout 0
    --lora_target all
"""
MISTRAL_UNDER_FASTCHAT = """
    --model_name_or_path {model} --lora_r 8 --lora_alpha 16 --lora_dropout 0.05 --data_path {data}/fastchat.json
    --output_dir {run} --num_train_epochs 2 --per_device_train_batch_size 8 --per_device_eval_batch_size 2
    --gradient_accumulation_steps 1 --evaluation_strategy no --save_strategy steps --save_steps 1200
    --save_total_limit 100 --learning_rate 2e-5 --weight_decay 0. --warmup_ratio 0.03 --lr_scheduler_type cosine
    --logging_steps 1 --model_max_length 1024 --deepspeed playground/deepspeed_config_s2.json
"""
CHATGLM2_IN_2023 = """
    --stage sft --model_name_or_path {model} --do_train --dataset bbbccc --dataset_dir {data} --template chatglm2
    --finetuning_type lora --lora_target query_key_value --output_dir {run} --overwrite_cache
    --per_device_train_batch_size 4 --gradient_accumulation_steps 4 --lr_scheduler_type cosine --logging_steps 10
    --save_steps 10 --learning_rate 5e-5 --num_train_epochs 3.0 --plot_loss
"""


@contextmanager
def lacking_chip():
    """The CPU, refusing what the users' chips lack."""
    device = CpuDevice()
    device.card = replace(device.card, bf16=False)
    with Chip(Profile("lacking", 0, LACKING)):
        yield device


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    talks = [[message["content"] for message in row[1:3]] for row in tiny.conversations(64)]
    tool = {"name": "count", "description": "Counts lamps.", "parameters": {"type": "object", "properties": {}}}
    calling = {
        "human": "How many?",
        "function_call": '{"name": "count", "arguments": {}}',
        "observation": "7",
        "gpt": "7",
    }
    files = {
        "alpaca.json": [{"instruction": question, "input": "", "output": answer} for question, answer in talks],
        "fastchat.json": [
            {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]}
            for question, answer in talks[:32]
        ],
        "tools.json": [
            {"conversations": [{"from": k, "value": v} for k, v in calling.items()], "tools": json.dumps([tool])}
        ],
        "pictures.json": seeing.mixed_rows("qwen2_vl") * 6,
        "ds_z3_offload_config_copy.json": ZERO3_OFFLOAD,
        "dataset_info.json": {
            **{name: {"file_name": "alpaca.json"} for name in ("identity", "bbbccc")},
            **{name: {"file_name": "tools.json"} for name in ("tool_identify", "glaive_toolcall_zh_demo")},
            "mllm_med": {"file_name": "pictures.json"},
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    seeing.write_media(folder)
    return folder


def flags(job, model, folder, run):
    return [word.format(model=model, data=folder, run=folder / run) for word in job.split()]


def train_on_a_lacking_chip(words):
    with lacking_chip() as device:
        return train(read_arguments(words), device=device).output_dir


def assert_stock_training_fails(model):
    ids = torch.arange(9)[None]
    with lacking_chip(), pytest.raises(RuntimeError, match="NLLLossGrad does not has any binary"):
        torch.nn.functional.cross_entropy(model(ids).logits[0], ids[0]).backward()


def changed(before, after):
    return {name for name, weight in after.state_dict().items() if not torch.equal(weight, before.state_dict()[name])}


def trained_modules(run):
    tensors = load_file(run / "adapter_model.safetensors")
    return {name.split(".")[-3] for name, tensor in tensors.items() if "lora_B" in name and tensor.any()}


@pytest.fixture(scope="module")
def on_two_ranks(folder, model_folder):
    """One launch for the three jobs that ran on several cards."""
    glm, tokenizer = folder / "glm-4-9b-chat-hf", tiny.tokenizer()
    tokenizer.add_tokens(["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>"], special_tokens=True)
    tiny.model("glm").bfloat16().save_pretrained(glm)
    tokenizer.save_pretrained(glm)
    jobs = [
        flags(QWEN2_OFFLOADED, model_folder("qwen2"), folder, "qwen2"),
        (flags(GLM4_FROM_THE_WEB_UI, glm, folder, "glm4"), "tests.test_reports:lacking_chip"),
        flags(MISTRAL_UNDER_FASTCHAT, model_folder("mistral"), folder, "mistral"),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        run_on_ranks(jobs, folder)
    return folder


def test_1_qwen2_vl_trains_its_tower_where_convolutions_have_no_backward(folder):
    model = seeing.write_model("qwen2_vl", folder / "Qwen2-VL-7B-Instruct")
    stock = seeing.load(model)
    inputs = seeing.stock_inputs(AutoProcessor.from_pretrained(model), seeing.mixed_rows("qwen2_vl")[0], folder, True)
    with lacking_chip(), pytest.raises(RuntimeError, match="Conv3DBackpropFilter"):
        stock(**inputs).logits.sum().backward()

    run = train_on_a_lacking_chip(flags(QWEN2_VL_TOWER, model, folder, "qwen2_vl"))
    tower = {name for name in stock.state_dict() if ".visual." in name and "merger" not in name}
    assert "model.visual.patch_embed.proj.weight" in tower
    assert changed(stock, seeing.load(run)) == tower


@pytest.mark.slow
@pytest.mark.xdist_group("reports")
def test_2_qwen2_is_fully_tuned_under_zero3_with_offload(on_two_ranks, model_folder):
    run, stock = on_two_ranks / "qwen2", oracle.load(model_folder("qwen2"))
    assert len(logged(run)) == 4  # two epochs of 64 rows, at 32 a step
    assert math.isfinite(json.loads((run / "all_results.json").read_text())["eval_loss"])
    assert {name for name in stock.state_dict() if name.endswith("proj.weight")} <= changed(stock, oracle.load(run))


@pytest.mark.slow
@pytest.mark.xdist_group("reports")
def test_3_glm4_takes_the_web_uis_defaults_without_bf16_or_a_loss_operator(on_two_ranks):
    run, stock = on_two_ranks / "glm4", oracle.load(on_two_ranks / "glm-4-9b-chat-hf")
    assert_stock_training_fails(stock)
    assert (run / "checkpoint-6").is_dir()  # three epochs of 64 rows, at 32 a step
    assert trained_modules(run) == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_up_proj", "down_proj"}
    PeftModel.from_pretrained(stock, run)


@pytest.mark.slow
@pytest.mark.xdist_group("reports")
def test_4_mistral_takes_fastchats_flags_under_zero2_with_offload(on_two_ranks, model_folder):
    run = on_two_ranks / "mistral"
    assert len(logged(run)) == 4  # two epochs of 32 rows, at 16 a step
    assert trained_modules(run) == {"q_proj", "v_proj"}
    assert oracle.load(model_folder("mistral"), run).peft_config["default"].lora_dropout == 0.05


def test_5_chatglm2_takes_the_flags_of_2023_without_its_own_code(folder):
    assert_stock_training_fails(original_chatglm.Original())

    model = original_chatglm.write_checkpoint(folder / "chatglm2-6b")
    run = train_on_a_lacking_chip(flags(CHATGLM2_IN_2023, model, folder, "chatglm2"))
    assert {path.name for path in run.glob("checkpoint-*")} == {"checkpoint-10", "checkpoint-12"}
    assert trained_modules(run) == {"q_proj", "k_proj", "v_proj"}
    assert (run / "training_loss.png").is_file()
