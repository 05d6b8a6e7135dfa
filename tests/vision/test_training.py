"""Whole runs, read back by stock transformers and PEFT."""

import itertools
import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoProcessor

from tests.ascend.chip import Chip, Profile
from tests.vision import seeing
from tunewright.data.encoding import load_encoder
from tunewright.devices import CpuDevice
from tunewright.errors import RecipeError
from tunewright.planning.shape import Route
from tunewright.recipe import read_recipe
from tunewright.workflows.blueprint import Blueprint
from tunewright.workflows.train import train

KEYS = "freeze_vision_tower", "freeze_multi_modal_projector", "freeze_language_model"
EVERYTHING = dict.fromkeys(KEYS, False)
REPORT = """
model_name_or_path: {model}
image_max_pixels: 262144
video_max_pixels: 16384
trust_remote_code: true
stage: sft
do_train: true
finetuning_type: full
freeze_vision_tower: false  # choices: [true, false]
freeze_multi_modal_projector: true  # choices: [true, false]
freeze_language_model: true  # choices: [true, false]
deepspeed: {folder}/ds_z0_config.json  # choices: [ds_z0_config.json, ds_z2_config.json, ds_z3_config.json]
dataset: mllm_med
dataset_dir: {folder}
template: qwen2_vl
cutoff_len: 2048
max_samples: 40000
overwrite_cache: true
preprocessing_num_workers: 16
dataloader_num_workers: 8
output_dir: {folder}/run
logging_steps: 10
save_steps: 100
plot_loss: true
overwrite_output_dir: true
save_only_model: false
per_device_train_batch_size: 2
gradient_accumulation_steps: 16
learning_rate: 1.0e-5
num_train_epochs: 1.0
lr_scheduler_type: cosine
warmup_ratio: 0.1
bf16: true
ddp_timeout: 180000000
resume_from_checkpoint: null
"""


def part_of(name):
    if any(word in name for word in ("visual.merger", "connector", "multi_modal_projector")):
        return KEYS[1]
    return KEYS[0] if "visual" in name or "vision" in name else KEYS[2]


def changed(folder, run):
    """The names of the weights that differ, where all must have the names and shapes that they had."""
    before, after = (load_file(each / "model.safetensors") for each in (folder, run))
    assert {name: value.shape for name, value in after.items()} == {name: value.shape for name, value in before.items()}
    # A frozen weight may have been through the run's 16 bits.
    kept = (lambda w: w), torch.Tensor.bfloat16
    return {name for name in before if not any(torch.equal(k(before[name]).float(), after[name].float()) for k in kept)}


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("frozen", list(itertools.product([False, True], repeat=3))[:-1], ids=str)
def test_each_freeze_key_holds_its_part_alone(method, frozen, job, seeing_model, tmp_path):
    family = seeing.FAMILIES[(4 * frozen[0] + 2 * frozen[1] + frozen[2] + 3 * (method == "full")) % 5]
    keys = dict(zip(KEYS, frozen, strict=True))
    # In bf16, where trained and frozen parts differ in dtype, and with text alone in one micro-batch.
    settings = {"finetuning_type": method, "precision": "bf16", "micro_batch_tokens": 1, "learning_rate": 1e-2}
    train(read_recipe(job(family, **keys, **settings)))
    if method == "full":
        learned = changed(seeing_model(family), tmp_path / "run")
    else:
        adapter = PeftModel.from_pretrained(seeing.load(seeing_model(family)), tmp_path / "run")
        learned = {name for name, value in adapter.named_parameters() if "lora_B" in name and value.any()}
    assert set(map(part_of, learned)) == {key for key, value in keys.items() if not value}


@pytest.mark.parametrize(("rows", "frozen"), [(None, KEYS), ([seeing.chat("Q", "A")], KEYS[2:])])
def test_a_run_that_could_learn_nothing_is_refused(job, rows, frozen):
    with pytest.raises(RecipeError, match="freeze_language_model"):
        train(read_recipe(job("llava", rows, **EVERYTHING | dict.fromkeys(frozen, True))))


