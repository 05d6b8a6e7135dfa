import io
import json
import subprocess
import sys

import pytest
from rich.console import Console

from tests.data.rig import pairs
from tunewright.cli.data_view import show_data
from tunewright.errors import RecipeError
from tunewright.recipe import read_recipe
from tunewright.workflows.data import inspect_data


def shown(overview, **options):
    console = Console(file=io.StringIO(), width=100, **options)
    show_data(console, overview)
    return console.file.getvalue()


def test_the_dump_has_unshifted_labels_in_file_order(rig):
    source = rig.write("a.jsonl", pairs(3))
    inspect_data(rig.recipe("a.jsonl"), rig.folder / "dump.jsonl")
    expected = []
    for number in range(3):
        prompt, answer = (rig.tokenizer.encode(t).ids for t in (f"[user]q{number}<end>[assistant]", f"a{number}<end>"))
        expected.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    assert list(map(json.loads, (rig.folder / "dump.jsonl").read_text().splitlines())) == expected
    with pytest.raises(RecipeError, match="overwrite the data"):
        inspect_data(rig.recipe("a.jsonl"), source)


def test_the_figures(rig):
    rig.write("a.jsonl", [{"instruction": text, "output": "y", "id": 1} for text in ("ab", "ac", "z" * 40)])
    overview = inspect_data(rig.recipe("a.jsonl"), None)
    [train] = overview.splits
    assert (train.samples, train.tokens, train.labels, train.longest) == (3, 22 + 22 + 60, 6, 60)
    assert overview.shared == (len("[user]a") + len("[user]")) / train.tokens
    assert [(bar.shortest, bar.longest, bar.samples) for bar in overview.histogram if bar.samples] == [
        (20, 24, 2),
        (60, 64, 1),
    ]
    text = shown(overview)
    assert "[user]ab<end>[assistant]⟦y<end>⟧" in text
    assert "not used: id" in text


def test_the_mask_is_coloured_and_the_data_stays_text(rig):
    rig.write("a.jsonl", [{"instruction": "[/bold] \x1b[2J", "output": "[red]yes"}])
    text = shown(
        inspect_data(rig.recipe("a.jsonl"), None), force_terminal=True, color_system="standard", no_color=False
    )
    assert "[/bold] \\x1b[2J" in text
    assert "\x1b[32m[red]yes<end>\x1b[0m" in text


@pytest.mark.slow
def test_a_cached_run_imports_nothing_heavy(rig):
    rig.write("a.csv", "instruction,output\nq,a\n")
    recipe = {"model_name_or_path": str(rig.model), "dataset": str(rig.folder / "a.csv")}
    inspect_data(read_recipe(recipe), None)
    script = (
        "import sys; from tunewright.recipe import read_recipe; from tunewright.workflows.data import inspect_data\n"
        f"inspect_data(read_recipe({recipe!r}), None)\n"
        "print(sorted({'torch', 'transformers', 'datasets', 'pandas'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
