"""The five jobs in examples/reports/, on tiny models and under what stopped them elsewhere. See docs/reports.md."""

import json
import math
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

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
from tunewright.recipe.documents import read_document
from tunewright.workflows.train import train

ROOT = Path(__file__).parents[1]
LACKING = frozenset({"convolution_backward", "nll_loss_backward", torch.float64, torch.bfloat16})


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


def flags(number, model, folder, **data):
    """That job as a command line, which is how most of them were written, with enough rows for several steps."""
    [file] = (ROOT / "examples" / "reports").glob(f"{number}-*.yaml")
    values = read_document(file)[0] | {"model_name_or_path": model, "output_dir": folder / f"job-{number}", **data}
    if "dataset" in values:
        values["dataset_dir"] = folder
    words = []
    for key, value in values.items():
        if value is not None:
            words += [f"--{key}"] if value is True else [f"--{key}", str(value)]
    return words


def write_glm4(folder):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>"], special_tokens=True)
    tiny.model("glm").bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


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
    glm = write_glm4(folder / "glm-4-9b-chat-hf")
    jobs = [
        flags(2, model_folder("qwen2"), folder, dataset="identity,tool_identify,glaive_toolcall_zh_demo"),
        (flags(3, glm, folder, dataset="identity"), "tests.test_reports:lacking_chip"),
        flags(4, model_folder("mistral"), folder, data_path=folder / "fastchat.json"),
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

    run = train_on_a_lacking_chip(flags(1, model, folder, dataset="mllm_med"))
    tower = {name for name in stock.state_dict() if ".visual." in name and "merger" not in name}
    assert "model.visual.patch_embed.proj.weight" in tower
    assert changed(stock, seeing.load(run)) == tower


@pytest.mark.slow
@pytest.mark.xdist_group("reports")
def test_2_qwen2_is_fully_tuned_under_zero3_with_offload(on_two_ranks, model_folder):
    run, stock = on_two_ranks / "job-2", oracle.load(model_folder("qwen2"))
    assert len(logged(run)) == 4  # two epochs of 64 rows, at 32 a step
    assert math.isfinite(json.loads((run / "all_results.json").read_text())["eval_loss"])
    assert {name for name in stock.state_dict() if name.endswith("proj.weight")} <= changed(stock, oracle.load(run))


@pytest.mark.slow
@pytest.mark.xdist_group("reports")
def test_3_glm4_takes_the_web_uis_defaults_without_bf16_or_a_loss_operator(on_two_ranks):
    run, stock = on_two_ranks / "job-3", oracle.load(on_two_ranks / "glm-4-9b-chat-hf")
    assert_stock_training_fails(stock)
    assert (run / "checkpoint-6").is_dir()  # three epochs of 64 rows, at 32 a step
    assert trained_modules(run) == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_up_proj", "down_proj"}
    PeftModel.from_pretrained(stock, run)


@pytest.mark.slow
@pytest.mark.xdist_group("reports")
def test_4_mistral_takes_fastchats_flags_under_zero2_with_offload(on_two_ranks, model_folder):
    run = on_two_ranks / "job-4"
    assert len(logged(run)) == 4  # two epochs of 32 rows, at 16 a step
    assert trained_modules(run) == {"q_proj", "v_proj"}
    assert oracle.load(model_folder("mistral"), run).peft_config["default"].lora_dropout == 0.05


def test_5_chatglm2_takes_the_flags_of_2023_without_its_own_code(folder):
    assert_stock_training_fails(original_chatglm.Original())

    model = original_chatglm.write_checkpoint(folder / "chatglm2-6b")
    run = train_on_a_lacking_chip(flags(5, model, folder, dataset="bbbccc"))
    assert {path.name for path in run.glob("checkpoint-*")} == {"checkpoint-10", "checkpoint-12"}
    assert trained_modules(run) == {"q_proj", "k_proj", "v_proj"}
    assert (run / "training_loss.png").is_file()
