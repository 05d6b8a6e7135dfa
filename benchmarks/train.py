"""Trains one recipe with Tunewright and its peers on the same data, and compares speed, memory and loss.

    python benchmarks/train.py --alpaca alpaca_en_demo.json                             # CPU, SmolLM2-135M
    python benchmarks/train.py --alpaca alpaca_en_demo.json --shape qwen2-7b --rows 640 --batch 8x2

Each run is a process of its own and takes two epochs. The rate is real tokens (no padding) over the second.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
import venv
from importlib.metadata import version
from pathlib import Path

from workloads import MODEL, SHAPES, write_data, write_random_model

HERE = Path(__file__).parent
REQUIREMENTS = {"llamafactory": ["llamafactory==0.9.5"], "unsloth": ["unsloth==2026.10.9", "xformers"]}
GPU_REQUIREMENTS = {"llamafactory": ["liger-kernel"], "unsloth": []}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--alpaca", type=Path, required=True, help="a JSON file of Alpaca rows")
    parser.add_argument("--workload", choices=["chat", "system"], default="chat", help="system: a 600-token prompt")
    parser.add_argument("--rows", type=int, default=96)
    parser.add_argument("--batch", default="1x8", help="batch size x accumulation")
    parser.add_argument("--model", default=MODEL, help="the model, or with --shape only its tokenizer")
    parser.add_argument("--shape", choices=SHAPES, help="a model of this shape with random weights")
    parser.add_argument("--runs", nargs="+", help="such as tunewright llamafactory unsloth:tuned; by default, all")
    parser.add_argument("--out", type=Path, default=Path("saves/benchmark"))
    for peer in REQUIREMENTS:
        parser.add_argument(f"--{peer}", help="the command that starts its Python; by default, installed in .peers/")
    return parser.parse_args()


def peer_python(peer: str, given: str | None, gpu: bool) -> list[str]:
    if given:
        return shlex.split(given)
    home = HERE.parent / ".peers" / peer
    python = str(home / "bin/python")
    if not (home / "installed").exists():
        venv.create(home, with_pip=True)
        same_torch = f"torch=={version('torch').partition('+')[0]}"
        packages = [same_torch, *REQUIREMENTS[peer], *GPU_REQUIREMENTS[peer] * gpu]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        (home / "installed").touch()
    return [python]


def timed(command: list[str], log: Path) -> tuple[float, int]:
    """Seconds from launch to finish, and the peak of resident memory."""
    started = time.monotonic()
    with log.open("w") as output:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output, stderr=output).pid, 0)
    if status:
        raise ChildProcessError(f"failed: see {log}")
    return time.monotonic() - started, usage.ru_maxrss * 1024


def measure(name: str, recipe: dict, tokens: int, options: argparse.Namespace) -> dict:
    trainer, _, mode = name.partition(":")
    folder, gpu = options.out / name.replace(":", "-"), not recipe["use_cpu"]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "recipe.json"
    path.write_text(json.dumps(recipe | {"output_dir": str(folder / "run")}))
    if trainer == "tunewright":
        # Left alone it compiles only runs longer than this one, so `tuned` is the steady state of a long run.
        command = [sys.executable, "-m", "tunewright", "train", str(path), *["torch_compile=true"] * bool(mode)]
    else:
        python = peer_python(trainer, getattr(options, trainer), gpu)
        command = [*python, str(HERE / "peer.py"), trainer, str(path), mode or "as-written"]
    seconds, resident = timed(command, folder / "output.log")

    if trainer == "tunewright":
        history = json.loads((folder / "run/trainer_state.json").read_text())["log_history"]
        ends = [next(entry["elapsed_seconds"] for entry in history if entry["epoch"] == epoch) for epoch in (1, 2)]
        on_card = json.loads((folder / "run/train_results.json").read_text())["peak_memory_bytes"]
    else:
        history, ends, on_card = json.loads((folder / "measured.json").read_text())
    return {
        "tokens_per_second": tokens / (ends[1] - ends[0]),
        "peak_bytes": on_card if gpu else resident,
        "launch_to_finish_seconds": seconds,
        "loss": [(entry["epoch"], entry["loss"]) for entry in history if "loss" in entry],
    }


def report(results: dict[str, dict], out: Path) -> None:
    from matplotlib.figure import Figure

    first = next(iter(results.values()))["tokens_per_second"]
    print(f"\n{'run':<20}{'tokens/s':>10}{'first / this':>14}{'peak GiB':>10}{'launch to finish':>18}  loss")
    axes = Figure(layout="constrained").add_subplot(xlabel="epoch", ylabel="loss")
    for name, result in results.items():
        rate, (epochs, losses) = result["tokens_per_second"], zip(*result["loss"], strict=True)
        curve = " ".join(f"{loss:.3f}" for loss in losses[:: max(1, len(losses) // 6)])
        peak, seconds = result["peak_bytes"] / 2**30, result["launch_to_finish_seconds"]
        print(f"{name:<20}{rate:>10,.0f}{first / rate:>13.2f}x{peak:>10.2f}{seconds:>16.0f} s  {curve}")
        axes.plot(epochs, losses, label=name)
    axes.legend()
    axes.figure.savefig(out / "loss.png")
    (out / "results.json").write_text(json.dumps(results, indent=2))


def main() -> None:
    import torch

    options, gpu = arguments(), torch.cuda.device_count() > 0
    batch, accumulation = map(int, options.batch.split("x"))
    steps_per_epoch = -(-options.rows // (batch * accumulation))
    model = write_random_model(options.shape, options.model, options.out) if options.shape else options.model
    tokens = write_data(options.alpaca, options.workload, options.rows, str(model), options.out / "data")
    recipe = {
        "model_name_or_path": str(model),
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora",
        "lora_rank": 8,
        "lora_target": "all",
        "dataset": "benchmark",
        "dataset_dir": str(options.out / "data"),
        "template": "chatml",
        "cutoff_len": 2048,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": accumulation,
        "num_train_epochs": 2,
        "learning_rate": 1e-4,
        "bf16": True,
        "use_cpu": not gpu,
        "logging_steps": max(steps for steps in range(1, 6) if steps_per_epoch % steps == 0),
        "save_strategy": "no",
        "report_to": "none",
        "overwrite_output_dir": True,
    }
    trainers = ["tunewright", "llamafactory", *["unsloth"] * gpu]
    results = {}
    for name in options.runs or [trainer + mode for trainer in trainers for mode in ("", ":tuned")]:
        try:
            results[name] = measure(name, recipe, tokens, options)
            print(f"{name}: {results[name]['tokens_per_second']:,.0f} tokens/s", flush=True)
        except ChildProcessError as error:
            print(f"{name}: {error}", flush=True)
    if results:
        report(results, options.out)


if __name__ == "__main__":
    main()
