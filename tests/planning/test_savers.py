"""The plan's figures for each memory saver, against the tensors that a run holds."""

import numpy as np
import pytest
import torch

import tunewright
from tunewright.data.encoding import load_encoder
from tunewright.data.sample import TokenSequence
from tunewright.devices import CpuDevice
from tunewright.models.assembly import assemble
from tunewright.models.scoring.scorer import Scorer
from tunewright.models.weights.loading import dtype_for_trainable, load_config, place
from tunewright.ops.kernels import Kernels
from tunewright.planning.shape import KEEP_ALL
from tunewright.recipe import read_recipe
from tunewright.training.update_rules import make_update_rule

TOKENS = 500


def size(values):
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def planned_and_built(source, **settings):
    source = source | {"precision": "bf16"} | settings
    recipe = read_recipe(source)
    encoder, config = load_encoder(recipe.model, recipe.encoding), load_config(recipe.model)
    model = assemble(recipe, config, [], encoder, torch.bfloat16, None)
    place(model, torch.device("cpu"), torch.bfloat16, dtype_for_trainable(recipe.optimizer, torch.bfloat16))
    return tunewright.plan(source, device="h100").plan.memory, model, recipe


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization_bit": 4},
        {"quantization_bit": 4, "double_quantization": False},
        {"quantization_bit": 8},
        {"finetuning_type": "full", "pure_bf16": True},
        {"finetuning_type": "full", "optim": "muon"},
        {"finetuning_type": "full", "optim": "adamw_8bit"},
        {"finetuning_type": "full", "optim": "adafactor"},
    ],
    ids=str,
)
def test_weights_and_optimizer_state(settings, recipe, model_folder):
    recipe["model_name_or_path"] = model_folder("qwen2", hidden_size=256, intermediate_size=512)
    memory, model, recipe = planned_and_built(recipe, **settings)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    rule = make_update_rule(model, trained, recipe.optimizer, fused=False)
    for parameter in trained.values():
        parameter.grad = torch.ones_like(parameter)
    rule.step()
    weights = sum(tensor.nbytes for name, tensor in model.state_dict().items() if "quant_map" not in name)
    state = size(value for state in rule.state.values() for value in state.values())
    scratch = 8 * memory.shape.largest_trainable * (recipe.optimizer.optim == "adafactor")
    footprint = memory.on_device(0, KEEP_ALL)
    assert (footprint.weights, footprint.optimizer - scratch) == pytest.approx((weights, state), rel=0.015)


@pytest.mark.parametrize(
    "settings", [{"lora_dropout": 0.5}, {"use_dora": True}, {"use_dora": True, "lora_dropout": 0.5}], ids=str
)
def test_what_dropout_and_dora_add_to_activations(settings, recipe):
    def planned_and_kept(**settings):
        memory, model, _ = planned_and_built(recipe, **settings)
        scorer, kept = Scorer(model, memory.route, CpuDevice(), torch.bfloat16, Kernels()), []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor), lambda _: None):
            scorer([TokenSequence(np.arange(TOKENS + 1, dtype=np.int32) % 200, np.arange(TOKENS + 1) > 0)])
        return np.array([memory.shape.layers * TOKENS * memory._layer_bytes(TOKENS), size(kept)])

    planned, kept = planned_and_kept(**settings) - planned_and_kept()
    assert 0.95 * kept < planned < 1.3 * kept


@pytest.mark.parametrize("settings", [{"quantization_bit": 4}, {"optim": "muon"}], ids=str)
def test_what_needs_whole_tensors_is_not_sharded(settings, recipe):
    plan = tunewright.plan(recipe | settings, device="h100", devices=2, sharding="zero3", offload="all").as_dict()
    assert (plan["sharding"], plan["offload"]) == ("none", "none")
