import pytest

from tunewright.recipe import read_arguments, read_recipe


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"evaluation_strategy": "epoch", "dev_ratio": 0.1}, {"eval_strategy": "epoch", "val_size": 0.1}),
        ({"max_source_length": 300, "max_target_length": "100"}, {"cutoff_len": 400}),
        ({"max_target_length": 100}, {"cutoff_len": 612}),
        ({"checkpoint_dir": "a,b"}, {"adapter_name_or_path": ["a", "b"]}),
        ({"checkpoint_dir": "a", "finetuning_type": "full"}, {"model_name_or_path": "a", "finetuning_type": "full"}),
        ({"resume_lora_training": "False"}, {"create_new_adapter": True}),
        ({"prompt_template": "vicuna", "source_prefix": "Hi"}, {"template": "vicuna", "default_system": "Hi"}),
        ({"sft_packing": True, "cache_path": "c"}, {"packing": True, "tokenized_path": "c"}),
        ({"stage": "orpo", "orpo_beta": 0.2}, {"stage": "dpo", "pref_loss": "orpo", "pref_beta": 0.2}),
        ({"image_resolution": 512}, {"image_max_pixels": 262144}),
        ({"image_resolution": 262144}, {"image_max_pixels": 262144}),
        ({"lora_bf16_mode": True}, {"pure_bf16": True}),
        ({"flash_attn": True, "quantization_method": "bitsandbytes", "data_seed": 42}, {}),
        ({"q_lora": True}, {"quantization_bit": 4}),
    ],
)
def test_old_keys_mean_what_new_ones_do(read, old, new):
    assert read(**old) == read(**new)


def test_errors_use_the_name_that_was_written(fault):
    assert "lora_r should be greater than or equal to 1" in fault(lora_r=0)
    assert "cutoff_len is 100, but max_source_length makes it 1024" in fault(cutoff_len=100, max_source_length=512)
    assert "q_lora" in fault(q_lora=True, quantization_bit=8)


def test_a_fastchat_command_brings_its_own_defaults():
    recipe = read_arguments(["--data_path", "my, chats.json", "--lora_r", "32", "--eval_data_path", "held.json"])
    assert (recipe.data.dataset, recipe.data.eval_dataset) == (("my, chats.json",), ("held.json",))
    assert (recipe.encoding.template, recipe.encoding.cutoff_len) == ("fastchat", 512)
    tuning = recipe.tuning
    assert (tuning.lora_rank, tuning.alpha, tuning.lora_dropout) == (32, 16, 0.05)
    assert tuning.lora_target == ("q_proj", "v_proj")
    assert recipe.notes == ()
    assert read_recipe(recipe.resolved()) == recipe


def test_a_fastchat_command_without_lora_flags_is_told_what_it_gets():
    assert "finetuning_type=full" in read_arguments(["--data_path", "c.json"]).notes[0]
    assert read_arguments(["--data_path", "c.json", "finetuning_type=full"]).notes == ()


@pytest.mark.parametrize(
    ("keys", "trains"),
    [
        ({}, True),
        ({"do_eval": True, "val_size": 0.1}, True),
        ({"eval_strategy": "epoch", "val_size": 0.1, "adapter_name_or_path": "a"}, True),
        ({"do_eval": True, "val_size": 0.1, "adapter_name_or_path": "a"}, False),
        ({"do_eval": True, "eval_dataset": "e", "dataset": None}, False),
        ({"do_eval": True}, False),
        ({"do_predict": True}, False),
        ({"do_train": False}, False),
    ],
)
def test_do_train_left_out(read, keys, trains):
    recipe = read(**keys)
    assert recipe.output.do_train == trains
    assert read_recipe(recipe.resolved()) == recipe


def test_an_old_prediction_run_named_its_data_in_dataset(read):
    data = read(do_predict=True, predict_with_generate=True).data
    assert (data.dataset, data.eval_dataset) == ((), ("d",))
