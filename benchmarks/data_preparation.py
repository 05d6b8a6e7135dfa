"""Times data preparation on generated chat rows, from launch to exit, beside LLaMA-Factory.

    python benchmarks/data_preparation.py --peer-python /path/to/llamafactory-env/bin/python

Both read the same JSON Lines file, with the same tokenizer, the same template text and every core. Each starts
with an empty cache and then runs again. Memory is the peak, over time, of the proportional set size of all of a
run's processes, so pages that forked workers share count once.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from string import ascii_lowercase

import psutil
from tokenizers import Tokenizer

from tunewright.hub import model_folder
from tunewright.recipe import ModelSettings

PEER = """
import json, sys
from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
from llamafactory.hparams import get_train_args
from llamafactory.model import load_tokenizer

model, data, training, _, _ = get_train_args(json.load(open(sys.argv[1])))
parts = load_tokenizer(model)
template = get_template_and_fix_tokenizer(parts["tokenizer"], data)
get_dataset(template, model, data, training, stage="sft", **parts)
"""
NOVEL_WORDS = 0.03


def common_words(model: Path) -> list[str]:
    """The tokenizer's whole words, which it numbers roughly from the most frequent."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    pieces = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    return [piece[1:] for piece in pieces if piece.startswith(" ") and piece[1:].isalpha()]


def write_rows(path: Path, count: int, words: list[str]) -> None:
    """Conversations of one to three turns. Word frequencies follow Zipf's law, and some words occur only once,
    so that caches of tokenized words get no more hits than they would on prose."""
    draw = random.Random(0)
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def text(fewest: int, most: int, end: str) -> str:
        chosen = draw.choices(words, cum_weights=weights, k=draw.randint(fewest, most))
        for index in draw.sample(range(len(chosen)), int(len(chosen) * NOVEL_WORDS + draw.random())):
            chosen[index] = "".join(draw.choices(ascii_lowercase, k=7))
        clauses = (" ".join(chosen[start : start + 11]) for start in range(0, len(chosen), 11))
        return ", ".join(clauses) + end

    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            turns = []
            for _ in range(draw.randint(1, 3)):
                turns += [{"from": "human", "value": text(8, 40, "?")}, {"from": "gpt", "value": text(20, 100, ".")}]
            file.write(json.dumps({"conversations": turns}, ensure_ascii=False) + "\n")


def write_job(folder: Path, rows: int, model: Path, template: str) -> Path:
    folder.mkdir()
    write_rows(folder / "chat.jsonl", rows, common_words(model))
    registry = {"chat": {"file_name": "chat.jsonl", "formatting": "sharegpt"}}
    (folder / "dataset_info.json").write_text(json.dumps(registry))
    recipe = {
        "model_name_or_path": str(model),
        "stage": "sft",
        "do_train": True,
        "dataset": "chat",
        "dataset_dir": str(folder),
        "template": template,
        "cutoff_len": 2048,
        "preprocessing_num_workers": len(psutil.Process().cpu_affinity()),
        "output_dir": str(folder / "output"),
        "use_cpu": True,
    }
    (folder / "recipe.json").write_text(json.dumps(recipe))
    return folder / "recipe.json"


def measure(command: list[str], folder: Path) -> tuple[float, int]:
    """Seconds and peak bytes of one run, with its caches inside `folder`."""
    caches = {"TUNEWRIGHT_CACHE": str(folder / "ours"), "HF_DATASETS_CACHE": str(folder / "theirs")}
    log, peak = folder / "log.txt", 0
    with log.open("w") as output:
        start = time.perf_counter()
        process = psutil.Popen(command, env=os.environ | caches, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):  # a worker may end between the listing and the reading
                peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)]))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.1 if time.perf_counter() - start < 2 else 1)  # reading the memory takes CPU time too
        seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(f"{command[0]} failed:\n{log.read_text()[-2000:]}")
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", help="the Python of an environment that has LLaMA-Factory")
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--large", type=int, nargs="?", const=2_000_000, help="also run Tunewright on this many rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--template", default="smollm2")
    options = parser.parse_args()
    model = model_folder(ModelSettings(model_name_or_path=options.model), weights=False)

    ours = ("Tunewright", [sys.executable, "-m", "tunewright", "data"])
    peers = [("LLaMA-Factory", [options.peer_python, "-c", PEER])] if options.peer_python else []
    jobs = [(options.rows, [ours, *peers]), *([(options.large, [ours])] if options.large else [])]
    print(f"{'':14}{'rows':>10}{'cold s':>9}{'peak MB':>9}{'cached s':>10}{'peak MB':>9}")
    for rows, tools in jobs:
        with tempfile.TemporaryDirectory() as scratch:
            recipe = write_job(Path(scratch) / "job", rows, model, options.template)
            for name, command in tools:
                (cold, cold_peak), (cached, cached_peak) = (
                    measure([*command, str(recipe)], recipe.parent) for _ in range(2)
                )
                figures = f"{cold:9.1f}{cold_peak / 1e6:9.0f}{cached:10.2f}{cached_peak / 1e6:9.0f}"
                print(f"{name:14}{rows:10,}{figures}", flush=True)


if __name__ == "__main__":
    main()
