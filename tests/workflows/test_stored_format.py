"""What earlier releases wrote must open whole. Never edit these expectations or format_1/ to make a change pass.

format_1/run is a run that was killed in its third step, as the first release wrote it, with MODEL for the model's path.
"""

import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch
import xxhash
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tunewright
from tunewright.recipe import read_recipe
from tunewright.training.run_folder.identity import what_is_learned
from tunewright.training.run_folder.records import RunRecord, first_damage, read_stored
from tunewright.training.run_folder.starting_weights import fingerprint

STORED = Path(__file__).parent / "format_1"

# Every key that decides the weights: the default that an absent key stands for, and another value as it is stored.
KEYS = {
    "model_revision": ("main", "v2"),
    "train_from_scratch": (False, True),
    "quantization_bit": (None, 4),
    "quantization_type": ("nf4", "fp4"),
    "double_quantization": (True, False),
    "rope_scaling": ("none", "yarn"),
    "add_tokens": ([], ["<a>"]),
    "add_special_tokens": ([], ["<b>"]),
    "resize_vocab": (False, True),
    "finetuning_type": ("lora", "freeze"),
    "adapter_name_or_path": ([], ["one", "two"]),
    "create_new_adapter": (False, True),
    "lora_rank": (8, 4),
    "lora_alpha": (None, 3.0),
    "lora_dropout": (0.0, 0.1),
    "lora_target": (["all"], ["v_proj", "q_proj"]),
    "lora_bias": ("none", "all"),
    "additional_target": ([], ["lm_head"]),
    "use_rslora": (False, True),
    "use_dora": (False, True),
    "pissa_init": (False, True),
    "pissa_iter": (16, -1),
    "freeze_vision_tower": (True, False),
    "freeze_multi_modal_projector": (True, False),
    "freeze_language_model": (False, True),
    "freeze_trainable_layers": (2, -1),
    "freeze_trainable_modules": (["all"], ["mlp"]),
    "freeze_extra_modules": ([], ["norm"]),
    "optim": ("adamw", "adafactor"),
    "learning_rate": (5e-5, 1e-3),
    "lr_scheduler_type": ("linear", "cosine"),
    "lr_scheduler_kwargs": ({}, {"num_cycles": 1.5}),
    "warmup_ratio": (0.0, 0.1),
    "warmup_steps": (0.0, 5.0),
    "warmup_type": ("linear", "log"),
    "warmup_min_lr": (0.0, 1e-6),
    "weight_decay": (0.0, 0.1),
    "max_grad_norm": (1.0, 0.0),
    "adam_beta1": (0.9, 0.8),
    "adam_beta2": (0.999, 0.95),
    "adam_epsilon": (1e-8, 1e-6),
    "loraplus_lr_ratio": (None, 16.0),
    "neftune_noise_alpha": (0.0, 5.0),
    "pure_bf16": (False, True),
    "seed": (42, 7),
    "disable_shuffling": (False, True),
    "dataloader_drop_last": (False, True),
    "stage": ("sft", "pt"),
    "pref_loss": ("sigmoid", "ipo"),
    "pref_beta": (0.1, 0.2),
    "pref_ftx": (0.0, 0.5),
    "dpo_label_smoothing": (0.0, 0.1),
    "simpo_gamma": (0.5, 1.0),
    "kto_chosen_weight": (1.0, 2.0),
    "kto_rejected_weight": (1.0, 2.0),
    "ref_model": (None, "org/reference"),
    "ref_model_adapters": ([], ["three"]),
    "ref_model_quantization_bit": (None, 8),
}
NEEDS = {
    "lr_scheduler_kwargs": {"lr_scheduler_type": "cosine"},
    "simpo_gamma": {"stage": "dpo", "pref_loss": "simpo"},
    **{key: {"stage": "dpo"} for key in ("pref_loss", "pref_beta", "pref_ftx", "dpo_label_smoothing", "ref_model")},
    **{key: {"stage": "kto"} for key in ("kto_chosen_weight", "kto_rejected_weight")},
    **{key: {"stage": "dpo", "ref_model": "org/reference"} for key in KEYS if key.startswith("ref_model_")},
}
ALWAYS = {"model_name_or_path": "org/model", "data": "digest", "samples per step": 2, "steps": 3}


def learned(**settings):
    recipe = read_recipe({"model_name_or_path": "org/model", **settings})
    return json.loads(json.dumps(what_is_learned(recipe, "digest", SimpleNamespace(samples_per_step=2, steps=3))))