@pytest.mark.parametrize("family", seeing.FAMILIES)
def test_the_rehearsal_runs_the_tower_and_proves_the_fused_route(family, job):
    blueprint = Blueprint(read_recipe(job(family, finetuning_type="full", **EVERYTHING)))
    assert blueprint.route is Route.FUSED
    names = [name for name, _ in blueprint.rehearsal._miniature.named_parameters()]
    reached = {name for name, value in zip(names, blueprint.rehearsal._expected.gradients, strict=True) if value.any()}
    assert any("patch_embed" in name for name in reached)


def test_the_rehearsal_refuses_flat_rows_whose_positions_are_wrong(job, monkeypatch):
    from tunewright.models.vision.sight import Sight

    monkeypatch.setattr(Sight, "_positions", lambda _, pixels, sequence: torch.arange(len(sequence))[None].numpy())
    assert Blueprint(read_recipe(job())).route is Route.PADDED


@pytest.mark.parametrize(("family", "template"), [("qwen3_vl", None), ("qwen2_vl", "chatml"), ("llava", "vicuna")])
def test_the_saved_processor_serves_what_was_trained(family, template, job, prepare, tmp_path):
    mapping = job(family, template=template)
    recipe = read_recipe(mapping)
    encoder = load_encoder(recipe.model, recipe.encoding)
    encoder.save(tmp_path / "saved")
    processor = AutoProcessor.from_pretrained(tmp_path / "saved")
    prompts, served = [], []
    for row, (sequence,) in zip(seeing.mixed_rows(family), prepare(mapping).train, strict=True):
        served.append(seeing.stock_inputs(processor, row, tmp_path, prompt=True))
        prompts.append(sequence.prefix(served[-1]["input_ids"].shape[1]))
        assert sequence.labelled[len(prompts[-1]) - 1 :][:2].tolist() == [False, True]
        ours = encoder.generation_inputs(prompts[-1:])
        for name, value in served[-1].items():
            assert ours[name].tolist() == value.tolist() if name in ours else not value.any(), name

    model = seeing.load(mapping["model_name_or_path"])
    batch = {name: torch.from_numpy(value) for name, value in encoder.generation_inputs(prompts).items()}
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    alone = torch.cat([model.generate(**inputs, **options).logits[1] for inputs in served])
    torch.testing.assert_close(model.generate(**batch, **options).logits[1], alone, atol=1e-4, rtol=1e-4)


def test_an_unfrozen_tower_trains_on_a_chip_with_no_convolution_backward(seeing_model, tmp_path):
    folder, rows = seeing_model("qwen2_vl"), seeing.mixed_rows("qwen2_vl")
    seeing.write_media(tmp_path)
    seeing.write_rows(tmp_path / "med.jsonl", rows * 6)
    columns = {"messages": "messages", "images": "images", "videos": "videos"}
    files = {
        "dataset_info.json": {"mllm_med": {"file_name": "med.jsonl", "formatting": "sharegpt", "columns": columns}},
        "ds_z0_config.json": {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 0}},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "recipe.yaml").write_text(REPORT.format(model=folder, folder=tmp_path))

    def chip(*lacks):
        denying = Chip(Profile("Ascend910", 0, frozenset({"convolution_backward", torch.float64, *lacks})))
        denying.queued = False
        return denying

    stock, processor = seeing.load(folder), AutoProcessor.from_pretrained(folder)
    inputs = seeing.stock_inputs(processor, rows[0], tmp_path)
    with chip(), pytest.raises(RuntimeError, match="Conv3DBackpropFilter"):
        stock(**inputs).loss.backward()
    with chip("nll_loss_backward"):
        train(read_recipe(tmp_path / "recipe.yaml"), device=CpuDevice())
    learned = changed(folder, tmp_path / "run")
    assert "visual.patch_embed.proj.weight" in {name.removeprefix("model.") for name in learned}
    assert set(map(part_of, learned)) == {"freeze_vision_tower"}
