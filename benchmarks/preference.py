"""One epoch of DPO with LoRA, by Tunewright and by LLaMA-Factory, from launch to finish.

    python benchmarks/preference.py --pairs dpo_en_demo.json

Training time is what each trainer reports as `train_runtime`. For both it includes the reference model's work.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from train import HERE, peer_python, timed
from workloads import MODEL

ENTRY = {
    "file_name": "pairs.json",
    "ranking": True,
    "formatting": "sharegpt",
    "columns": {"messages": "conversations", "chosen": "chosen", "rejected": "rejected"},
}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=Path, required=True, help="a JSON file of ShareGPT pairs")
    parser.add_argument("--rows", type=int, default=24)
    parser.add_argument("--batch", default="1x4", help="batch size x accumulation")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--runs", nargs="+", default=["tunewright", "llamafactory"])
    parser.add_argument("--out", type=Path, default=Path("saves/preference"))
    parser.add_argument("--llamafactory", help="the command that starts its Python; by default, installed in .peers/")
    return parser.parse_args()


def measure(trainer: str, recipe: dict, options: argparse.Namespace) -> dict:
    (folder := options.out / trainer).mkdir(exist_ok=True)
    (path := folder / "recipe.json").write_text(json.dumps(recipe | {"output_dir": str(folder / "run")}))
    if trainer == "tunewright":
        command = [sys.executable, "-m", "tunewright", "train", str(path)]
    else:
        python = peer_python(trainer, options.llamafactory, not recipe["use_cpu"])
        command = [*python, str(HERE / "peer.py"), trainer, str(path), "as-written"]
    seconds, _ = timed(command, folder / "output.log")
    *steps, last = json.loads((folder / "run/trainer_state.json").read_text())["log_history"]
    curves = {name: [entry[name] for entry in steps] for name in ("loss", "rewards/margins")}
    return {"launch to finish": seconds, "training": last["train_runtime"], **curves}


def main() -> None:
    import torch

    options = arguments()
    (data := options.out / "data").mkdir(parents=True, exist_ok=True)
    (data / "pairs.json").write_text(json.dumps(json.loads(options.pairs.read_bytes())[: options.rows]))
    (data / "dataset_info.json").write_text(json.dumps({"pairs": ENTRY}))
    batch, accumulation = map(int, options.batch.split("x"))
    recipe = {
        "model_name_or_path": options.model,
        "stage": "dpo",
        "do_train": True,
        "finetuning_type": "lora",
        "dataset": "pairs",
        "dataset_dir": str(data),
        "template": "chatml",
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": accumulation,
        "num_train_epochs": 1,
        "learning_rate": 5e-4,  # high, so that the margin moves by more than rounding in a few steps
        "bf16": True,
        "logging_steps": 1,
        "use_cpu": not torch.cuda.device_count(),
        "save_strategy": "no",
        "report_to": "none",
        "overwrite_cache": True,
        "overwrite_output_dir": True,
    }
    results = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TUNEWRIGHT_CACHE"] = cache
        for trainer in options.runs:
            results[trainer] = result = measure(trainer, recipe, options)
            print(f"{trainer}: {result['launch to finish']:.1f} s, of which training {result['training']:.1f} s")
            for name in "loss", "rewards/margins":
                print(f"  {name:<16}", *(f"{value:7.3f}" for value in result[name]), flush=True)
    (options.out / "results.json").write_text(json.dumps(results, indent=2))
    if len(results) == 2:
        for name in "launch to finish", "training":
            print(f"{name}: {results['llamafactory'][name] / results['tunewright'][name]:.2f}x")


if __name__ == "__main__":
    main()