def test_a_run_is_known_by_the_same_keys_values_and_defaults():
    for key, (default, other) in KEYS.items():
        needed = NEEDS.get(key, {})
        assert learned(**needed, **{key: default}) == ALWAYS | needed, key
        assert learned(**needed, **{key: other}) == ALWAYS | needed | {key: other}, key


def test_how_a_run_is_computed_logged_or_fetched_is_no_part_of_it():
    how = {"precision": "bf16", "sharding": "zero3", "gradient_checkpointing": True, "micro_batch_tokens": 64}
    around = {"save_steps": 3, "logging_steps": 2, "cache_dir": "hub", "hf_hub_token": "t", "trust_remote_code": True}
    assert learned(**how, **around, pref_beta=0.3) == ALWAYS


def layout(checkpoint):
    """The names of all that a checkpoint and its run store."""
    record = json.loads((checkpoint.parent / "run.json").read_text())
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    parts = {"run": record, "checkpoint": manifest, "history": manifest["history"], "sizes": manifest["sizes"]}
    with safe_open(checkpoint / "optimizer.safetensors", "pt") as file:
        parts |= {"tensors": file.keys(), "metadata": file.metadata()}
        assert record["format_version"] == manifest["format_version"] == 1
        return {(part, name) for part, names in parts.items() for name in names}


def test_a_run_of_the_first_release_resumes_with_its_weights_state_and_history(model_folder, tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    for path in run.rglob("*.json"):
        path.write_text(path.read_text().replace("MODEL", str(model_folder())))
    recipe = {"model_name_or_path": str(model_folder()), "dataset": str(STORED / "rows.jsonl"), "output_dir": run}
    recipe |= {"lora_rank": 1, "lora_target": "v_proj", "learning_rate": 1e-2, "lr_scheduler_type": "constant"}
    recipe |= {"per_device_train_batch_size": 2, "max_steps": 3, "logging_steps": 1, "precision": "fp32"}
    tunewright.train(recipe, use_cpu=True)

    before, after = STORED / "run/checkpoint-2", run / "checkpoint-3"
    earlier = json.loads((before / "checkpoint.json").read_text())["history"]["entries"]
    assert json.loads((run / "trainer_state.json").read_text())["log_history"][:2] == earlier
    added = {(part, name) for part in ("run", "checkpoint") for name in ("digests", "checksum")}
    assert layout(after) == layout(before) | added

    # One step of AdamW, by hand, leads from what was stored to what the run ended with.
    old, new = (load_file(folder / "optimizer.safetensors") for folder in (before, after))
    result = load_file(run / "adapter_model.safetensors")
    for name, weight in load_file(before / "adapter_model.safetensors").items():
        mean, square = (name.replace(".weight", f".default.weight/{kind}") for kind in ("exp_avg", "exp_avg_sq"))
        gradient = (new[mean] - 0.9 * old[mean]) / 0.1
        torch.testing.assert_close(new[square], 0.999 * old[square] + 0.001 * gradient**2, rtol=1e-3, atol=1e-14)
        update = new[mean] / (1 - 0.9**3) / ((new[square] / (1 - 0.999**3)).sqrt() + 1e-8)
        torch.testing.assert_close(result[name], weight - 1e-2 * update)


def test_a_fingerprint_of_weights_keeps_its_meaning(tmp_path):
    def expected(blocks):
        digests = {name: xxhash.xxh3_64_hexdigest(blocks[name][:4096]) for name in sorted(blocks)}
        return xxhash.xxh3_64_hexdigest(json.dumps(digests).encode())

    tensors = {"large": torch.randn(3000), "a.small": torch.randn(5)}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    stored = {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}
    assert fingerprint([tmp_path / "model.safetensors"]) == expected(stored)

    content = random.Random(0).randbytes(512 * 5000)
    (tmp_path / "m.bin").write_bytes(content)
    pieces = {f"m.bin:{start}": content[start : start + 5000] for start in range(0, len(content), 5000)}
    assert fingerprint([tmp_path / "m.bin"]) == expected(pieces)


def test_checksums_and_digests_keep_their_meaning(tmp_path):
    (tmp_path / "weights").write_bytes(b"")
    assert first_damage(tmp_path, {"weights": "2d06800538d394c2"}) is None  # XXH3-64's published value
    fields = {"format_version": 1, "run": "r", "learns": {"路径": 1e-5}, "checksum": "4bbe7293e318e10e"}
    (tmp_path / "run.json").write_text(json.dumps(fields))
    assert read_stored(tmp_path / "run.json", RunRecord).learns == {"路径": 1e-5}
