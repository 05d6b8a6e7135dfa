"""Holds the plan's peak memory against the measured one, over sizes, lengths and methods.

    python benchmarks/memory.py [--only WORD]

Each job takes three steps of the real command on random weights. The measure is the allocator's peak on a card, and the
peak resident set on a CPU; with several ranks it is rank 0's.
"""

import argparse
import json
import os
import random
import subprocess
import sys
from pathlib import Path

from workloads import MODEL, write_random_model

FULL = {"finetuning_type": "full"}
# name: shape, tokens in a sample, ranks, settings
JOBS = {
    "lora short": ("llama-135m", 128, 1, {}),
    "lora long": ("llama-135m", 2048, 1, {}),
    "lora long recomputed": ("llama-135m", 2048, 1, {"gradient_checkpointing": True}),
    "lora fp32": ("llama-135m", 512, 1, {"precision": "fp32"}),
    "full": ("llama-135m", 512, 1, FULL),
    "freeze": ("qwen2-0.5b", 512, 1, {"finetuning_type": "freeze"}),
    "lora 0.5B": ("qwen2-0.5b", 512, 1, {}),
    "qlora 0.5B": ("qwen2-0.5b", 512, 1, {"quantization_bit": 4}),
    "lora library layers": ("gemma2-100m", 512, 1, {}),
    "full library layers": ("gemma2-100m", 512, 1, FULL),
    "full replicated": ("llama-135m", 256, 2, FULL | {"sharding": "none"}),
    "full zero3": ("llama-135m", 256, 2, FULL | {"sharding": "zero3"}),
}


def measure(shape: str, length: int, ranks: int, settings: dict, out: Path) -> tuple[int, int]:
    chance, samples = random.Random(0), max(1, 1024 // ranks // length)
    rows = [{"text": " ".join(chance.choices("abcdefgh", k=length - 2))} for _ in range(3 * samples * ranks)]
    (out / "rows.json").write_text(json.dumps(rows))
    recipe = {
        "model_name_or_path": str(write_random_model(shape, MODEL, out)),
        "stage": "pt",
        "packing": False,
        "dataset": str(out / "rows.json"),
        "per_device_train_batch_size": samples,
        "num_train_epochs": 1,
        "save_strategy": "no",
        "output_dir": str(out / "run"),
        "overwrite_output_dir": True,
    }
    (out / "recipe.json").write_text(json.dumps(recipe | settings))
    command = [sys.executable, "-m", "tunewright", "train", out / "recipe.json"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"NPROC_PER_NODE": str(ranks)})
    results = json.loads((out / "run/train_results.json").read_text())
    return results["planned_memory_bytes"], results["peak_memory_bytes"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="run the jobs whose name has this word")
    parser.add_argument("--out", type=Path, default=Path("saves/benchmark"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print(f"{'job':<24}{'planned GiB':>12}{'measured GiB':>14}{'planned / measured':>20}")
    for name, job in JOBS.items():
        if options.only in name:
            planned, measured = measure(*job, options.out)
            print(f"{name:<24}{planned / 2**30:>12.2f}{measured / 2**30:>14.2f}{planned / measured:>20.2f}", flush=True)
