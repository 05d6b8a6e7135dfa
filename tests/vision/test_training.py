"""Whole runs, read back by stock transformers and PEFT."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoProcessor

from tests import oracle
from tests.ascend.installing import installer
from tests.ranks import run_on_ranks
from tests.vision import seeing
from tunewright.data.encoding import load_encoder
from tunewright.devices import CpuDevice, open_device
from tunewright.errors import RecipeError
from tunewright.planning.shape import Route
from tunewright.recipe import read_recipe
from tunewright.workflows.blueprint import Blueprint
from tunewright.workflows.train import train

KEYS = "freeze_vision_tower", "freeze_multi_modal_projector", "freeze_language_model"
EVERYTHING = dict.fromkeys(KEYS, False)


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


def losses(run):
    history = json.loads((Path(run) / "trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_a_bf16_recipe_learns_the_same_on_a_chip_with_no_convolution_backward(family, job, monkeypatch):
    mapping = job(family, finetuning_type="full", max_steps=3, learning_rate=1e-3, **EVERYTHING)
    expected = losses(train(read_recipe(mapping), device=CpuDevice()).output_dir)
    with installer(monkeypatch) as install, install("910A").chip:
        run = train(read_recipe(mapping, precision="bf16", overwrite_output_dir=True), device=open_device())
    assert losses(run.output_dir) == pytest.approx(expected, rel=2e-3)
    assert expected[2] < 0.95 * expected[0]


@pytest.mark.slow
def test_two_ranks_learn_what_one_does_when_only_some_have_media(job, tmp_path):
    """One row a rank: text meets images, images meet video, and the last step has no media at all."""
    image, _, _, _, text, video = seeing.mixed_rows("qwen3_vl")
    settings = {"max_steps": 3, "disable_shuffling": True, "learning_rate": 1e-2, "adam_epsilon": 1e-2}
    base = job("qwen3_vl", [image, text, video, image, text, text], finetuning_type="full", ddp_timeout=60, **settings)
    tower_alone = EVERYTHING | {"freeze_language_model": True}
    ways = {
        "replicated": tower_alone | {"sharding": "none"},
        "fsdp": tower_alone | {"sharding": "zero3"},
        "deepspeed": EVERYTHING | {"sharding": "zero3", "engine": "deepspeed"},
    }
    jobs = [
        base | way | {"per_device_train_batch_size": 1, "output_dir": str(tmp_path / name)}
        for name, way in ways.items()
    ]
    run_on_ranks(jobs, tmp_path)
    for name, way in ways.items():
        alone = base | {key: way[key] for key in KEYS} | {"per_device_train_batch_size": 2}
        expected = train(read_recipe(alone, overwrite_output_dir=True)).output_dir
        assert losses(tmp_path / name) == pytest.approx(losses(expected), rel=1e-4), name
        oracle.assert_same(*(load_file(run / "model.safetensors") for run in (tmp_path / name, expected)))
