import pytest
import torch
from peft import PeftModel
from transformers import AutoProcessor

import tunewright
from tests.inference.lessons import user
from tests.inference.test_server import ask, serving
from tests.vision import seeing
from tunewright.data.media import image_uri
from tunewright.inference.generation.runners import Flat


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "llava"])
def test_a_vision_run_predicts_serves_and_exports_what_stock_generate_says(tmp_path, family):
    base, rows = seeing.write_model(family, tmp_path / "base"), seeing.mixed_rows(family)
    seeing.write_media(tmp_path)
    data, run = seeing.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    settings = {"max_steps": 1, "learning_rate": 1e-2, "freeze_vision_tower": False, "precision": "fp32"}
    tunewright.train({"model_name_or_path": base, "dataset": data, "output_dir": run}, **settings, use_cpu=True)

    def generated(model, folder, row):
        processor = AutoProcessor.from_pretrained(folder)
        inputs = seeing.stock_inputs(processor, row, tmp_path, prompt=True)
        with torch.no_grad():
            tokens = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        return processor.tokenizer.decode(tokens, skip_special_tokens=True)

    tuned = PeftModel.from_pretrained(seeing.load(base), run)
    expected = [generated(tuned, base, row) for row in rows]
    assert [row["predict"] for row in tunewright.predict(run, eval_dataset=data, max_new_tokens=6).rows] == expected
    assert len(set(expected)) > 2

    exported = tunewright.export(run).export_dir
    assert generated(seeing.load(exported), exported, rows[0]) == expected[0]

    model = tunewright.load(run, do_sample=False, max_new_tokens=6)
    assert type(model.engine._runner) is Flat
    picture = {"type": "image_url", "image_url": {"url": image_uri(seeing.noise(64, 32))}}
    parts = [{"type": "text", "text": "See "}, picture, {"type": "text", "text": " and say"}]
    with serving(model, run) as client:
        assert ask(client, [user(parts)]).choices[0].message.content == expected[0]
