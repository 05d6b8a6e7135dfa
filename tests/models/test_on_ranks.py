"""What shapes a model beyond its config reaches every rank, and comes back whole from shards."""

import pytest
from safetensors.torch import load_file

import tunewright
from tests import oracle
from tests.models.original_chatglm import write_checkpoint
from tests.models.runs import STEADY, logged
from tests.ranks import run_on_ranks


@pytest.mark.slow
def test_two_ranks_learn_what_one_does(recipe, tmp_path):
    variants = {
        "joined qkv": {"model_name_or_path": write_checkpoint(tmp_path / "glm"), "lora_target": "query_key_value"},
        "pissa and dora": {"pissa_init": True, "use_dora": True},
        "new tokens": {"add_tokens": "red,oak,sails,under,seven,quiet"},
        "tied head": {"additional_target": "lm_head"},
        "qlora": {"quantization_bit": 4, "optim": "adafactor"},
    }
    recipe |= STEADY | {"sharding": "zero3", "gradient_accumulation_steps": 1}
    run_on_ranks([recipe | more | {"output_dir": tmp_path / name} for name, more in variants.items()], tmp_path)
    for name, more in variants.items():
        alone = tunewright.train(recipe | more, output_dir=tmp_path / f"{name} alone", gradient_accumulation_steps=2)
        runs = tmp_path / name, alone.output_dir
        assert logged(runs[0]) == pytest.approx(logged(runs[1]), rel=1e-5), name
        oracle.assert_same(*(load_file(run / "adapter_model.safetensors") for run in runs), tolerance=1e-3)
