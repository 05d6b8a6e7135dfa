import json
import random
from pathlib import Path

import pytest

from tunewright.errors import RecipeError
from tunewright.recipe import read_recipe

CPU = {"device": "cpu", "pin_memory": True}
AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto",
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
}


def saved(config, name="ds.json"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(json.dumps(config))
    return name


@pytest.mark.parametrize(
    ("zero", "sharding", "offload"),
    [
        ({"stage": 0}, "none", "none"),
        ({"stage": 1}, "zero2", "none"),
        ({"stage": 2, "cpu_offload": True}, "zero2", "optimizer"),
        ({"stage": 2, "offload_optimizer": CPU, "offload_param": CPU}, "zero2", "optimizer"),
        ({"stage": 3, "offload_optimizer": {"device": "none"}, "reduce_bucket_size": 5e8}, "zero3", "none"),
        ({"stage": 3, "offload_optimizer": CPU, "offload_param": CPU}, "zero3", "all"),
    ],
)
@pytest.mark.parametrize("form", [saved, json.dumps, dict])
def test_zero_stages(read, form, zero, sharding, offload):
    recipe = read(deepspeed=form({**AUTO, "zero_optimization": zero}), fp16=True, learning_rate=0.5)
    assert recipe == read(sharding=sharding, offload=offload, fp16=True, learning_rate=0.5)
    assert recipe.notes == ()


@pytest.mark.parametrize("form", [saved, json.dumps])
def test_stated_values_carry_over(read, form):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 3,
        "train_batch_size": 24,
        "gradient_clipping": 0.3,
        "bf16": {"enabled": True},
        "optimizer": {"type": "Adam", "params": {"lr": 1e-3, "betas": [0.8, 0.9], "eps": 1e-6, "weight_decay": 0.1}},
        "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 7, "warmup_type": "linear"}},
        "flops_profiler": {"enabled": True, "top_modules": 1},
    }
    recipe = read(deepspeed=form(config), learning_rate="1e-3")
    assert recipe == read(
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        max_grad_norm=0.3,
        bf16=True,
        learning_rate=1e-3,
        adam_beta1=0.8,
        adam_beta2=0.9,
        adam_epsilon=1e-6,
        weight_decay=0.1,
        warmup_steps=7,
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": 1e-4},
        sharding="none",
    )
    assert "only on 4 device" in recipe.notes[0]
    assert recipe.notes[1] == "These have no effect here: deepspeed's flops_profiler."


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, "zero_quantized_weights"),
        ({"optimizer": {"type": "Lamb"}}, "Lamb"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False, "weight_decay": 0.1}}}, "adam_w_mode"),
        ({"scheduler": {"type": "OneCycle"}}, "OneCycle"),
        ({"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 5}}}, "total_num_steps"),
        ({"compression_training": {"weight_quantization": {"shared_parameters": {"enabled": True}}}}, "compression"),
        ({"train_batch_size": 12}, "train_batch_size"),
    ],
)
def test_what_cannot_be_expressed_is_refused_and_stays_refused(read, fault, config, named):
    assert named in fault(deepspeed=saved(config))
    recipe = read(deepspeed="ds.json")
    assert read_recipe(recipe.resolved()).refusals == recipe.refusals


def test_a_loss_scale_of_zero_is_dynamic_in_json_text_too(read):
    compute = read(deepspeed=json.dumps({"fp16": {"loss_scale": 0, "initial_scale_power": 10}})).compute
    assert (compute.loss_scale, compute.loss_scale_window) == (1024, 2000)


def test_the_file_and_the_recipe_must_agree(fault):
    message = fault(deepspeed={"gradient_clipping": 0.5}, max_grad_norm=2)
    assert "max_grad_norm is 2, but the DeepSpeed file's gradient_clipping makes it 0.5" in message
    assert "fp16.enabled" in fault(deepspeed={"fp16": {"enabled": False}}, fp16=True)
    assert "gradient_clipping should be a number" in fault(deepspeed={"gradient_clipping": "high"})


def test_nvme_offload_selects_deepspeed_and_is_passed_on(read, fault):
    zero = {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": "/disk"}}
    config = {"zero_optimization": zero | {"reduce_bucket_size": "auto"}, "aio": {"queue_depth": 4}}
    compute = read(deepspeed=config).compute
    assert (compute.engine, compute.sharding, compute.offload) == ("deepspeed", "zero3", "all")
    assert compute.deepspeed_options == {"zero_optimization": zero, "aio": {"queue_depth": 4}}
    assert "needs engine: deepspeed" in fault(deepspeed=config, engine="fsdp")


def test_our_own_keys_win(read):
    config = {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}, "fp16": {"enabled": True}}
    own = {"sharding": "zero2", "offload": "optimizer", "precision": "fp32"}
    assert read(deepspeed=config, **own) == read(**own)


def test_stock_paths_need_no_file_but_yield_to_one(read, fault):
    stock = "examples/deepspeed/ds_z3_offload_config.json"
    recipe = read(deepspeed=stock)
    assert (recipe.compute.sharding, recipe.compute.offload, len(recipe.notes)) == ("zero3", "all", 1)
    assert read(deepspeed="playground/deepspeed_config_s2.json") == read(sharding="zero2", offload="optimizer")
    assert read(deepspeed=saved({"zero_optimization": {"stage": 2}}, stock)) == read(sharding="zero2")
    assert "no such file" in fault(deepspeed="mine/ds_z3_config.json")


@pytest.mark.parametrize(
    ("keys", "meant"),
    [
        ({"fsdp": "full_shard auto_wrap"}, {"sharding": "zero3"}),
        ({"fsdp": ["shard_grad_op", "offload"]}, {"sharding": "zero2", "offload": "all"}),
        ({"fsdp": True, "fsdp_config": {"fsdp_reshard_after_forward": False}}, {"sharding": "zero2"}),
        (
            {"fsdp": "true", "fsdp_config": '{"activation_checkpointing": true}'},
            {"sharding": "zero3", "gradient_checkpointing": True},
        ),
        ({"fsdp": "false"}, {}),
    ],
)
def test_fsdp(read, keys, meant):
    assert read(**keys) == read(**meant)


def test_fsdp_faults(fault):
    assert "Did you mean full_shard" in fault(fsdp="ful_shard")
    assert "both say how to shard" in fault(fsdp=True, deepspeed="ds.json")


def test_any_value_anywhere_in_a_deepspeed_file_is_read_or_explained(read):
    draw, explained = random.Random(0), 0
    names = ["stage", "stage.x", "offload_param", "device", "params", "type", "betas", "enabled", "loss_scale"]
    sections = ["zero_optimization", "optimizer", "scheduler", "fp16", "train_batch_size", "aio"]

    def value(depth):
        if depth < 2 and draw.random() < 0.6:
            return {name: value(depth + 1) for name in draw.sample(names, 3)}
        return draw.choice([None, True, 0, 3, 1.5, "auto", "nvme", "WarmupLR", "9" * 5000, [], [1, "x"]])

    for _ in range(300):
        try:
            read(deepspeed={name: value(0) for name in draw.sample(sections, 2)}, engine="deepspeed").resolved()
        except RecipeError:
            explained += 1
    assert 0 < explained < 300
