"""Run folders as training leaves them, written without training."""

import json

from tunewright.recipe import read_recipe
from tunewright.training.run_folder import RunRecord


def line(step, steps=100, **metrics):
    return json.dumps({"current_steps": step, "total_steps": steps, "percentage": 100 * step / steps, **metrics}) + "\n"


def write_run(folder, steps=10, finished=True, **settings):
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(RunRecord(learns={"steps": steps}, finished=finished).model_dump_json())
    (folder / "training_args.yaml").write_text(read_recipe({"model_name_or_path": "org/model"} | settings).to_yaml())
    lines = (line(step, steps, loss=1 + 1 / step, lr=1e-4, throughput=900.5) for step in range(1, steps + 1))
    (folder / "trainer_log.jsonl").write_text("".join(lines))
    return folder
