import json
import math

import pytest
import torch
from peft import PeftModel
from torch.nn.functional import logsigmoid
from transformers import AutoProcessor

import tunewright
from tests.models.runs import logged
from tests.vision import seeing


@pytest.fixture
def pictured(recipe, tmp_path):
    seeing.write_media(tmp_path)
    rows = seeing.mixed_rows("qwen2_vl")
    pairs = [row | {"messages": row["messages"][:-1], "chosen": row["messages"][-1], "rejected": "no"} for row in rows]
    dataset = seeing.write_rows(tmp_path / "pairs.jsonl", pairs)
    base = seeing.write_model("qwen2_vl", tmp_path / "model")
    return recipe | {"model_name_or_path": base, "dataset": dataset, "eval_dataset": dataset}, rows


def test_dpo_with_images_and_a_video_is_the_formula_on_the_stock_model(pictured, tmp_path):
    recipe, rows = pictured
    result, base = tunewright.train(recipe, freeze_vision_tower=False), recipe["model_name_or_path"]
    assert logged(result.output_dir)[0] == pytest.approx(math.log(2), abs=1e-6)
    models = PeftModel.from_pretrained(seeing.load(base), result.output_dir), seeing.load(base)
    processor = AutoProcessor.from_pretrained(base)

    @torch.no_grad()
    def ratio(row):
        """Earlier answers are the same on both sides of a pair, and cancel."""
        inputs = seeing.stock_inputs(processor, row, tmp_path)
        return (models[1](**inputs).loss - models[0](**inputs).loss) * (inputs["labels"] != -100).sum()

    refusals = [row | {"messages": [*row["messages"][:-1], {"role": "assistant", "content": "no"}]} for row in rows]
    leads = torch.stack([ratio(row) - ratio(refusal) for row, refusal in zip(rows, refusals, strict=True)])
    assert 0.6 > result.metrics["eval_loss"] == pytest.approx(-logsigmoid(0.1 * leads).mean().item(), abs=1e-4)


def test_a_reward_model_sees_and_so_does_kto(pictured, tmp_path):
    recipe, rows = pictured
    result = tunewright.train(recipe, stage="rm", finetuning_type="full", do_train=True, do_predict=True)
    scores = [*map(json.loads, (result.output_dir / "generated_predictions.jsonl").read_text().splitlines())]
    assert scores[0]["rejected"] != scores[2]["rejected"]  # the same words about another picture
    leads = torch.tensor([row["chosen"] - row["rejected"] for row in scores])
    assert result.metrics["eval_loss"] == pytest.approx(-logsigmoid(leads).mean().item(), abs=1e-4)

    marked = seeing.write_rows(tmp_path / "marked.jsonl", [row | {"label": n % 2} for n, row in enumerate(rows)])
    run = tunewright.train(recipe, stage="kto", dataset=marked, eval_dataset=None, output_dir=tmp_path / "kto")
    assert logged(run.output_dir)[0] == pytest.approx(0.5, abs=1e-5) and logged(run.output_dir)[-1] < 0.48
