import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tunewright.errors import RecipeError
from tunewright.recipe import read_arguments


def parse(line):
    return read_arguments(["--model_name_or_path", "m", *shlex.split(line)])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--fp16 --seed=3 --plot_loss yes --packing 0", {"fp16": True, "seed": 3, "plot_loss": True, "packing": False}),
        ("--no_enable_thinking --no_cuda", {"enable_thinking": False, "use_cpu": True}),
        ("--enable_thinking None --template None", {"enable_thinking": None, "template": None}),
        ("--lora-rank 4 --freeze_trainable_layers -3", {"lora_rank": 4, "freeze_trainable_layers": -3}),
        ("--lora_target a b --dataset x, y seed=1", {"lora_target": ["a", "b"], "dataset": ["x", "y"], "seed": 1}),
        ("--bf16 seed=1 --output_dir seed=2", {"bf16": True, "seed": 1, "output_dir": "seed=2"}),
        ("--seed 1 --seed 2", {"seed": 2}),
        ("--seed 1 seed=null dataset=[a,b]", {"seed": 42, "dataset": ["a", "b"]}),
        ("--default_system ''", {"default_system": ""}),
        ("--default_system '--- a=b, c'", {"default_system": "--- a=b, c"}),
        ("'default_system=[INST] x: #1'", {"default_system": "[INST] x: #1"}),
        ("--resume_from_checkpoint --weight_decay 0.", {"resume_from_checkpoint": None, "weight_decay": 0}),
        ("--sharding None --max_samples 1e3", {"sharding": "none", "max_samples": 1000}),
        ("--seed '7\r' ' --fp16' ' ' '\\'", {"seed": 7, "fp16": True}),
        (
            """--lr_scheduler_type polynomial --lr_scheduler_kwargs '{"power": 2}' lr_scheduler_kwargs.lr_end=1e-6""",
            {"lr_scheduler_kwargs": {"power": 2, "lr_end": 1e-6}},
        ),
    ],
)
def test_forms(line, expected):
    resolved = parse(line).resolved()
    assert {key: resolved[key] for key in expected} == expected


@pytest.mark.parametrize("line", ["r.yaml --fp16", "--local_rank=0 r.yaml --fp16", "--fp16 r.yaml"])
def test_the_command_line_wins_over_the_file_under_any_name(line):
    Path("r.yaml").write_text("model_name_or_path: m\nlora_rank: 2\nseed: 5\nevaluation_strategy: epoch\n")
    recipe = read_arguments([*line.split(), "--lora_r", "4", "eval_strategy=no"])
    assert (recipe.tuning.lora_rank, recipe.schedule.seed, recipe.output.eval_strategy) == (4, 5, "no")
    assert recipe.compute.fp16
    assert recipe.notes == ()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--output_dir --fp16", "output_dir needs a value"),
        ("--lora_rank", "lora_rank needs a value"),
        ("--save_steps", "save_steps needs a value"),
        ("--data_path", "data_path needs a value"),
        ("--default_system be brief", "Put quotes around"),
        ("seed=1 stray", "after seed belongs to no key"),
        ("—stage sft", "two plain hyphens"),
        ("--fp16 -stage sft", "two plain hyphens"),
        ("--stage\xa0sft", "no-break space"),
        ("--lerning_rate 1", "Did you mean learning_rate"),
    ],
)
def test_faults(line, message):
    with pytest.raises(RecipeError, match=message):
        parse(line)


@pytest.mark.slow
def test_reading_needs_no_heavy_library():
    code = (
        "import sys; from tunewright.recipe import read_arguments; read_arguments(['model_name_or_path=m']).to_yaml();"
        "print(sorted({'torch', 'transformers', 'numpy'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
